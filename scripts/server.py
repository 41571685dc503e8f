"""Run `icd serve` for the length of a `with` block."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("BINARY", ROOT / "target/release/icd")
BANNER = "Listening on "
STOP_SECONDS = 10


@dataclass(frozen=True)
class Server:
    url: str  # With no path: OpenAI clients need `url + "/v1"`.
    process: subprocess.Popen[str]


@contextmanager
def child(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """A process that does not outlive the block. `options` are Popen's."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def serve(*flags: str | Path) -> Iterator[Server]:
    """Start $BINARY (default: target/release/icd) on a free port. Its logs go to our stderr."""
    with child([BINARY, "serve", "--port", "0", *flags], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        line = process.stdout.readline()
        if not line.startswith(BANNER):
            raise RuntimeError(f"{BINARY} did not start; see its stderr (stdout began {line!r})")
        yield Server(line.removeprefix(BANNER).strip(), process)
