"""Rows a second from `icd detector synthesize`, against transformers in f32 on the same noised texts, both greedy.

Rows are JSONL with `source` and `target`. Both times include loading the model. The peer's leaves out importing torch,
and the noising and labelling that ours also does. The peer keeps the batch size that was fastest in a trial.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benches.command import timed
from benches.rounds import Figures, alternate, argument_parser, positive, print_table
from benches.rows import Row, read_rows
from benches.torch_synthesis import TorchRewriter

RATE = "rows/s"
QUANTS = ["none", "q8"]


def fastest_batch_size(model: str, texts: list[str], sizes: list[int]) -> int:
    if len(sizes) == 1:
        return sizes[0]
    peer = TorchRewriter(model)
    peer.rewrite(texts[:1], 1)  # Or the first size would pay for reading the weights.

    def seconds(size: int) -> float:
        start = time.perf_counter()
        peer.rewrite(texts, size)
        taken = time.perf_counter() - start
        print(f"trial, batches of {size}: {RATE}: {len(texts) / taken:.2f}", file=sys.stderr)
        return taken

    return min(sizes, key=seconds)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FILE")
    parser.add_argument("--limit", type=positive, default=256, help="pairs to rewrite (default: %(default)s)")
    parser.add_argument("--model", default="facebook/bart-base", help="default: %(default)s")
    parser.add_argument(
        "--batch-sizes", type=positive, nargs="+", default=[16, 32, 64], help="the peer's (default: %(default)s)"
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    flags = {name: getattr(args, name) for name in ["data", "limit", "model", "threads"]}
    written: dict[str, list[Row]] = {}
    rewrites: list[str] = []

    def ours_at(quant: str) -> Callable[[], Figures]:
        def icd() -> Figures:
            with TemporaryDirectory() as folder:  # A new one each time, so that nothing is resumed.
                out = Path(folder, "rows.jsonl")
                seconds = timed("detector", "synthesize", out=out, copies=1, temperature=0, quant=quant, **flags)
                written[quant] = list(read_rows(out))
            return {RATE: len(written[quant]) / seconds}

        icd.__name__ = f"icd --quant {quant}"
        return icd

    def transformers() -> Figures:
        start = time.perf_counter()
        rewrites[:] = TorchRewriter(args.model).rewrite(noised, batch_size)
        return {RATE: len(noised) / (time.perf_counter() - start)}

    ours_at("none")()  # The noise is seeded, so every run reads these texts.
    noised = [row["noised"] for row in written["none"]]
    batch_size = fastest_batch_size(args.model, noised, args.batch_sizes)
    *ours, theirs = alternate(args.rounds, *map(ours_at, QUANTS), transformers)

    print(f"{len(noised)} rows, {args.threads} threads, {args.rounds} rounds; transformers in batches of {batch_size}")
    for quant, samples in zip(QUANTS, ours, strict=True):
        texts = {row["noised"]: row["text"] for row in written[quant]}
        equal = sum(texts.get(read, "").split() == text.split() for read, text in zip(noised, rewrites, strict=True))
        print(f"\n--quant {quant}: {equal} of {len(noised)} rewrites ({equal / len(noised):.1%}) equal the peer's.\n")
        print_table(samples, theirs, "transformers")


if __name__ == "__main__":
    main()
