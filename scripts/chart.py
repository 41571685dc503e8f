"""What the docs' charts share."""

from collections.abc import Iterable
from html import escape
from pathlib import Path

WIDTH = 800
GREEN, GREY = "#1a7f37", "#57606a"


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{" " * bool(attributes)}{attributes}>{escape(content)}</text>'


def write(path: Path, height: int, title: str, shapes: Iterable[str]) -> None:
    """The chart brings its own background, so that it reads the same on a light page and a dark one."""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(10, 22, title, 'font-weight="bold"'),
        *shapes,
        "</svg>\n",
    ]
    path.write_text("\n".join(lines))
