"""Runs independent jobs side by side. They spend most of their time waiting for a server of their own."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from .report import Section

Jobs = Mapping[str, Callable[[], object]]
WORKERS = 6
POLL_SECONDS = 0.1
# transformers and peft patch PyTorch for the whole process while they load a model.
LOADING = threading.Lock()


def run(section: Section, jobs: Jobs) -> None:
    """A job that fails is recorded under its name, and spoils no other."""

    def attempt(name: str) -> None:
        with section.attempt(name):
            jobs[name]()

    with ThreadPoolExecutor(WORKERS) as pool:
        futures = [pool.submit(attempt, name) for name in jobs]
        try:
            for future in futures:
                future.result()
        finally:
            # A timeout reaches only this thread. The others end when their servers do.
            pool.shutdown(wait=False, cancel_futures=True)
            while not all(future.done() for future in futures):
                for server in psutil.Process().children():
                    with suppress(psutil.NoSuchProcess):
                        server.kill()
                time.sleep(POLL_SECONDS)
