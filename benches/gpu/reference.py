"""What transformers computes, exactly and with rounding. The gap between the two sets our tolerance."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from scripts.fixtures.files import load_model

from .pool import LOADING

BITS = {"q8": 8, "q4": 4}
BLOCK = 32
# Our error may be this many times transformers' own. Kernels for q8 round the activations too, which it does not.
SLACK = {"none": 2.0, "q8": 3.0, "q4": 2.0}
# The largest of many errors varies more than their mean.
SLACK_OF_LARGEST = 1.5


@dataclass(frozen=True)
class Errors:
    """Distances from transformers in f32, over the same values."""

    ours: torch.Tensor
    theirs: torch.Tensor
    quant: str = "none"

    @property
    def largest_allowed(self) -> float:
        return SLACK[self.quant] * SLACK_OF_LARGEST * self.theirs.max().item()

    @property
    def share(self) -> float:
        """How much of the tolerance we use: over 1 fails."""
        mean = self.ours.mean() / (SLACK[self.quant] * self.theirs.mean())
        return torch.maximum(mean, self.ours.max() / self.largest_allowed).nan_to_num(torch.inf).item()


@torch.no_grad()
def rounded(network: Any, quant: str = "none") -> Any:
    """A copy in bf16, with its matrices first rounded to `quant`."""
    network = copy.deepcopy(network)
    if quant in BITS:
        for name, module in network.named_modules():
            if isinstance(module, torch.nn.Linear) and "lora_" not in name:
                # A new parameter, since a tied embedding is not quantized.
                module.weight = torch.nn.Parameter(_quantized(module.weight, BITS[quant]))
    # Casting the whole module would round the rotary frequencies too, which loading in bf16 does not.
    for weight in network.parameters():
        weight.data = weight.data.bfloat16()
    return network


def _quantized(weight: torch.Tensor, bits: int) -> torch.Tensor:
    blocks = weight.reshape(-1, BLOCK)
    step = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((blocks / step).round() * step).reshape(weight.shape)


class Stream:
    """A model and what it reads before each prompt."""

    def __init__(
        self, device: str, quant: str, model: Path, adapter: Path | None = None, prefix: tuple[int, ...] = ()
    ) -> None:
        self.device, self.prefix = device, prefix
        with LOADING:
            self.exact = load_model(str(model), *([str(adapter)] if adapter else [])).to(device)
            self.rounded = rounded(self.exact, quant)
        self.known: dict[tuple[int, ...], torch.Tensor] = {}

    @torch.no_grad()
    def logprobs(self, tokens: list[int]) -> torch.Tensor:
        """[exact and rounded, position, vocabulary]. Position i predicts token i + 1."""
        read = (*self.prefix, *tokens[:-1])
        if read not in self.known:
            ids = torch.tensor([read], device=self.device)
            logits = [net(input_ids=ids, use_cache=False).logits[0].float() for net in (self.exact, self.rounded)]
            self.known[read] = torch.stack(logits)[:, len(self.prefix) :].log_softmax(-1).cpu()
        return self.known[read]
