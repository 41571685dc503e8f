"""Checkpoints as GPTQ, AWQ and block FP8 store them, each beside a plain one that holds the same values."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from scripts.fixtures.files import Json, write_json

from . import checkpoints
from .checkpoints import Checkpoint
from .setup import Setup, shape

FAMILY = "llama"
# Every matrix has more than 8 groups of inputs, and most are not square, so that a transposition shows.
SHAPE = shape(2, 2048, 2816, 16, 4, 1000)
GROUP = 128
TOP_CODE, MIDDLE_CODE = 15, 8
# Which of eight values each nibble of a word holds, from the lowest.
IN_ORDER, AWQ_ORDER = [0, 1, 2, 3, 4, 5, 6, 7], [0, 2, 4, 6, 1, 3, 5, 7]
WEIGHTS = "model.safetensors"

Tensors = dict[str, torch.Tensor]


def _words(codes: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Packs each eight columns into one of int32."""
    nibbles = codes.unflatten(1, (-1, 8))[..., order].to(torch.uint8).flatten(1)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def _four_bits(weight: torch.Tensor, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes as [input, output], zero points and scales as [group, output], and the weight that they stand for."""
    groups = weight.T.unflatten(0, (-1, GROUP))
    low, high = (groups.abs() if symmetric else groups).aminmax(dim=1, keepdim=True)
    scales = ((2 * high if symmetric else high - low) / TOP_CODE).half()
    zeros = torch.full_like(low, MIDDLE_CODE) if symmetric else (-low / scales).round().clamp(0, TOP_CODE)
    codes = ((groups / scales).round() + zeros).clamp(0, TOP_CODE)
    return codes.flatten(0, 1), zeros.squeeze(1), scales.squeeze(1), ((codes - zeros) * scales).flatten(0, 1).T


def _gptq(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    codes, zeros, scales, values = _four_bits(weight, symmetric=True)
    return {
        "qweight": _words(codes.T, IN_ORDER).T,
        # The `gptq` format stores a zero point less one, unlike `gptq_v2`.
        "qzeros": _words(zeros - 1, IN_ORDER),
        "scales": scales,
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // GROUP,
    }, values


def _awq(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    codes, zeros, scales, values = _four_bits(weight, symmetric=False)
    return {"qweight": _words(codes, AWQ_ORDER), "qzeros": _words(zeros, AWQ_ORDER), "scales": scales}, values


def _fp8(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    blocks = weight.reshape(len(weight) // GROUP, GROUP, -1, GROUP)
    scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    # Despite its name, the stored scale multiplies.
    parts = {"weight": codes.reshape(weight.shape), "weight_scale_inv": scales.squeeze((1, 3))}
    return parts, (codes.float() * scales).reshape(weight.shape)


@dataclass(frozen=True)
class Format:
    # A module's tensors by their last name, and the weight that they stand for.
    quantize: Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]
    dtype: str  # Of the other tensors, as in most published checkpoints.
    settings: Json


FOUR_BITS = {"bits": 4, "group_size": GROUP}
FORMATS = {
    "gptq": Format(_gptq, "float16", FOUR_BITS | {"sym": True, "desc_act": False, "checkpoint_format": "gptq"}),
    "awq": Format(_awq, "float16", FOUR_BITS | {"version": "gemm", "zero_point": True}),
    "fp8": Format(_fp8, "bfloat16", {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP] * 2}),
}


def make(setup: Setup, method: str) -> tuple[Path, Checkpoint]:
    """The quantized model, and its plain twin with their adapters."""
    source, form = checkpoints.of_family(setup, FAMILY, "unquantized", SHAPE), FORMATS[method]

    def write(folder: Path) -> None:
        stored: Tensors = {}
        plain: Tensors = {}
        for name, tensor in load_file(source.model / WEIGHTS, device=setup.device).items():
            if name.endswith("_proj.weight"):
                parts, plain[name] = form.quantize(tensor.float())
                stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
            else:
                stored[name] = tensor.to(getattr(torch, form.dtype))
                plain[name] = stored[name].float()
        settings = {"quant_method": method} | form.settings
        _save(source.model, folder / "stored", stored, {"torch_dtype": form.dtype, "quantization_config": settings})
        _save(source.model, folder / "plain", plain, {"torch_dtype": "float32"})

    made = checkpoints.once(setup, method, write)
    return made / "stored", replace(source, model=made / "plain")


def _save(source: Path, folder: Path, tensors: Tensors, settings: Json) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS), dirs_exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    write_json(folder / "config.json", json.loads((source / "config.json").read_text()) | settings)
