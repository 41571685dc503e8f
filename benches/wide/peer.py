"""The jobs that the peers do. llama.cpp and transformers read random tokens, which cost what any others do."""

import json
import math
import time
from dataclasses import dataclass, replace

import torch
from transformers import AutoModelForCausalLM

from benches import llama_cpp
from benches.rounds import Figures

from . import models
from .bench import Bench, Job
from .figures import DECODE, PREFILL, SECONDS
from .ours import Generate
from .setup import Peer, Weak

# llama.cpp pads each sequence's context to a multiple of this.
CONTEXT_STEP = 256
# Past this many prompt tokens in all, one sequence is read and copied to the rest. Reading each would take minutes at
# the same rate, and every sequence still decodes from a cache of its own.
MOST_PREFILL = 1024
# Enough to time a peer whose steps are slow.
FEW_TOKENS = 32


@dataclass(frozen=True)
class Sequences:
    model: str
    answers: int
    streams: int  # Sequences for each answer.
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Transformers(Sequences):
    """One batch in eager mode, greedy."""

    @torch.inference_mode()
    def run(self, bench: Bench) -> Figures:
        torch.set_num_threads(bench.threads)
        network = AutoModelForCausalLM.from_pretrained(models.folder(self.model), dtype=torch.bfloat16)
        prompts = torch.randint(network.config.vocab_size, (self.answers * self.streams, self.prompt_tokens))
        # oneDNN prepares its kernels for each new shape.
        for steps in (1, min(self.tokens, FEW_TOKENS)):
            start = time.perf_counter()
            output = network(prompts, logits_to_keep=1)
            prefilled = time.perf_counter()
            for _ in range(steps):
                output = network(output.logits.argmax(-1), past_key_values=output.past_key_values)
        return {
            PREFILL: self.answers * self.prompt_tokens / (prefilled - start),
            DECODE: self.answers * steps / (time.perf_counter() - prefilled),
        }


@dataclass(frozen=True)
class Batched(Sequences):
    """llama-batched-bench."""

    kind: str

    def run(self, bench: Bench) -> Figures:
        sequences = self.answers * self.streams
        flags = {
            "--model": bench.ggufs.file(self.model, self.kind),
            "--threads": bench.threads,
            "--n-gpu-layers": 0,
            "--flash-attn": bench.flash_attn,
            "--ctx-size": sequences * CONTEXT_STEP * math.ceil((self.prompt_tokens + self.tokens) / CONTEXT_STEP),
            "-npp": self.prompt_tokens,
            "-ntg": self.tokens,
            "-npl": sequences,
            "--output-format": "jsonl",
        }
        shared = ["-pps"] * (sequences * self.prompt_tokens > MOST_PREFILL)
        start = time.perf_counter()
        output = llama_cpp.run(bench.ggufs.checkout, "llama-batched-bench", flags, *shared)
        seconds = time.perf_counter() - start
        results = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
        if not results:
            raise SystemExit(f"llama-batched-bench gave no result:\n{output[-2000:]}")
        prefill, decode = (results[0][name] / self.streams for name in ("speed_pp", "speed_tg"))
        return {PREFILL: prefill, DECODE: decode, SECONDS: seconds - results[0]["t"]}


def jobs(peer: Peer, work: Generate, bench: Bench) -> list[Job]:
    """What the peer runs in turn to do the same work. llama.cpp's SECONDS are those of starting and stopping."""
    setup, tokens = work.setup, work.answer_tokens(bench)
    if peer is Peer.MISTRAL_RS:
        setup = replace(setup, engine="mistralrs", quant="none", weak=Weak.PROMPT)
        return [replace(work, setup=setup, most_tokens=min(tokens, FEW_TOKENS))]
    if work.contrast and setup.weak is Weak.SMALL_MODEL:
        passes = [(setup.model, 1), (models.SMALL, 1)]
    else:
        passes = [(setup.model, 2 if work.contrast else 1)]
    sizes = [(model, work.answers(), streams, work.prompt.tokens, tokens) for model, streams in passes]
    if peer is Peer.TRANSFORMERS:
        return [Transformers(*size) for size in sizes]
    return [Batched(*size, "BF16" if peer is Peer.LLAMA_CPP_BF16 else setup.peer_kind()) for size in sizes]
