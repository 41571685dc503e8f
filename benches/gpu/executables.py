"""The tests section: prebuilt Rust test executables, by themselves and under compute-sanitizer."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from scripts.server import BINARY, ROOT, child

from .report import Row, Section
from .setup import Setup

SANITIZER = "compute-sanitizer"
FILTER = "gpu"
NEEDS_NETWORK = "a_real_model"
COUNTS = re.compile(r"^test result: \w+\. (\d+) passed; (\d+) failed", re.MULTILINE)
SHOWN_CHARACTERS = 3000


def run(setup: Setup, section: Section) -> None:
    if not setup.tests:
        section.not_run.append("the Rust tests, since --tests names none")
        return
    setup.release_memory()
    rows = section.table("Rust tests")

    def test(executable: Path, tool: str, command: list[str | Path]) -> None:
        name = f"{executable.name} under {tool}" if tool else executable.name
        with section.attempt(name):
            figures, holds = _test(command, setup.device)
            case: Row = {"Executable": executable.name, "Sanitizer": tool}
            rows.append(case | figures | {"Verdict": section.check(name, holds)})

    executables = [path.resolve() for path in setup.tests]
    for executable in executables:
        test(executable, "", [executable, "--skip", NEEDS_NETWORK])
    sanitizer = shutil.which(SANITIZER) or shutil.which(SANITIZER, path="/usr/local/cuda/bin")
    if not sanitizer:
        section.not_run.append(f"{SANITIZER}, which is neither on PATH nor in /usr/local/cuda/bin")
        return
    # The sanitizer fails a program that never calls CUDA.
    executables = [path for path in executables if ": test" in _output([path, "--list", FILTER], setup.device)[1]]
    section.check(f"no test has `{FILTER}` in its name, so nothing was sanitized", bool(executables))
    for tool in setup.sanitizers:
        # A refused call, such as an allocation that does not fit, is the test's to judge.
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        for executable in executables:
            test(executable, tool, [sanitizer, *flags, executable, FILTER, "--test-threads", "1"])


def _test(command: list[str | Path], device: str) -> tuple[Row, bool]:
    start = time.perf_counter()
    status, output = _output(command, device)
    # A crash prints no counts.
    passed, failed = map(int, [(0, 0), *COUNTS.findall(output)][-1])
    holds = status == 0 and passed > 0
    if not holds:
        print(output[-SHOWN_CHARACTERS:], file=sys.stderr)
    return {"Passed": passed, "Failed": failed, "Status": status, "Seconds": time.perf_counter() - start}, holds


def _output(command: list[str | Path], device: str) -> tuple[int, str]:
    env = os.environ | {"ICD_TEST_DEVICE": device, "BINARY": str(Path(BINARY).absolute())}
    with (
        TemporaryFile("w+", errors="replace") as log,
        child(command, cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT, process_group=0) as process,
    ):
        try:
            status = process.wait()
        finally:
            # Servers that the tests started would outlive a crash or a timeout, and hold the GPU's memory.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return status, log.read()
