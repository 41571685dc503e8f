"""Holds each fixture classifier's token scores against transformers."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from benches.client import call
from benches.rows import Row
from benches.torch_detector import TorchDetector
from scripts.fixtures.classification import PAIRS
from scripts.fixtures.classifiers import CLASSIFIERS
from scripts.fixtures.files import load_tokenizer
from scripts.server import ROOT

from .pool import LOADING, Jobs
from .reference import Errors, rounded
from .report import Section
from .setup import Setup


def jobs(setup: Setup, section: Section, idle_model: Path, flags: list[str]) -> Jobs:
    """The server needs `idle_model`, but the classifier never calls it."""
    table = section.table("Classifiers against transformers", "Scores run from 0 to 1. The tolerance is as above.")

    def compare(name: str) -> None:
        folder = ROOT / "tests/fixtures/classifiers" / name
        with setup.serve(idle_model, "--detector", folder, *flags) as server:
            errors = _errors(server.url, folder)
        table.append(
            {
                "Classifier": name,
                "Tokens": len(errors.ours),
                "Error": errors.ours.mean().item(),
                "Gap": errors.theirs.mean().item(),
                "Share of tolerance": errors.share,
                "Verdict": section.check(name, errors.share <= 1),
            }
        )

    return {name: partial(compare, name) for name in CLASSIFIERS}


def _errors(url: str, folder: Path) -> Errors:
    with LOADING:
        peer = TorchDetector(str(folder))
        peer.tokenizer = load_tokenizer(str(folder))
    rows = list(filter(peer.fits, ({"source": source, "text": text} for source, text in PAIRS)))
    served = [call(f"{url}/v1/detect", row)["tokens"] for row in rows]

    def scores() -> torch.Tensor:
        return torch.tensor([pair for both in zip(rows, served, strict=True) for pair in _paired(peer, *both)]).T

    ours, exact = scores()
    peer.model = rounded(peer.model)
    return Errors((ours - exact).abs(), (scores()[1] - exact).abs())


def _paired(peer: TorchDetector, row: Row, tokens: list[Any]) -> list[tuple[float, float]]:
    """Our score and the peer's for each of our tokens, which takes the worst of those that it touches."""
    offsets, logits = peer.read(row)
    theirs = list(zip(offsets, logits.float().softmax(-1)[:, peer.bad_label].tolist(), strict=True))
    pairs = []
    for token in tokens:
        if touched := [score for (start, end), score in theirs if start < token["end"] and token["start"] < end]:
            pairs.append((token["score"], max(touched)))
    return pairs
