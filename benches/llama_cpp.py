"""Run a program of a llama.cpp checkout."""

import argparse
import subprocess
from collections.abc import Mapping
from pathlib import Path

BUILDING = """\
llama.cpp must be built for this processor: packaged builds may lack AVX2, and run several times slower.
In a checkout of https://github.com/ggml-org/llama.cpp:

  cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
  cmake --build build --parallel --target llama-batched-bench llama-perplexity llama-quantize
"""


def add_checkout_flag(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--llama-cpp", type=Path, required=required, metavar="DIR", help="a built checkout")
    parser.epilog = BUILDING


def run(checkout: Path, program: str, flags: Mapping[str, object], *switches: str) -> str:
    """Returns its stdout and then its stderr, since results go to either."""
    path = checkout / "build" / "bin" / program
    if not path.exists():
        raise SystemExit(f"{path} is missing. {BUILDING}")
    words = [str(word) for flag in flags.items() for word in flag]
    done = subprocess.run([path, *words, *switches], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{path} failed:\n{done.stderr[-2000:]}")
    return f"{done.stdout}\n{done.stderr}"
