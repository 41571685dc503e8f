"""Run an `icd` command to its end."""

import subprocess
import time
from pathlib import Path

from scripts.server import BINARY


def run(*words: str | Path, **flags: object) -> str:
    """Returns its stdout. `a_b=1` is `--a-b=1`, True is a bare switch, and None or False leaves the flag out."""
    command = [BINARY, *words]
    for name, value in flags.items():
        if value is not None and value is not False:
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    result = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if result.returncode:
        raise SystemExit(f"exit status {result.returncode} from: {' '.join(map(str, command))}")
    return result.stdout


def timed(*words: str | Path, **flags: object) -> float:
    """Seconds of wall time."""
    start = time.perf_counter()
    run(*words, **flags)
    return time.perf_counter() - start
