"""The token classifier: /v1/detect over HTTP against transformers in f32, on the same checkpoint and inputs.

Rows are JSONL with `source`, `text`, `spans` and perhaps `question`. Only those that fit in one window are used, one
at a time, and both sides' times include tokenizing. With --base, the checkpoint is an encoder whose last linear layer
is fitted to a few of the rows: as costly to run as a trained detector, and of no use as one.
"""

import time
from bisect import bisect_left
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benches.client import call
from benches.rounds import Figures, alternate, argument_parser, positive, print_table
from benches.rows import Row, read_rows
from benches.torch_detector import Label, TorchDetector
from scripts.server import ROOT, serve

# The server needs a language model, which the classifier never calls.
IDLE_MODEL = ROOT / "tests/fixtures/models/llama"
RATE = "input tokens/s"


def detect(url: str, row: Row) -> Any:
    return call(f"{url}/v1/detect", {name: row.get(name) for name in ["source", "question", "text"]})


def paired_labels(detection: Any, labels: list[Label]) -> list[tuple[bool, bool]]:
    """Ours and the peer's for each of its tokens. Ours tile the text, so they are matched by where they end."""
    tokens = detection["tokens"]
    ends = [token["end"] for token in tokens]
    return [(tokens[bisect_left(ends, end)]["hallucinated"], flagged) for _, end, flagged in labels]


def compare(url: str, peer: TorchDetector, rows: list[Row], rounds: int) -> None:
    lengths = [len(peer.encode(row).input_ids) for row in rows]
    detections, labels = [detect(url, rows[0])], [peer.labels(rows[0])]  # Warms both up.

    def icd() -> Figures:
        start = time.perf_counter()
        detections[:] = [detect(url, row) for row in rows]
        return {RATE: sum(lengths) / (time.perf_counter() - start)}

    def transformers() -> Figures:
        start = time.perf_counter()
        labels[:] = [peer.labels(row) for row in rows]
        return {RATE: sum(lengths) / (time.perf_counter() - start)}

    ours, theirs = alternate(rounds, icd, transformers)
    if [detection["usage"]["prompt_tokens"] for detection in detections] != lengths:
        raise SystemExit("the two sides did not read the same number of tokens")
    pairs = [pair for both in zip(detections, labels, strict=True) for pair in paired_labels(*both)]
    agreed, flagged = sum(a == b for a, b in pairs), sum(b for _, b in pairs)

    print(f"{len(rows)} rows of {sum(lengths) / len(rows):.0f} tokens on average, {rounds} rounds\n")
    print_table(ours, theirs, "transformers")
    print(f"\nLabels agree on {agreed} of {len(pairs)} text tokens ({agreed / len(pairs):.2%}).", end=" ")
    print(f"transformers flags {flagged / len(pairs):.1%} of them.")


def main() -> None:
    parser = argument_parser(__doc__)
    checkpoint = parser.add_mutually_exclusive_group(required=True)
    checkpoint.add_argument("--detector", metavar="ID|DIR", help="a trained token classifier")
    checkpoint.add_argument("--base", metavar="ID|DIR", help="answerdotai/ModernBERT-base or FacebookAI/roberta-base")
    parser.add_argument("--data", type=Path, required=True, metavar="FILE")
    parser.add_argument("--limit", type=positive, default=20, help="rows to time (default: %(default)s)")
    parser.add_argument("--quant", choices=["q8", "none"], default="q8", help="ours (default: %(default)s)")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    peer = TorchDetector(args.detector or args.base)
    rows = list(islice(filter(peer.fits, read_rows(args.data)), args.limit))
    if not rows:
        raise SystemExit(f"no row of {args.data} has a source and fits in {peer.window} tokens")
    with TemporaryDirectory() as folder:
        if args.base:
            peer.fit_head(read_rows(args.data))
            peer.save(Path(folder))
        flags = ["--detector", args.detector or folder, "--quant", args.quant, "--threads", str(args.threads)]
        with serve("--model", IDLE_MODEL, *flags) as server:
            compare(server.url, peer, rows, args.rounds)


if __name__ == "__main__":
    main()
