"""The file of results, and its tables."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from benches.rounds import Samples, print_markdown, summary

from .setup import Peer

OURS, OTHER, LIMIT = "ours", "other", "limit"
# The works that the README's chart shows: each is a row of `targets`, and several of `goal` and `peers`.
ONE_CLIENT, EIGHT_CLIENTS, PREFILL_512 = "1 client", "8 clients", "Prefill of 512 tokens"
HEADING = ["Work", "Unit", "Ours", "Against", "Its figure", "Ratio", "Limit", "Target", "Met"]


def beside(work: str, peer: Peer) -> str:
    return f"{work}, beside {peer.value}"


@dataclass(frozen=True)
class Target:
    """For the ratio, or for our figure in a row that has no other."""

    least: float | None = None
    most: float | None = None

    def cells(self, value: float) -> list[str]:
        if self.least is not None:
            return [f"at least {self.least:g}", "yes" if value >= self.least else "NO"]
        assert self.most is not None
        return [f"at most {self.most:g}", "yes" if value <= self.most else "NO"]


@dataclass
class Result:
    unit: str
    against: str
    settings: str
    samples: Samples  # One for each round.
    error: str | None = None

    def cells(self, target: Target | None) -> list[str]:
        if self.error:
            return [self.unit, "failed", self.against, "", "", "", "", "NO"]
        ours, other = self.samples[OURS], self.samples.get(OTHER)
        # Within each round, since neighbouring runs meet the same noise.
        ratios = [a / b for a, b in zip(ours, other, strict=True)] if other else None
        figures = [summary(ours), self.against, summary(other), summary(ratios), summary(self.samples.get(LIMIT))]
        return [self.unit, *figures, *(target.cells(statistics.median(ratios or ours)) if target else ["", ""])]


# By section, then by a row's label.
Results = dict[str, dict[str, Result]]


def load(path: Path) -> Results:
    sections = json.loads(path.read_text()) if path.exists() else {}
    return {name: {label: Result(**row) for label, row in rows.items()} for name, rows in sections.items()}


def save(path: Path, section: str, label: str, result: Result) -> None:
    """Replaces one row, and keeps what other runs have measured."""
    results = load(path)
    results.setdefault(section, {})[label] = result
    partial = path.with_name(path.name + ".part")
    partial.write_text(json.dumps(results, indent=1, default=asdict) + "\n")
    partial.replace(path)


def print_section(name: str, targets: dict[str, Target | None], found: dict[str, Result]) -> None:
    """`targets` has the rows' labels, in order."""
    shown = {label: found[label] for label in targets if label in found}
    if not shown:
        return
    print(f"## {name}\n")
    for settings in dict.fromkeys(result.settings for result in shown.values()):
        print(f"{settings}\n")
    rows = [[label, *result.cells(targets[label])] for label, result in shown.items()]
    filled = [column for column in zip(HEADING, *rows, strict=True) if any(column[1:])]
    print_markdown([list(row) for row in zip(*filled, strict=True)])
    print()
    for label, result in shown.items():
        if result.error:
            print(f"{label}: {result.error}\n")
