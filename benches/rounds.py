"""Measure us and a peer in turns, and print how they compare."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable

Figures = dict[str, float]
Samples = dict[str, list[float]]
TOLERANCE = 1e-3


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=3, help="turns for each side (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=2, help="threads for each side (default: %(default)s)")
    return parser


def alternate(rounds: int, *sides: Callable[[], Figures], quiet: bool = False) -> list[Samples]:
    """Each side's figures, round by round. The order flips, so that a drifting machine favours neither."""
    samples: list[Samples] = [defaultdict(list) for _ in sides]
    turns = list(zip(sides, samples, strict=True))
    for number in range(1, rounds + 1):
        for measure, kept in turns:
            for name, value in measure().items():
                kept[name].append(value)
                if not quiet:
                    print(f"round {number} of {rounds}, {measure.__name__}: {name}: {value:.2f}", file=sys.stderr)
        turns.reverse()
    return samples


def summary(values: list[float] | None) -> str:
    if not values:
        return ""
    median = statistics.median(values)
    digits = 2 if median < 10 else 1
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})"
    return f"{median:.{digits}f}" + (spread if len(values) > 1 else "")


def print_table(ours: Samples, theirs: Samples, peer: str) -> None:
    """Markdown. A ratio is taken within each round, since neighbouring runs meet the same noise."""
    rows = [["Median (range)", "icd", peer, f"icd / {peer}"]]
    for name, values in ours.items():
        ratios = [a / b for a, b in zip(values, theirs[name], strict=True)] if name in theirs else None
        rows.append([name, summary(values), summary(theirs.get(name)), summary(ratios)])
    print_markdown(rows)


def print_markdown(rows: list[list[str]]) -> None:
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def require_agreement(gap: float) -> None:
    """Stops unless the two sides' results differ by at most the tolerance. A gap of NaN fails too."""
    if not gap <= TOLERANCE:
        raise SystemExit(f"that is over the tolerance of {TOLERANCE}")
