"""Runs the named sections, or all of them."""

import argparse
import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from benches import gpu
from benches.rounds import positive

from . import executables, parity, peer, speed, training, wide
from .report import Report
from .setup import FULL, SMALL, Setup

# The tests come last, since the sanitizer's time is the hardest to foresee.
SECTIONS = {
    "parity": parity.run,
    "speed": speed.run,
    "wide": wide.run,
    "peer": peer.run,
    "training": training.run,
    "tests": executables.run,
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benches.gpu", description=gpu.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="default: %(default)s")
    parser.add_argument("--weak-device", metavar="DEVICE", help="for separate weak checkpoints, such as cuda:1")
    parser.add_argument("--small", action="store_true", help="tiny shapes and loads everywhere")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the results as JSON, rewritten as they come")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="hold the checkpoints here, for later runs to reuse")
    parser.add_argument("--tests", type=Path, nargs="+", default=[], metavar="PATH", help="from cargo test --no-run")
    parser.add_argument(
        "--sanitizers",
        nargs="+",
        choices=["memcheck", "racecheck", "initcheck", "synccheck"],
        default=["memcheck"],
        help="default: memcheck",
    )
    parser.add_argument(
        "--timeout", type=positive, default=420, metavar="SECONDS", help="for each section (default: %(default)s)"
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; to try the script without one, use --device cpu --small")
    if args.device == "cpu" and not args.small:
        parser.error("--device cpu needs --small")
    return args


def main() -> None:
    args = arguments()
    # So that being cut off still stops the children and prints the tables so far.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("RUST_LOG", "warn")  # A line for each request would bury the tables.
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # Its work on the CPU is small, and the servers need the cores.
    card = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    report = Report(card + " (small shapes)" * args.small, versions, args.out)
    with TemporaryDirectory() as temporary:
        sizes = SMALL if args.small else FULL
        folder = Path(args.keep or temporary).resolve() / ("small" if args.small else "full")
        setup = Setup(args.device, args.weak_device, sizes, folder, args.tests, args.sanitizers)
        for name in dict.fromkeys(args.sections or SECTIONS):
            with report.section(name, args.timeout) as section:
                SECTIONS[name](setup, section)
    report.print_outcomes()
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
