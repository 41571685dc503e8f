"""Prometheus scrapes the server with the committed config, and answers every query of the dashboard."""

import asyncio
import itertools
import json
import math
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from . import client, scrape, workload
from .findings import Finding, none_of
from .processes import DOCKER, address_of, eventually, find, free_address, running, serve_tiny

COMPOSE_TARGET = "icd:8000"
WAIT_SECONDS = 45


def dashboard_queries() -> list[str]:
    panels = json.loads((DOCKER / "grafana/dashboards/icd.json").read_text())["panels"]
    return [target["expr"].replace("$__rate_interval", "20s") for panel in panels for target in panel["targets"]]


def has_data(prometheus: str, query: str) -> bool:
    series = json.loads(scrape.get(prometheus, f"/api/v1/query?{urlencode({'query': query})}"))["data"]["result"]
    # A quantile or ratio of no traffic is NaN, which Grafana shows as a gap.
    return bool(series) and all(math.isfinite(float(one["value"][1])) for one in series)


def promtool(*arguments: str, text: str = "") -> Finding:
    result = subprocess.run([find("promtool"), *arguments], input=text, capture_output=True, text=True, cwd=DOCKER)
    complaint = f"\n{result.stdout}{result.stderr}" if result.returncode else ""
    return result.returncode == 0, f"promtool {' '.join(arguments)}{complaint}"


async def trickle(address: str, stop: asyncio.Event) -> None:
    async with client.connect(address) as session:
        for seed in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            await client.ask(session, workload.mixed(seed), stream=seed % 2 == 0)
            await asyncio.sleep(0.1)


async def check() -> list[Finding]:
    committed, queries = (DOCKER / "prometheus.yml").read_text(), dashboard_queries()
    assert COMPOSE_TARGET in committed, "the scrape config no longer names the compose service"
    with serve_tiny() as server, TemporaryDirectory() as folder:
        address, prometheus, config = address_of(server), free_address(), Path(folder, "prometheus.yml")
        config.write_text(committed.replace(COMPOSE_TARGET, address))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}", f"--web.listen-address={prometheus}"]
        with running("prometheus", *flags, "--log.level=error"):
            stop = asyncio.Event()
            traffic = asyncio.create_task(trickle(address, stop))
            await eventually(lambda: all(has_data(prometheus, query) for query in queries), WAIT_SECONDS, interval=1)
            stop.set()
            await traffic
            empty = [query for query in queries if not has_data(prometheus, query)]
            return [
                promtool("check", "config", "prometheus.yml"),
                promtool("check", "metrics", text=scrape.get(address, "/metrics")),
                none_of(f"dashboard queries without data, of {len(queries)}", empty),
            ]
