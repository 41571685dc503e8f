"""Runs the named checks, or all of them."""

import argparse
import asyncio
import os
import sys

from . import monitoring, replicas, soak

CHECKS = {"monitoring": monitoring.check, "replicas": replicas.check, "soak": soak.check}
LIMIT_SECONDS = 600


async def run(names: list[str]) -> int:
    passed = failed = 0
    for name in names:
        print(name, flush=True)
        async with asyncio.timeout(LIMIT_SECONDS):
            findings = await CHECKS[name]()
        for holds, text in findings:
            print(f"  {'ok  ' if holds else 'FAIL'} {text}", flush=True)
            passed, failed = passed + holds, failed + (not holds)
    print(f"{passed} passed, {failed} failed")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.operations", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    chosen = parser.parse_args().checks or list(CHECKS)
    if unknown := set(chosen) - set(CHECKS):
        parser.error(f"unknown checks: {', '.join(sorted(unknown))}")
    os.environ.setdefault("RUST_LOG", "error")  # A line for each request would bury the findings.
    sys.exit(1 if asyncio.run(run(chosen)) else 0)


if __name__ == "__main__":
    main()
