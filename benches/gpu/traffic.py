"""Times a server under one load, with contrast and without."""

import statistics
from dataclasses import dataclass

from benches.client import metric
from benches.rounds import Figures, Samples, alternate
from benches.serving import Ask, run_ours
from scripts.fixtures.files import Json

from .checkpoints import random_tokens
from .comparison import ALPHA, BETA, CUT
from .report import Row
from .setup import Load

DECODE, WITH_PREFILL, FIRST_TOKEN, SET_SIZE = "Decode tokens/s", "With prefill", "First token (ms)", "Set size"
HISTOGRAMS = {FIRST_TOKEN: ("icd_time_to_first_token_seconds", 1000), SET_SIZE: ("icd_plausible_set_size", 1)}
WARM_UP_TOKENS = 8
NOTE = (
    f"Greedy, with alpha {ALPHA:g} and beta {BETA:g}; medians, with the range of the rounds. Decode counts from the "
    "last client's first token. First token (waiting included) and the plausible set's size are means from /metrics."
)


@dataclass(frozen=True)
class Timing:
    clients: int
    load: Load
    contrast: Samples
    plain: Samples

    def cost(self, rate: str) -> list[float]:
        """How many times longer contrast takes. A rate is 0 if its answers ended before the clock started."""
        pairs = zip(self.plain[rate], self.contrast[rate], strict=True)
        return [plain / contrast for plain, contrast in pairs if plain and contrast]

    def rows(self, weak: str) -> list[Row]:
        tokens = f"{self.load.prompt_tokens}+{self.load.answer_tokens}"
        case: Row = {"Weak": weak, "Tokens": tokens, "Clients": self.clients}
        contrast: Row = {**case, **self.contrast, "Cost with prefill": self.cost(WITH_PREFILL)}
        if sizes := self.contrast.get(SET_SIZE):
            contrast[SET_SIZE] = statistics.mean(sizes)
        return [contrast, {**case, "Weak": "none", **self.plain}]


def measure(url: str, shape: Json, clients: int, load: Load) -> Timing:
    def contrast() -> Figures:
        return _run(url, shape, clients, load, True)

    def plain() -> Figures:
        return _run(url, shape, clients, load, False)

    # The clients split one prompt's length, which wakes the kernels of prefill and of this batch at little cost.
    for contrasted in (True, False):
        _run(url, shape, clients, Load(load.prompt_tokens // clients, WARM_UP_TOKENS, rounds=1), contrasted)
    return Timing(clients, load, *alternate(load.rounds, contrast, plain, quiet=True))


def _run(url: str, shape: Json, clients: int, load: Load, contrast: bool) -> Figures:
    prompts = [random_tokens(load.prompt_tokens, shape, seed=client) for client in range(clients)]

    def ask(client: int) -> Ask:
        return "/v1/completions", {"prompt": prompts[client], "temperature": 0} | (CUT if contrast else {})

    def totals() -> dict[str, float]:
        series = [f"{name}_{part}" for name, _ in HISTOGRAMS.values() for part in ("sum", "count")]
        return {name: metric(url, name) for name in series}

    before = totals()
    run = run_ours(url, clients, load.answer_tokens, contrast, ask)
    added = {name: total - before[name] for name, total in totals().items()}
    figures = {DECODE: run.decode, WITH_PREFILL: run.with_prefill}
    for figure, (name, scale) in HISTOGRAMS.items():
        if count := added[f"{name}_count"]:
            figures[figure] = scale * added[f"{name}_sum"] / count
    return figures
