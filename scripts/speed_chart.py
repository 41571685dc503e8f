"""Draws the README's bars from the results of `python -m benches.wide`, which must have `targets` and `peers`.

python -m scripts.speed_chart results.json docs/speed.svg
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from benches.wide.results import EIGHT_CLIENTS, ONE_CLIENT, OTHER, OURS, PREFILL_512, Results, beside, load
from benches.wide.setup import Peer
from scripts import chart

WORKS = [ONE_CLIENT, EIGHT_CLIENTS, PREFILL_512]
# A bar's name and colour, then the side that holds its figure, and the peer if its row is in `peers`.
BARS = [
    ("icd, 8 bits", chart.GREEN, OURS, None),
    ("llama.cpp, 8 bits", chart.GREY, OTHER, None),
    ("llama.cpp, bf16", chart.GREY, OTHER, Peer.LLAMA_CPP_BF16),
    ("transformers, bf16", chart.GREY, OTHER, Peer.TRANSFORMERS),
]
TOP, BAR_HEIGHT, GROUP_HEIGHT = 42, 22, 106
LEFT, LONGEST = 390, 360


def rates(results: Results, work: str) -> list[float]:
    try:
        rows = [results["peers"][beside(work, peer)] if peer else results["targets"][work] for *_, peer in BARS]
        return [statistics.median(row.samples[side]) for row, (_, _, side, _) in zip(rows, BARS, strict=True)]
    except KeyError:
        raise SystemExit(f"the results lack {work!r}: measure the sections `targets` and `peers`") from None


def draw_group(work: str, values: list[float], top: int) -> Iterator[str]:
    """Each group has a scale of its own, or prefill would dwarf the rest."""
    yield chart.text(10, top + 15, work)
    for row, ((name, colour, _, _), value) in enumerate(zip(BARS, values, strict=True)):
        y, length = top + row * BAR_HEIGHT, round(LONGEST * value / max(values))
        yield chart.text(LEFT - 8, y + 14, name, 'font-size="14" text-anchor="end"')
        yield f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR_HEIGHT - 4}" fill="{colour}"/>'
        yield chart.text(LEFT + length + 6, y + 14, f"{value:.0f}", 'font-size="14"')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    results = load(args.results)
    groups = [draw_group(work, rates(results, work), TOP + row * GROUP_HEIGHT) for row, work in enumerate(WORKS)]
    title = "Tokens a second with contrast (peers: two sequences), SmolLM2-360M on 2 cores"
    chart.write(args.svg, TOP + len(WORKS) * GROUP_HEIGHT - 10, title, (shape for group in groups for shape in group))


if __name__ == "__main__":
    main()
