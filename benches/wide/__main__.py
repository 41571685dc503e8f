"""Measures the chosen rows round by round, and prints every table of the results file."""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import transformers

from benches import llama_cpp, wide
from benches.rounds import argument_parser, positive

from . import results
from .bench import Bench
from .ggufs import Ggufs
from .results import Result
from .rows import Round, Row
from .sections import SECTIONS


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(wide.__doc__)
    parser.add_argument("results", type=Path, help="a JSON file; rows that this run does not measure stay in it")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=[*SECTIONS], help="default: all")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the rows whose label has it")
    parser.add_argument("--report", action="store_true", help="measure nothing, and print the tables")
    llama_cpp.add_checkout_flag(parser, required=False)
    parser.add_argument("--ggufs", type=Path, metavar="DIR", help="where GGUF files are kept, and made if missing")
    parser.add_argument("--flash-attn", choices=["on", "off"], default="on", help="for the peer (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, default=128, help="in each answer (default: %(default)s)")
    parser.add_argument("--bandwidth", type=float, metavar="GB/S", help="of reading memory (default: probed)")
    parser.add_argument("--peak", type=float, metavar="GMAC/S", help="of all threads (default: no arithmetic limit)")
    args = parser.parse_args()
    if args.report and not args.results.exists():
        parser.error(f"{args.results} does not exist")
    if not args.report and not (args.llama_cpp and args.ggufs):
        parser.error("measuring needs --llama-cpp and --ggufs")
    if args.tokens < 2:
        parser.error("--tokens must be at least 2, since decoding is timed from the first")
    return args


def describe(args: argparse.Namespace) -> str:
    bandwidth = f"{args.bandwidth:g} GB/s" if args.bandwidth else "probed bandwidth"
    peak = f" and {args.peak:g} GMAC/s" if args.peak else " alone"
    return (
        f"{time.strftime('%Y-%m-%d %H:%M')}: {args.threads} threads, answers of up to {args.tokens} tokens, "
        f"the peer's flash attention {args.flash_attn}, limits from {bandwidth}{peak}."
    )


def measure(row: Row, this: Round, result: Result) -> str:
    """Adds a round to `result`, and says how it went. One row's failure does not cost a long run the others."""
    try:
        figures = row.measure(this)
    except (SystemExit, RuntimeError, OSError) as error:  # benches.client exits on an HTTP error.
        result.error = str(error)
        return f"failed: {error}"
    for side, value in figures.items():
        result.samples.setdefault(side, []).append(value)
    return ", ".join(f"{side} {value:.2f}" for side, value in figures.items()) + f" {row.figure}"


def run(args: argparse.Namespace) -> bool:
    """Returns whether every row was measured."""
    settings = describe(args)
    chosen = [
        (name, row, Result(row.figure, row.against(), settings, {}))
        for name in args.sections
        for row in SECTIONS[name]
        if re.search(args.match, row.label, re.IGNORECASE)
    ]
    if not chosen:
        raise SystemExit(f"no row's label has {args.match!r}")
    os.environ.setdefault("RUST_LOG", "warn")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ggufs, start = Ggufs(args.llama_cpp, args.ggufs), time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(
            Bench(args.threads, args.tokens, args.flash_attn, args.bandwidth, args.peak, ggufs, Path(scratch))
        ) as bench,
    ):
        for number in range(1, args.rounds + 1):
            # The order flips, so that a drifting machine favours neither side.
            this = Round(bench, ours_first=number % 2 == 1)
            for name, row, result in chosen:
                if not result.error:
                    outcome = measure(row, this, result)
                    results.save(args.results, name, row.label, result)
                    elapsed = time.perf_counter() - start
                    print(f"{elapsed:5.0f} s, round {number}, {name}: {row.label}: {outcome}", file=sys.stderr)
    return not any(result.error for _, _, result in chosen)


def main() -> None:
    args = parse_arguments()
    measured = args.report or run(args)
    found = results.load(args.results)
    for name, rows in SECTIONS.items():
        results.print_section(name, {row.label: row.target for row in rows}, found.get(name, {}))
    if not measured:
        raise SystemExit("some rows failed")


if __name__ == "__main__":
    main()
