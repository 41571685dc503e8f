"""What a check reports."""

from collections.abc import Sequence

# Whether it holds, and what was seen.
Finding = tuple[bool, str]
MOST_SHOWN = 3


def none_of(what: str, faults: Sequence[object]) -> Finding:
    examples = "".join(f"\n         {str(fault)[:1000]}" for fault in faults[:MOST_SHOWN])
    return not faults, f"{what}: {len(faults)}{examples}"


def some_of(what: str, count: float) -> Finding:
    """A check proves nothing about a case that its load never reached."""
    return count > 0, f"{what}: {count:.0f}"
