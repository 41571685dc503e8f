"""Thousands of mixed requests from rough clients, against a small cache and a short queue."""

import asyncio
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from . import client, scrape, workload
from .findings import Finding, none_of, some_of
from .processes import address_of, eventually, serve_tiny
from .visitors import BULKY, SERVER_FLAGS, Ending, Fault, Visitors

VISITS = 5000
DISTINCT_REQUESTS = 1000
CLIENTS = 10
# Each round opens with a burst of visits that do not wait for a free client, and so overload the server.
ROUND, BURST = 500, 40
# A small step spreads each prompt over several, so that clients can leave in prefill.
LIMITS = ["--kv-cache-mb=1", "--max-running=8", "--max-queue=8", "--max-batch-tokens=32"]
GAUGES = ["icd_requests_running", "icd_requests_waiting", "icd_kv_cache_usage_ratio"]
MOST_GROWTH = 0.1
MOST_SCRAPE_MS = 10

Behaviour = Callable[[random.Random], Awaitable[Ending]]


async def run_visits(visitors: Visitors) -> tuple[Counter[Ending], Counter[str]]:
    shares: dict[Behaviour, float] = {
        visitors.wait: 69,
        visitors.leave_soon: 17,
        visitors.leave_mid_answer: 5,
        visitors.send_bad_input: 9,
    }
    # At fixed places in a round. Each holds a write buffer in the server, so a chance cluster would look like a leak.
    stalls = {150: visitors.stall_too_long, 350: visitors.stall_briefly}
    endings: Counter[Ending] = Counter()
    faults: Counter[str] = Counter()
    free_clients = asyncio.Semaphore(CLIENTS)

    async def visit(number: int, behaviour: Behaviour) -> None:
        try:
            endings[await behaviour(random.Random(number))] += 1
        except (Fault, *client.FAILURES) as error:
            if isinstance(error, client.Refused) and error.status == 429 and error.retry_after:
                endings[Ending.OVERLOADED] += 1
                await asyncio.sleep(0.05)
            else:
                faults[f"{behaviour.__name__}: {type(error).__name__}: {error}"] += 1

    async with asyncio.TaskGroup() as visits:
        for number, behaviour in enumerate(random.Random(0).choices(list(shares), list(shares.values()), k=VISITS)):
            place = number % ROUND
            if place < BURST or place in stalls:
                visits.create_task(visit(number, stalls.get(place, behaviour)))
            else:
                await free_clients.acquire()
                visits.create_task(visit(number, behaviour)).add_done_callback(lambda _: free_clients.release())
    return endings, faults


def judge_counters(values: dict[str, float]) -> list[Finding]:
    ended = {series.split('"')[1]: n for series, n in values.items() if series.startswith("icd_requests_finished")}
    admitted, begun = values["icd_queue_seconds_count"], values["icd_time_to_first_token_seconds_count"]
    taken = sum(ended.values())
    return [
        none_of("5xx series in the metrics", [series for series in values if 'status="5' in series]),
        (ended["error"] == 0, f"choices that failed in the engine: {ended['error']:.0f}"),
        some_of("choices left while queued", taken - admitted),
        some_of("choices left in prefill", admitted - begun),
        some_of("choices left mid-answer", ended["abort"] - (taken - begun)),
        some_of("preemptions", values["icd_preemptions_total"]),
    ]


def judge_samples(samples: list[scrape.Sample]) -> list[Finding]:
    busy = [sample for sample in samples if sample.waiting > 0]
    # The first fifth is warm-up: the KV cache is taken as it is used.
    fifth = len(busy) // 5
    early, late = (
        statistics.median(sample.resident_bytes for sample in part) / 2**20
        for part in (busy[fifth : 2 * fifth], busy[-fifth:])
    )
    cuts = statistics.quantiles((sample.seconds * 1000 for sample in busy), n=100)
    p50, p99 = cuts[49], cuts[98]
    return [
        (late <= early * (1 + MOST_GROWTH), f"resident memory: {early:.1f} MiB early, {late:.1f} MiB late"),
        (
            p99 < MOST_SCRAPE_MS,
            f"/metrics while requests queue: p50 {p50:.1f} ms, p99 {p99:.1f} ms, over {len(busy)} scrapes"
            f" (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)",
        ),
    ]


async def check() -> list[Finding]:
    requests = [workload.mixed(seed) for seed in range(DISTINCT_REQUESTS)]
    with serve_tiny(*SERVER_FLAGS) as reference:
        expected = await client.answers_alone(address_of(reference), requests + BULKY)

    with serve_tiny(*LIMITS, *SERVER_FLAGS) as server:
        address, started = address_of(server), time.monotonic()
        open_files = scrape.metrics(address)["process_open_fds"]
        async with client.connect(address) as session:
            with scrape.sampling(address) as samples:
                endings, faults = await run_visits(Visitors(session, requests, expected))
        seconds = time.monotonic() - started
        idle = await eventually(lambda: not any(scrape.metrics(address)[gauge] for gauge in GAUGES), 2)
        closed = await eventually(lambda: scrape.metrics(address)["process_open_fds"] <= open_files, 2)
        kinds = [f"{count} times, {fault}" for fault, count in faults.most_common()]
        return [
            none_of(f"kinds of fault (5xx, wrong or lost answer) in {VISITS} requests, {seconds:.0f} s", kinds),
            *(some_of(ending, endings[ending]) for ending in Ending),
            *judge_counters(scrape.metrics(address)),
            (idle, "gauges are back at 0"),
            (closed, "every connection is closed"),
            *judge_samples(samples),
        ]
