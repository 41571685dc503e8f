"""Where a run takes place, and how large it is."""

import gc
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from scripts.fixtures.files import Json
from scripts.server import Server, serve


def shape(layers: int, hidden: int, intermediate: int, heads: int, key_value_heads: int, vocabulary: int) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
        "head_dim": hidden // heads,
        "vocab_size": vocabulary,
    }


# Paged attention needs heads of 64 or more, and K-quants need inner sizes that 256 divides.
# The vocabulary is no multiple of a warp, so that a kernel's last block is ragged.
TINY = shape(4, 256, 512, 4, 2, 1000)
TINY_WEAK = TINY | {"num_hidden_layers": 2}


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    answer_tokens: int
    rounds: int


@dataclass(frozen=True)
class Sizes:
    parity_prompts: tuple[int, ...]
    parity_answer: int
    original: Json
    weak: Json
    adapted_layers: int
    clients: tuple[int, ...]
    short: Load  # The targets are judged on this one.
    long: Load
    prompt_budget: int  # The most tokens in all the long prompts together.
    copy_bytes: int
    peer_attentions: tuple[str, ...]
    training_row: int  # Tokens in a prompt, and in its answer.


FULL = Sizes(
    parity_prompts=(3, 33, 150, 600),
    parity_answer=32,
    original=shape(32, 4096, 11008, 32, 32, 32000),  # Llama-2-7B
    weak=shape(24, 2048, 5504, 16, 16, 32000),  # Sheared-LLaMA-1.3B
    adapted_layers=4,
    clients=(1, 8, 64),
    short=Load(512, 256, rounds=3),
    long=Load(4096, 128, rounds=1),
    # With their answers, about 40 GiB of the KV cache, which an 80 GB card has.
    prompt_budget=2**16,
    copy_bytes=2**32,
    # Compiled, plain attention can beat the fused kernel on a single query.
    peer_attentions=("sdpa", "eager"),
    training_row=64,
)
SMALL = Sizes(
    parity_prompts=(3, 28),
    parity_answer=6,
    original=TINY,
    weak=TINY_WEAK,
    adapted_layers=1,
    clients=(1, 4),
    short=Load(16, 32, rounds=2),
    long=Load(64, 32, rounds=1),
    prompt_budget=128,
    copy_bytes=2**24,
    peer_attentions=("sdpa",),
    training_row=3,
)


@dataclass(frozen=True)
class Setup:
    device: str
    weak_device: str | None
    sizes: Sizes
    folder: Path
    tests: list[Path]
    sanitizers: list[str]
    # Tokens a second for one client, by who decoded. The speed and peer sections meet here.
    rates: dict[str, list[float]] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def model_flags(self, model: Path, quant: str = "none") -> list[str | Path]:
        return ["--model", model, "--device", self.device, "--quant", quant]

    def weak_model_flags(self, model: Path) -> list[str | Path]:
        return ["--weak-model", model, *(["--weak-device", self.weak_device] if self.weak_device else [])]

    def serve(self, model: Path, *flags: str | Path, quant: str = "none") -> AbstractContextManager[Server]:
        return serve("--host", "127.0.0.1", *self.model_flags(model, quant), *flags)

    def release_memory(self) -> None:
        """PyTorch keeps what it has freed, and the next process needs it."""
        if self.on_gpu:
            gc.collect()
            torch.cuda.empty_cache()


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
