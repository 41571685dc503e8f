"""Runs HAProxy with the committed config, and moves its replicas to new ports."""

import csv
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .processes import DOCKER, eventually, free_address, running


@dataclass(frozen=True)
class Proxy:
    address: str
    control: Path

    def _command(self, line: str) -> str:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.control))
            connection.sendall(f"{line}\n".encode())
            with connection.makefile() as reply:
                return reply.read()

    def _is_up(self, replica: int) -> bool:
        rows = csv.DictReader(self._command("show stat").splitlines())
        return any(row["svname"] == f"replica{replica}" and row["status"] == "UP" for row in rows)

    async def wait_for(self, replica: int) -> None:
        if not await eventually(lambda: self._is_up(replica), 10):
            raise RuntimeError(f"HAProxy did not take replica {replica} into service")

    def move(self, replica: int, address: str) -> None:
        host, port = address.split(":")
        self._command(f"set server icd/replica{replica} addr {host} port {port}")


@contextmanager
def route(replicas: dict[int, str]) -> Iterator[Proxy]:
    with TemporaryDirectory() as folder:
        proxy, extra = Proxy(free_address(), Path(folder, "control")), Path(folder, "control.cfg")
        extra.write_text(f"global\n    stats socket {proxy.control} level admin\n")
        addresses = {"LISTEN": proxy.address} | {f"REPLICA_{number}": address for number, address in replicas.items()}
        with running("haproxy", "-db", "-f", extra, "-f", DOCKER / "haproxy.cfg", env=addresses):
            yield proxy
