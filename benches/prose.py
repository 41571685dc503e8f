"""Natural text that every checkout has."""

from benches.rows import read_rows
from scripts.server import ROOT

FILES = ["claims-fit.jsonl", "twins-fit.jsonl", "twins-test.jsonl"]


def passages() -> list[str]:
    """Each once: twin rows share a source, and a repeat would be too easy to predict."""
    return list(dict.fromkeys(row["source"] for name in FILES for row in read_rows(ROOT / "data" / name)))


def prose() -> str:
    return "\n\n".join(passages())
