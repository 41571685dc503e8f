"""Draws docs/quality.svg from the gains in docs/quality.md's table.

python -m scripts.quality_chart
"""

import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
GAIN = re.compile(r"([+-][\d.]+) \[([+-]?[\d.]+), ([+-]?[\d.]+)\]")
ZERO, PIXELS_A_POINT, ROW_HEIGHT, WIDTH = 560, 10, 30, 800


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
    colour = "#1a7f37" if gain.low > 0 else "#57606a"
    return (
        f'<text x="10" y="{y + 5}">{escape(gain.label)}</text>'
        f'<path d="M{low} {y}H{high}" stroke="{colour}" stroke-width="2"/>'
        f'<circle cx="{value}" cy="{y}" r="5" fill="{colour}"/>'
        f'<text x="{high + 8}" y="{y + 5}" fill="{colour}">{gain.value:+.1f}</text>'
    )


def main() -> None:
    gains = read_gains((DOCS / "quality.md").read_text())
    height = ROW_HEIGHT * (len(gains) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Points gained over plain decoding, with 95% intervals</text>',
        f'<path d="M{ZERO} 40V{height - 10}" stroke="#bbb"/>',
        *(draw_row(gain, ROW_HEIGHT * (row + 2)) for row, gain in enumerate(gains)),
        "</svg>\n",
    ]
    (DOCS / "quality.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
