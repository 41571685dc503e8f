"""The checkpoints that are measured, and random adapters for them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMALL, DEFAULT, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
RANK = 8
# Small enough that the weak model still writes prose, as a trained one does.
ADAPTER_SCALE = 0.02


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    keys: int  # The width of a token's keys in one layer.
    inner: int
    vocabulary: int

    def projections(self) -> dict[str, tuple[int, int]]:
        """One layer's matrices, as outputs and inputs."""
        return {
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (self.keys, self.hidden),
            "self_attn.v_proj": (self.keys, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }


@cache
def folder(model: str) -> Path:
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return Path(snapshot_download(model, allow_patterns=files, local_files_only=True))
    except FileNotFoundError:
        return Path(snapshot_download(model, allow_patterns=files))


def shape(model: str) -> Shape:
    config = json.loads((folder(model) / "config.json").read_text())
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return Shape(config["num_hidden_layers"], hidden, keys, config["intermediate_size"], config["vocab_size"])


def write_adapter(destination: Path, model: str, layers: Sequence[int]) -> None:
    """A PEFT folder with the bundled adapter's rank and projections."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight": ADAPTER_SCALE
        * torch.randn(size, generator=generator)
        for layer in layers
        for name, (outputs, inputs) in shape(model).projections().items()
        for factor, size in [("A", (RANK, inputs)), ("B", (outputs, RANK))]
    }
    config = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": 2 * RANK,
        "target_modules": [name.split(".")[1] for name in shape(model).projections()],
        "layers_to_transform": list(layers),
    }
    destination.mkdir(parents=True)
    save_file(tensors, destination / "adapter_model.safetensors")
    (destination / "adapter_config.json").write_text(json.dumps(config))
