"""Random bf16 checkpoints and adapters, made on the device. Each is made once in a folder, by one thread."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM

from scripts.fixtures import checkpoints
from scripts.fixtures.adapters import SEVEN
from scripts.fixtures.files import Json
from scripts.fixtures.models import COMMON, MODELS, shape_head

from .setup import TINY, TINY_WEAK, Setup

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
RANK = 8
END_TOKEN = 0
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
# Llama 2 has 4,096 positions, which leave no room to answer the longest prompt.
LARGE = {"model_type": "llama", "max_position_embeddings": 8192}


@dataclass(frozen=True)
class Checkpoint:
    model: Path
    top_adapter: Path
    all_adapter: Path

    @classmethod
    def under(cls, folder: Path) -> "Checkpoint":
        return cls(folder / "model", folder / "top", folder / "all")


def spell(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def read(text: str) -> list[int]:
    return [int(word) for word in text.split()]


def random_tokens(count: int, shape: Json, seed: int) -> list[int]:
    return random.Random(seed).choices(range(shape["vocab_size"]), k=count)


def once(setup: Setup, name: str, write: Callable[[Path], None]) -> Path:
    """A folder that `write` has filled to the end, in this run or an earlier one."""
    folder = setup.folder / name
    if not (folder / "done").exists():
        write(folder)
        (folder / "done").touch()
    return folder


def of_family(setup: Setup, family: str, name: str, shape: Json) -> Checkpoint:
    return _make(setup, name, _family(family, shape), adapted_layers=1)


def tiny(setup: Setup, family: str) -> Checkpoint:
    return of_family(setup, family, family, TINY)


def tiny_weak(setup: Setup, family: str) -> Path:
    return _make(setup, f"{family}-weak", _family(family, TINY_WEAK)).model


def large(setup: Setup) -> Checkpoint:
    return _make(setup, "large", LARGE | setup.sizes.original, setup.sizes.adapted_layers)


def large_weak(setup: Setup) -> Path:
    return _make(setup, "large-weak", LARGE | setup.sizes.weak).model


def _family(family: str, shape: Json) -> Json:
    """The fixtures' settings, with their sliding windows, scaled rope and tied head."""
    return MODELS[family].config | shape | ({"head_dim": 128} if family == "qwen3" else {})


def _tokenizer(size: int) -> Tokenizer:
    """Each token is spelt as its id and none is special, so an answer's text gives its ids without logprobs."""
    tokenizer = Tokenizer(models.WordLevel({f"▁{token}": token for token in range(size)}, unk_token="▁1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _make(setup: Setup, name: str, settings: Json, adapted_layers: int = 0) -> Checkpoint:
    """With no `adapted_layers`, there are no adapters."""
    return Checkpoint.under(once(setup, name, lambda folder: _write(setup, folder, settings, adapted_layers)))


def _write(setup: Setup, folder: Path, settings: Json, adapted_layers: int) -> None:
    made = Checkpoint.under(folder)
    config: Json = COMMON | settings | {"torch_dtype": "bfloat16", "bos_token_id": None, "eos_token_id": END_TOKEN}
    tokenizer = _tokenizer(config["vocab_size"])
    checkpoints.seed(folder.name)
    with torch.device(setup.device):
        network = checkpoints.random_network(AutoModelForCausalLM, config)
    # Flat logits would make hundreds of tokens plausible, where a trained model has a few.
    shape_head(network, tokenizer, [END_TOKEN])
    network.save_pretrained(made.model, max_shard_size="5GB")
    checkpoints.keep_config(made.model, network, config)
    checkpoints.save_tokenizer(made.model, tokenizer, {"chat_template": TEMPLATE})
    if adapted_layers:
        layers = list(range(config["num_hidden_layers"]))
        _save_adapter(network, layers[-adapted_layers:], made.top_adapter)
        _save_adapter(network, layers, made.all_adapter)


def _save_adapter(network: Any, layers: list[int], folder: Path) -> None:
    # Without the usual initialisation both factors are random, and a delta is about a third of its weight.
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=RANK,
        target_modules=SEVEN,
        layers_to_transform=layers,
        init_lora_weights=False,
    )
    adapted = get_peft_model(network, config)
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    adapted.unload()
    vars(network).pop("peft_config", None)
