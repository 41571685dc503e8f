"""The kinds of row, and how each is measured in a round."""

import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from benches.rounds import Figures, Samples, alternate

from .bench import Bench, Job
from .figures import CHECKSUM, REPEATS
from .limits import limits
from .ours import Generate
from .peer import jobs
from .results import LIMIT, OTHER, OURS, Target
from .setup import Peer, Weak

# More repetition than this is an answer that loops, which draft tokens would speed up as no real answer is.
MOST_REPEATS = 0.25


@dataclass
class Round:
    bench: Bench
    ours_first: bool
    _done: dict[str, Figures] = field(default_factory=dict)

    def figures(self, job: Job) -> Figures:
        """Rows that need the same job share one run of it."""
        if repr(job) not in self._done:
            self._done[repr(job)] = job.run(self.bench)
        return self._done[repr(job)]


@dataclass(frozen=True)
class Row(ABC):
    label: str
    figure: str
    target: Target | None = field(default=None, kw_only=True)

    @abstractmethod
    def against(self) -> str:
        """What our figure is divided by."""

    @abstractmethod
    def measure(self, this: Round) -> Figures: ...


@dataclass(frozen=True)
class Alone(Row):
    job: Job

    def against(self) -> str:
        return ""

    def measure(self, this: Round) -> Figures:
        return {OURS: this.figures(self.job)[self.figure]}


@dataclass(frozen=True)
class AgainstLimit(Row):
    work: Generate

    def against(self) -> str:
        return "the limit"

    def measure(self, this: Round) -> Figures:
        # Run afresh, since the bandwidth of a shared machine drifts.
        return {OURS: self.work.run(this.bench)[self.figure], OTHER: limits(self.work, this.bench)[self.figure]}


@dataclass(frozen=True)
class AgainstPeer(Row):
    work: Generate
    job: Job | None = None  # What we do instead, where the peer can only come near it. The limit is then unknown.
    peer: Peer = field(default=Peer.LLAMA_CPP, kw_only=True)

    def against(self) -> str:
        if not self.work.contrast:
            return f"{self.peer.value}, plain"
        return f"{self.peer.value}, two {'models' if self.work.setup.weak is Weak.SMALL_MODEL else 'sequences'}"

    def measure(self, this: Round) -> Figures:
        ours, theirs = self.job or self.work, jobs(self.peer, self.work, this.bench)
        for job in [ours, *theirs] if this.ours_first else [*theirs, ours]:
            this.figures(job)
        in_turn = 1 / sum(1 / this.figures(job)[self.figure] for job in theirs)
        figures = {OURS: this.figures(ours)[self.figure], OTHER: in_turn}
        if self.job is None and (limit := limits(self.work, this.bench).get(self.figure)):
            figures[LIMIT] = limit
        return figures


@dataclass(frozen=True)
class AgainstOurs(Row):
    """Small differences drown in noise, so the two jobs take several turns, and none is shared with another row."""

    job: Job
    other: Job
    other_name: str
    turns: int = 1

    def against(self) -> str:
        return self.other_name

    def measure(self, this: Round) -> Figures:
        order = 1 if this.ours_first else -1
        sides = [lambda: self.job.run(this.bench), lambda: self.other.run(this.bench)]
        ours, other = alternate(self.turns, *sides[::order], quiet=True)[::order]
        self.check(ours, other)
        return {OURS: statistics.median(ours[self.figure]), OTHER: statistics.median(other[self.figure])}

    def check(self, ours: Samples, other: Samples) -> None:
        """Stops if the two cannot be compared."""


class AgainstNoDrafts(AgainstOurs):
    def check(self, ours: Samples, other: Samples) -> None:
        if len({*ours[CHECKSUM], *other[CHECKSUM]}) > 1:
            raise SystemExit("draft tokens changed an answer")
        if max(ours[REPEATS]) > MOST_REPEATS:
            raise SystemExit(f"the answers loop: {max(ours[REPEATS]):.0%} of their phrases are repeats")
