"""Holds one server's logprobs and greedy tokens against transformers."""

import math
import uuid
from dataclasses import dataclass
from typing import Any

import torch

from benches.client import call
from scripts.fixtures.files import Json

from .checkpoints import read
from .reference import Errors, Stream

ALPHA, BETA = 0.1, 2.0
# A greedy token's own logprob is near 0 whatever the logits are, so its rivals are compared too.
TOP = 5
PLAIN: Json = {"contrast": False}
# With no cut, rounding cannot move a token across it.
UNCUT: Json = {"contrast_alpha": 0.0, "contrast_beta": BETA}
CUT = UNCUT | {"contrast_alpha": ALPHA}


@dataclass(frozen=True)
class Comparison:
    url: str
    original: Stream
    weak: Stream
    quant: str
    prompts: list[list[int]]
    answer_tokens: int

    def errors(self, batched: bool) -> dict[str, Errors]:
        """Prefill and decoding have their own kernels, so neither may hide in the other's mean."""
        found = {}
        for mode, fields in [("plain", PLAIN), ("contrast", UNCUT)]:
            parts: dict[str, list[torch.Tensor]] = {"prefill": [], "decode": []}
            choices = self._complete(fields | {"echo": True, "logprobs": TOP}, batched)
            for prompt, choice in zip(self.prompts, choices, strict=True):
                tokens = self._checked(read("".join(choice["logprobs"]["tokens"])), len(prompt))
                expected = self._scores(tokens, fields).log_softmax(-1)
                tops = choice["logprobs"]["top_logprobs"][1:]
                listed = [(at, int(token), logprob) for at, top in enumerate(tops) for token, logprob in top.items()]
                positions, rivals, served = map(torch.tensor, zip(*listed, strict=True))
                exact, rounded = expected[:, positions, rivals]
                both = (torch.stack([served, rounded]) - exact).abs()
                parts["prefill"].append(both[:, positions < len(prompt)])
                parts["decode"].append(both[:, positions >= len(prompt)])
            for part, distances in parts.items():
                ours, theirs = torch.cat(distances, 1)
                found[f"{mode} {part}"] = Errors(ours, theirs, self.quant)
        return found

    def device_equals_host(self) -> bool:
        """Asking for logprobs moves the choice of each token to the host."""
        return all(
            self._answers(fields, batched=False) == self._answers(fields | {"logprobs": 0}, batched=False)
            for fields in (PLAIN, CUT, UNCUT)
        )

    def batched_choices_hold(self, tolerance: float) -> bool:
        """No two batches need round alike, so each token chosen on the device must only be a near-best one."""
        for prompt, answer in zip(self.prompts, self._answers(CUT, batched=True), strict=True):
            steps = slice(len(prompt) - 1, None)
            p, scores = (self._scores(prompt + answer, fields)[0, steps] for fields in (PLAIN, CUT))
            headroom = p - p.amax(-1, keepdim=True) - math.log(ALPHA)
            best_sure = scores.masked_fill(headroom < tolerance, -math.inf).amax(-1, keepdim=True)
            allowed = (headroom >= -tolerance) & (scores >= best_sure - tolerance)
            if not allowed[range(len(answer)), answer].all():
                return False
        return True

    def _scores(self, tokens: list[int], fields: Json) -> torch.Tensor:
        p = self.original.logprobs(tokens)
        return p if fields == PLAIN else BETA * p - self.weak.logprobs(tokens)

    def _answers(self, fields: Json, batched: bool) -> list[list[int]]:
        return [self._checked(read(choice["text"]), 0) for choice in self._complete(fields, batched)]

    def _checked(self, tokens: list[int], echoed: int) -> list[int]:
        if len(tokens) != echoed + self.answer_tokens:
            raise RuntimeError(f"an answer has {len(tokens) - echoed} tokens, not {self.answer_tokens}")
        return tokens

    def _complete(self, fields: Json, batched: bool) -> list[Any]:
        choices = []
        for prompts in [self.prompts] if batched else [[prompt] for prompt in self.prompts]:
            body = {"prompt": prompts, "max_tokens": self.answer_tokens, "temperature": 0, "ignore_eos": True}
            # A cached prefix would spare the request the kernels under test.
            choices += call(f"{self.url}/v1/completions", body | fields | {"cache_salt": uuid.uuid4().hex})["choices"]
        return choices
