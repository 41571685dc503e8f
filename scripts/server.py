"""Run `icd serve` for the length of a `with` block."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BANNER = "Listening on "
STOP_SECONDS = 10


@dataclass(frozen=True)
class Server:
    url: str  # With no path: OpenAI clients need `url + "/v1"`.
    process: subprocess.Popen[str]


@contextmanager
def serve(*flags: str | Path) -> Iterator[Server]:
    """Start $BINARY (default: target/release/icd) on a free port. Its logs go to our stderr."""
    binary = os.environ.get("BINARY", ROOT / "target/release/icd")
    with subprocess.Popen([binary, "serve", "--port", "0", *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            line = process.stdout.readline()
            if not line.startswith(BANNER):
                raise RuntimeError(f"{binary} did not start; see its stderr (stdout began {line!r})")
            yield Server(line.removeprefix(BANNER).strip(), process)
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
