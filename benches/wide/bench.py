"""What the jobs of one run share: its settings, its files and a server."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from benches.rounds import Figures
from benches.serving import run_ours
from scripts.server import ROOT, serve

from . import models, prompts
from .ggufs import Ggufs
from .setup import TOP_LAYERS, Setup, Weak

WEAK_PROMPT = "You mix up names, dates and numbers, and sometimes apologise that you cannot answer."
WARM_UP_TOKENS = 4


class Job(Protocol):
    """Jobs with the same `repr` do the same work."""

    def run(self, bench: "Bench") -> Figures: ...


@dataclass
class Bench:
    threads: int
    tokens: int  # In each answer.
    flash_attn: str
    bandwidth: float | None  # In GB/s.
    peak: float | None  # In GMAC/s.
    ggufs: Ggufs
    scratch: Path
    _processes: ExitStack = field(default_factory=ExitStack)
    _serving: dict[Setup, str] = field(default_factory=dict)

    def url(self, setup: Setup) -> str:
        """Of a warm server. It is kept until a job wants another, so that only one is in memory."""
        if setup not in self._serving:
            self.close()
            url = self._processes.enter_context(serve(*self.flags(setup))).url
            run_ours(url, 1, WARM_UP_TOKENS, True, prompts.HISTORY.ask)
            self._serving[setup] = url
        return self._serving[setup]

    def close(self) -> None:
        self._serving.clear()
        self._processes.close()

    def flags(self, setup: Setup) -> list[str | Path]:
        flags: list[str | Path] = ["--device", "cpu", "--threads", str(self.threads), *self._weak_flags(setup)]
        flags += ["--engine", setup.engine]
        if not setup.drafts:
            flags += ["--draft-tokens", "0"]
        if setup.gguf:
            return [*flags, "--model", self.ggufs.file(setup.model, setup.gguf)]
        return [*flags, "--model", setup.model, "--quant", setup.quant]

    def _weak_flags(self, setup: Setup) -> list[str | Path]:
        if setup.weak is Weak.PROMPT:
            return ["--weak-prompt", WEAK_PROMPT]
        if setup.weak is Weak.SMALL_MODEL:
            return ["--weak-model", models.SMALL]
        if setup.weak is Weak.TOP_ADAPTER and setup.model == models.DEFAULT:
            return ["--weak-adapter", ROOT / "assets/weak-adapter"] if setup.gguf else []
        adapter = self.scratch / setup.model / setup.weak.name
        if not adapter.exists():
            layers = range(models.shape(setup.model).layers)
            top = layers[-TOP_LAYERS:]
            models.write_adapter(adapter, setup.model, top if setup.weak is Weak.TOP_ADAPTER else layers)
        return ["--weak-adapter", adapter]
