"""Gathers each section's tables and failures, as Markdown and JSON."""

import signal
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benches.rounds import print_markdown, summary
from scripts.fixtures.files import write_json

# A list holds a figure for each round.
Cell = str | int | float | list[float] | None
Row = dict[str, Cell]


class Overrun(BaseException):
    """Not an Exception, so that it ends the whole section and not one attempt."""


@dataclass
class Table:
    title: str
    note: str = ""
    rows: list[Row] = field(default_factory=list)

    def print(self, card: str) -> None:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        print(f"\n### {self.title}, on {card}\n")
        print_markdown([columns, *([_text(row.get(name)) for name in columns] for row in self.rows)])
        if self.note:
            print(f"\n{self.note}")


def _text(cell: Cell) -> str:
    if isinstance(cell, list):
        return _text(cell[0]) if len(cell) == 1 else summary(cell)
    if isinstance(cell, float):
        return f"{cell:.1f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return "" if cell is None else str(cell)


def target(name: str, ratios: list[float], least: float | None = None, most: float | None = None) -> Row:
    row: Row = {"Decoding": name, "Ratio": ratios}
    if ratios and least:
        row |= {"Target": f"at least {least:g}", "Met": "yes" if statistics.median(ratios) >= least else "NO"}
    if ratios and most:
        row |= {"Target": f"at most {most:g}", "Met": "yes" if statistics.median(ratios) <= most else "NO"}
    return row


@dataclass
class Section:
    tables: list[Table] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    seconds: float = 0.0

    def table(self, title: str, note: str = "") -> list[Row]:
        """Rows count as soon as they are appended, so a later failure loses none."""
        self.tables.append(Table(title, note))
        return self.tables[-1].rows

    def check(self, what: str, holds: bool) -> str:
        """The verdict, for a cell."""
        if not holds:
            self.failures.append(what)
        return "ok" if holds else "FAILED"

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Records an error in the block, and goes on after it."""
        try:
            yield
        except (Exception, SystemExit) as error:  # benches.client exits on an HTTP error.
            traceback.print_exc()
            self.failures.append(f"{what}: {type(error).__name__}: {error}")

    @property
    def outcome(self) -> str:
        if self.failures:
            return "FAILED"
        if not any(table.rows for table in self.tables):
            return "not run"
        return "ok, in part" if self.not_run else "ok"


@dataclass
class Report:
    card: str
    versions: dict[str, str]
    out: Path | None
    sections: dict[str, Section] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A path that cannot be written should fail before the work.
        self._save()

    @property
    def failed(self) -> bool:
        return any(section.failures for section in self.sections.values())

    @contextmanager
    def section(self, name: str, seconds: int) -> Iterator[Section]:
        def overrun(*_: object) -> None:
            raise Overrun

        section = self.sections[name] = Section()
        print(f"\n## {name}", flush=True)
        start = time.perf_counter()
        signal.signal(signal.SIGALRM, overrun)
        signal.alarm(seconds)
        try:
            with section.attempt(name):
                yield section
        except Overrun:
            section.failures.append(f"stopped after {seconds} s; see --timeout")
        except KeyboardInterrupt:
            section.failures.append("interrupted")
            raise SystemExit(1) from None
        finally:
            signal.alarm(0)
            section.seconds = time.perf_counter() - start
            self._save()
            self._print(section)

    def print_outcomes(self) -> None:
        rows: list[Row] = [
            {"Section": name, "Outcome": section.outcome, "Seconds": round(section.seconds)}
            for name, section in self.sections.items()
        ]
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        Table("Outcomes", f"With {versions}.", rows).print(self.card)

    def _print(self, section: Section) -> None:
        for table in section.tables:
            if table.rows:
                table.print(self.card)
        lines = [f"- Not run: {what}" for what in section.not_run] + [f"- FAILED: {what}" for what in section.failures]
        if lines:
            print("", *lines, sep="\n")
        sys.stdout.flush()

    def _save(self) -> None:
        if self.out:
            sections = {name: {"outcome": part.outcome} | asdict(part) for name, part in self.sections.items()}
            write_json(self.out, {"card": self.card, "versions": self.versions, "sections": sections})
