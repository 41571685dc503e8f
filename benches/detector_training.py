"""Rows a second from `icd detector train`, against PyTorch in f32 with the same rows, steps and frozen layers.

Rows are JSONL with `source`, `text` and `spans`; those over --max-tokens are left out. Both times include loading the
model and saving the detector; the peer's leaves out importing torch, and it runs without dropout. Afterwards
transformers loads our detectors, and its token probabilities must equal those of `icd detect --quant none`.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benches.classifier import IDLE_MODEL
from benches.command import run, timed
from benches.rounds import Figures, alternate, argument_parser, positive, print_table, require_agreement
from benches.rows import Row, read_rows, write_rows
from benches.torch_detector import TorchDetector, overlaps
from benches.torch_detector_training import Recipe, train

RATE = "rows/s"
QUANTS = ["none", "q8"]
LEARNING_RATE = 2e-5
# What the peer's loop lacks.
EXTRAS_OFF = {"target_dropout": 1, "mlm_weight": 0, "validation_rows": 0}
CHECKED_ROWS = 16


def short_rows(model: str, data: Path, limit: int, max_tokens: int) -> list[Row]:
    reader = TorchDetector(model, "pair")
    fitting = (row for row in read_rows(data) if reader.fits(row) and len(reader.encode(row).input_ids) <= max_tokens)
    return list(islice(fitting, limit))


def gaps(peer: TorchDetector, row: Row) -> list[float]:
    """One for each of our tokens. They tile the text, and each has the worst score of the peer's that it touches."""
    offsets, logits = peer.read(row)
    scored = list(zip(offsets, logits.softmax(1)[:, peer.bad_label].tolist(), strict=True))
    touched = [[score for offset, score in scored if overlaps(token, *offset)] for token in row["tokens"]]
    return [abs(token["score"] - max(scores)) for token, scores in zip(row["tokens"], touched, strict=True) if scores]


def check(detector: Path, rows: list[Row], threads: int) -> None:
    with TemporaryDirectory() as folder:
        data, out = Path(folder, "rows.jsonl"), Path(folder, "detected.jsonl")
        write_rows(data, rows)
        run("detect", data, out=out, detector=detector, model=IDLE_MODEL, tokens=True, quant="none", threads=threads)
        peer = TorchDetector(str(detector), "pair")
        found = torch.tensor([gap for row in read_rows(out) for gap in gaps(peer, row)])
    print(f"\nWith this detector, transformers and icd differ by at most {found.max():.6f} over {len(found)} tokens.")
    require_agreement(found.max().item())


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FILE")
    parser.add_argument("--limit", type=positive, default=256, help="rows to train on (default: %(default)s)")
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="default: %(default)s")
    parser.add_argument("--freeze-layers", type=int, default=8, help="and the embeddings (default: %(default)s)")
    for name, default in {"epochs": 1, "batch-size": 16, "max-tokens": 512}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    recipe = Recipe(args.model, args.freeze_layers, args.epochs, args.batch_size, LEARNING_RATE)
    rows = short_rows(args.model, args.data, args.limit, args.max_tokens)
    if not rows:
        raise SystemExit(f"no row of {args.data} has a source and fits in {args.max_tokens} tokens")

    with TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        write_rows(data, rows)
        flags = asdict(recipe) | EXTRAS_OFF | {"data": data, "max_tokens": args.max_tokens, "threads": args.threads}

        def ours_at(quant: str) -> Callable[[], Figures]:
            def icd() -> Figures:
                out = Path(folder, quant)
                shutil.rmtree(out, ignore_errors=True)  # So that nothing is resumed.
                return {RATE: args.epochs * len(rows) / timed("detector", "train", out=out, quant=quant, **flags)}

            icd.__name__ = f"icd --quant {quant}"
            return icd

        def pytorch() -> Figures:
            start = time.perf_counter()
            train(recipe, rows, Path(folder, "pytorch"))
            return {RATE: args.epochs * len(rows) / (time.perf_counter() - start)}

        *ours, theirs = alternate(args.rounds, *map(ours_at, QUANTS), pytorch)
        print(f"{len(rows)} rows in batches of {args.batch_size}, {args.epochs} epochs,", end=" ")
        print(f"{args.freeze_layers} frozen layers, {args.threads} threads, {args.rounds} rounds")
        for quant, samples in zip(QUANTS, ours, strict=True):
            print(f"\n--quant {quant}\n")
            print_table(samples, theirs, "PyTorch")
            check(Path(folder, quant), rows[:CHECKED_ROWS], args.threads)


if __name__ == "__main__":
    main()
