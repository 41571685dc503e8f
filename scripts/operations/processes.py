"""Starts the programs under test, and waits for them."""

import asyncio
import secrets
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from scripts.server import ROOT, Server, child, serve

DOCKER = ROOT / "docker"
FIXTURES = ROOT / "tests/fixtures"
API_KEY = secrets.token_hex()


def serve_tiny(*flags: str) -> AbstractContextManager[Server]:
    model, adapter = FIXTURES / "models/llama", FIXTURES / "adapters/llama-top"
    # A key and open metrics, as in the compose file and the manifests.
    access = ["--host", "127.0.0.1", "--api-key", API_KEY, "--open-metrics"]
    return serve("--model", model, "--weak-adapter", adapter, "--threads", "1", *access, *flags)


def address_of(server: Server) -> str:
    return server.url.removeprefix("http://")


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def find(program: str) -> str:
    if path := shutil.which(program) or shutil.which(program, path="/usr/sbin"):
        return path
    raise SystemExit(f"{program} is missing. On Debian: apt-get install prometheus haproxy")


def running(program: str, *arguments: str | Path, env: dict[str, str] | None = None) -> AbstractContextManager[object]:
    return child([find(program), *arguments], env=env)


async def eventually(condition: Callable[[], object], seconds: float, interval: float = 0.05) -> bool:
    """Whether `condition` comes true in time. A program that is not listening yet counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if await asyncio.to_thread(condition):
                return True
        except (ConnectionError, FileNotFoundError):
            pass
        await asyncio.sleep(interval)
    return False
