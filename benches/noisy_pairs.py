"""Choose short pairs, and inject hallucinations into their targets."""

import random
from collections.abc import Iterable

from benches.rows import Row

MIN_WORDS = 5
# A source may be written without blanks, so it is measured in characters.
SOURCE_CHARACTERS_A_WORD = 8
# The length of an injected span, as a share of the target's words.
SPAN_SHARES = (0.2, 0.6)


def short_pairs(pairs: Iterable[Row], max_words: int, excluded: set[str]) -> list[Row]:
    """One pair for each source, so that no split can share one with another."""
    targets = {
        pair["source"]: " ".join(words)
        for pair in pairs
        if MIN_WORDS <= len(words := pair["target"].split()) <= max_words
        and 0 < len(pair["source"].strip()) <= SOURCE_CHARACTERS_A_WORD * max_words
        and pair["source"] not in excluded
    }
    return [{"source": source, "target": target} for source, target in targets.items()]


def inject(target: str, other: str, rng: random.Random) -> Row:
    """Puts a run of the other's words between two of the target's, or in place of as many."""
    words, foreign = target.split(), other.split()
    length = min(len(foreign), max(1, round(rng.uniform(*SPAN_SHARES) * len(words))))
    taken = rng.randint(0, len(foreign) - length)
    span = " ".join(foreign[taken : taken + length])
    replaced = rng.choice([0, length])
    at = rng.randint(0, len(words) - replaced)
    start = sum(len(word) + 1 for word in words[:at])
    text = " ".join([*words[:at], span, *words[at + replaced :]])
    return {"text": text, "spans": [{"start": start, "end": start + len(span)}]}


def noisy_corpus(pairs: list[Row], rng: random.Random) -> list[Row]:
    """Labelled rows, of which half have a span from another of the pairs."""
    rows = [
        {"id": str(at), "group": "injected", "source": pair["source"], "text": pair["target"], "spans": []}
        for at, pair in enumerate(pairs)
    ]
    for at in rng.sample(range(len(pairs)), len(pairs) // 2):
        other = pairs[at - rng.randrange(1, len(pairs))]
        rows[at] |= inject(pairs[at]["target"], other["target"], rng)
    return rows
