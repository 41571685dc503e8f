"""Reads a server's metrics, once or from a process of their own."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from multiprocessing.connection import Connection

INTERVAL_SECONDS = 0.02


def get(address: str, path: str) -> str:
    with closing(HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"GET {path} answered {response.status}: {response.read()!r}")
        return response.read().decode()


def parse(text: str) -> dict[str, float]:
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {series: float(value) for series, value in lines}


def metrics(address: str) -> dict[str, float]:
    return parse(get(address, "/metrics"))


@dataclass(frozen=True)
class Sample:
    seconds: float  # To connect, ask and read.
    waiting: float
    resident_bytes: float


def _sample_until_told(address: str, pipe: Connection) -> None:
    samples = []
    while not pipe.poll(INTERVAL_SECONDS):
        started = time.perf_counter()
        text = get(address, "/metrics")
        seconds = time.perf_counter() - started
        values = parse(text)
        samples.append(Sample(seconds, values["icd_requests_waiting"], values["process_resident_memory_bytes"]))
    pipe.recv()
    pipe.send(samples)


@contextmanager
def sampling(address: str) -> Iterator[list[Sample]]:
    """The list is filled when the block ends. In this process, the load's own work would be timed too."""
    ours, theirs = multiprocessing.Pipe()
    sampler = multiprocessing.get_context("spawn").Process(target=_sample_until_told, args=(address, theirs))
    sampler.start()
    theirs.close()
    samples: list[Sample] = []
    try:
        yield samples
        ours.send("stop")
        samples.extend(ours.recv())
    finally:
        sampler.terminate()
        sampler.join()
