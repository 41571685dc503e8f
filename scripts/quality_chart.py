"""Draws docs/quality.svg from the gains in docs/quality.md's table.

python -m scripts.quality_chart
"""

import re
from dataclasses import dataclass
from pathlib import Path

from scripts import chart

DOCS = Path(__file__).parent.parent / "docs"
GAIN = re.compile(r"([+-][\d.]+) \[([+-]?[\d.]+), ([+-]?[\d.]+)\]")
ZERO, PIXELS_A_POINT, ROW_HEIGHT = 560, 10, 30


@dataclass
class Gain:
    label: str
    value: float
    low: float
    high: float


def read_gains(page: str) -> list[Gain]:
    table = page.split("## Results")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines() if line.startswith("|")]
    found = [(cells[1], GAIN.search(cells[-2])) for cells in rows]
    return [Gain(label, *map(float, match.groups())) for label, match in found if match]


def draw_row(gain: Gain, y: int) -> str:
    value, low, high = (round(ZERO + PIXELS_A_POINT * points) for points in (gain.value, gain.low, gain.high))
    colour = chart.GREEN if gain.low > 0 else chart.GREY
    return (
        chart.text(10, y + 5, gain.label)
        + f'<path d="M{low} {y}H{high}" stroke="{colour}" stroke-width="2"/>'
        + f'<circle cx="{value}" cy="{y}" r="5" fill="{colour}"/>'
        + chart.text(high + 8, y + 5, f"{gain.value:+.1f}", f'fill="{colour}"')
    )


def main() -> None:
    gains = read_gains((DOCS / "quality.md").read_text())
    height = ROW_HEIGHT * (len(gains) + 2)
    zero = f'<path d="M{ZERO} 40V{height - 10}" stroke="#bbb"/>'
    rows = [draw_row(gain, ROW_HEIGHT * (row + 2)) for row, gain in enumerate(gains)]
    chart.write(DOCS / "quality.svg", height, "Points gained over plain decoding, with 95% intervals", [zero, *rows])


if __name__ == "__main__":
    main()
