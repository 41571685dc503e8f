"""Draws the README's bars from the results of `python -m benches.wide`, which must have `targets` and `goal`.

python -m scripts.speed_chart results.json docs/speed.svg
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from benches.wide.results import EIGHT_CLIENTS, ONE_CLIENT, OTHER, OURS, PREFILL_512, Results, load
from scripts import chart

WORKS = [ONE_CLIENT, EIGHT_CLIENTS, PREFILL_512]
# A bar's name and colour, then the section and the side that hold its figure.
BARS = [
    ("icd, with contrast", chart.GREEN, "targets", OURS),
    ("llama.cpp, no contrast", chart.GREY, "goal", OTHER),
    ("llama.cpp, two sequences", "#afb8c1", "targets", OTHER),
]
TOP, BAR_HEIGHT, GROUP_HEIGHT = 42, 22, 84
LEFT, LONGEST = 390, 360


def rates(results: Results, work: str) -> list[float]:
    try:
        return [statistics.median(results[section][work].samples[side]) for _, _, section, side in BARS]
    except KeyError:
        raise SystemExit(f"the results lack {work!r}: measure the sections `targets` and `goal`") from None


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
    title = "Tokens a second on the CPU, SmolLM2-360M-Instruct at 8 bits"
    chart.write(args.svg, TOP + len(WORKS) * GROUP_HEIGHT - 10, title, (shape for group in groups for shape in group))


if __name__ == "__main__":
    main()
