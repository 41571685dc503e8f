"""Greedy ICD for one client, as fast as transformers goes: static caches, and no wait for the device until the end."""

import copy
import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, StaticCache

from .comparison import ALPHA, BETA
from .setup import synchronize

# A module's name, then its A and its scaled B.
Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]


class WeakRowLora(torch.nn.Module):
    """Adapts the second row of two. peft's mixed batches index by Python lists, which a CUDA graph cannot hold."""

    def __init__(self, base: torch.nn.Module, a: torch.Tensor, b: torch.Tensor) -> None:
        super().__init__()
        self.base = base
        self.a, self.b = torch.nn.Parameter(a), torch.nn.Parameter(b)
        self.rows = torch.nn.Parameter(a.new_tensor([0, 1]).view(2, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + (x @ self.a.T * self.rows) @ self.b.T


def _factors(adapter: Path, device: str) -> Factors:
    config = json.loads((adapter / "adapter_config.json").read_text())
    saved = load_file(adapter / "adapter_model.safetensors", device=device)
    scale = config["lora_alpha"] / config["r"]
    names = [key.removesuffix(".lora_A.weight") for key in saved if key.endswith(".lora_A.weight")]
    return {
        name.removeprefix("base_model.model."): (
            saved[f"{name}.lora_A.weight"].bfloat16(),
            (scale * saved[f"{name}.lora_B.weight"]).bfloat16(),
        )
        for name in names
    }


def _merged(network: Any, factors: Factors) -> Any:
    """Shares the weights that the adapter leaves alone, and pays nothing for it at run time."""
    weak = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    for name, (a, b) in factors.items():
        module = weak.get_submodule(name)
        module.weight = torch.nn.Parameter(module.weight + b @ a)
    return weak


def _forward(network: Any, tokens: torch.Tensor, cache: Any) -> torch.Tensor:
    return network(input_ids=tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits[:, -1].float()


def _choose(original: torch.Tensor, weak: torch.Tensor) -> torch.Tensor:
    # The normalisers cancel, so logits serve as well as logprobs.
    plausible = original >= original.max() + math.log(ALPHA)
    return torch.where(plausible, BETA * original - weak, -math.inf).argmax().view(1, 1)


class Decoder:
    def __init__(self, model: Path, adapter: Path, device: str, attention: str, batched: bool, context: int) -> None:
        """`batched` runs both streams as two rows of one pass."""
        network = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.bfloat16, attn_implementation=attention, device_map=device
        )
        factors = _factors(adapter, device)
        if batched:
            for name, (a, b) in factors.items():
                network.set_submodule(name, WeakRowLora(network.get_submodule(name), a, b))
        networks = [network] if batched else [network, _merged(network, factors)]
        self.passes = [(net.requires_grad_(False), StaticCache(net.config, max_cache_len=context)) for net in networks]
        self.device, self.rows = device, 2 if batched else 1
        self.compiled_forward = torch.compile(_forward, mode="reduce-overhead", dynamic=False)

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int, compiled: bool) -> tuple[list[int], float]:
        """The answer, and its tokens a second after the first."""
        for _, cache in self.passes:
            cache.reset()
        answer = [self._step(_forward, torch.tensor([prompt], device=self.device))]
        synchronize(self.device)
        start = time.perf_counter()
        for _ in range(count - 1):
            answer.append(self._step(self.compiled_forward if compiled else _forward, answer[-1]))
        tokens = torch.cat(answer).flatten().tolist()
        return tokens, (count - 1) / (time.perf_counter() - start)

    def _step(self, forward: Any, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.repeat(self.rows, 1)
        # A graph's next replay overwrites its output.
        logits = [forward(network, tokens, cache).clone() for network, cache in self.passes]
        original, weak = torch.cat(logits)
        return _choose(original, weak)
