"""Wall time to train a weak adapter: `icd induce` against peft in f32, with the same layers, rows and steps.

Rows are HaluEval QA's, as JSONL. Both times include loading the model and saving the adapter; the peer's leaves out
importing torch. Ours runs with its defaults, so its frozen weights are q8. Afterwards peft loads our adapter, and its
logprobs must equal those that `icd serve --quant none` gives with it.
"""

import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benches.client import call
from benches.command import timed
from benches.peft_training import BATCH_SIZE, EPOCHS, RANK, Example, answer_logprobs, encode, load, train
from benches.rounds import Figures, alternate, argument_parser, positive, print_table, require_agreement
from benches.rows import read_rows
from scripts.server import serve

WALL_TIME = "wall time (s)"
CHECKED_ROWS = 16


def served_logprobs(url: str, example: Example) -> list[float]:
    body = {"prompt": example.prompt + example.answer, "echo": True, "logprobs": 0, "max_tokens": 0, "contrast": False}
    return call(f"{url}/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][len(example.prompt) :]


def check(model: str, examples: list[Example], our_adapter: Path, their_adapter: Path, threads: int) -> None:
    with torch.no_grad():
        plain, ours, theirs = (answer_logprobs(load(model, a), examples) for a in [None, our_adapter, their_adapter])
    with serve("--model", model, "--quant", "none", "--adapter", our_adapter, "--threads", str(threads)) as server:
        served = torch.tensor([logprob for example in examples for logprob in served_logprobs(server.url, example)])
    gap = (served - ours).abs().max().item()
    print(f"\nLoss on the first {len(examples)} rows: {-plain.mean():.3f} untrained,", end=" ")
    print(f"{-ours.mean():.3f} with our adapter, {-theirs.mean():.3f} with peft's.")
    print(f"With our adapter, peft and icd differ by at most {gap:.6f} over {len(served)} answer logprobs.")
    require_agreement(gap)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FILE")
    parser.add_argument("--limit", type=positive, default=850, help="rows to train on (default: %(default)s)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="default: %(default)s")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    rows = list(islice(read_rows(args.data), args.limit))

    with TemporaryDirectory() as folder:
        our_adapter, their_adapter = Path(folder, "icd"), Path(folder, "peft")

        def icd() -> Figures:
            recipe = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "rank": RANK, "threads": args.threads}
            seconds = timed("induce", model=args.model, data=args.data, out=our_adapter, limit=args.limit, **recipe)
            return {WALL_TIME: seconds}

        def peft() -> Figures:
            start = time.perf_counter()
            train(args.model, rows, their_adapter)
            return {WALL_TIME: time.perf_counter() - start}

        ours, theirs = alternate(args.rounds, icd, peft)
        print(f"{len(rows)} rows, {EPOCHS} epochs, {args.threads} threads, {args.rounds} rounds\n")
        print_table(ours, theirs, "peft")
        check(args.model, encode(args.model, rows[:CHECKED_ROWS]), our_adapter, their_adapter, args.threads)


if __name__ == "__main__":
    main()
