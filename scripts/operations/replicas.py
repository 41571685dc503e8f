"""Two replicas behind HAProxy: contrast fields survive the hop, and a rolling restart loses no request."""

import asyncio
import random
from contextlib import ExitStack
from dataclasses import dataclass, field

import aiohttp

from scripts.server import Server

from . import client, haproxy, scrape, workload
from .client import Answer
from .findings import Finding, none_of, some_of
from .processes import address_of, eventually, serve_tiny
from .workload import Request

SHUTDOWN_DELAY = 2
CLIENTS = 4
SHORT = [workload.mixed(seed) for seed in range(100)]
# Takes well over the delay, so it ends only if the replica drains.
LONG = workload.lengthy(seed=0, tokens=900, n=48)
# Fields to send, and what the answer's `contrast` must then say.
CONTRASTS: list[tuple[workload.Json, workload.Json | None]] = [
    ({"contrast_alpha": 0.25, "contrast_beta": 3}, {"alpha": 0.25, "beta": 3, "weak": "adapter"}),
    ({"contrast_messages": [{"role": "user", "content": "Lie."}]}, {"weak": "messages"}),
    ({"documents": ["Ada Lovelace was born in London."]}, {"weak": "documents"}),
    ({"contrast": False}, None),
]


@dataclass
class Load:
    """Clients that never retry."""

    session: aiohttp.ClientSession
    expected: dict[Request, Answer]
    sent: int = 0
    lost: list[str] = field(default_factory=list)

    async def ask(self, request: Request, stream: bool) -> None:
        self.sent += 1
        try:
            if await client.ask(self.session, request, stream) != self.expected[request]:
                self.lost.append(f"a wrong answer to {request}, {stream=}")
        except client.FAILURES as error:
            self.lost.append(f"{error!r} for {request}, {stream=}")

    async def keep_asking(self, seed: int, stop: asyncio.Event) -> None:
        draw = random.Random(seed)
        while not stop.is_set():
            await self.ask(draw.choice(SHORT), stream=seed % 2 == 0)
            await asyncio.sleep(0.02)


async def altered_contrasts(session: aiohttp.ClientSession) -> list[str]:
    faults = []
    for fields, wanted in CONTRASTS:
        for stream in (False, True):
            told = (await client.ask(session, workload.lengthy(0, 8, **fields), stream)).contrast
            if not (told.items() >= wanted.items() if told and wanted else told == wanted):
                faults.append(f"{fields}, {stream=}, gave {told}")
    return faults


def holds_long_answer(server: Server) -> bool:
    return scrape.metrics(address_of(server))["icd_requests_running"] >= LONG.body["n"]


async def stop_while_busy(server: Server, load: Load, stream: bool) -> list[Finding]:
    async with asyncio.TaskGroup() as long_answers:
        # HAProxy chooses the replica, so it may take a few.
        for _ in range(6):
            long_answers.create_task(load.ask(LONG, stream))
            if await eventually(lambda: holds_long_answer(server), 0.5):
                break
        server.process.terminate()
        await asyncio.sleep(SHUTDOWN_DELAY + 0.1)
        drained = await eventually(lambda: holds_long_answer(server), 0.5)
    status = await asyncio.to_thread(server.process.wait, 60)
    return [
        (drained, f"{'a streamed' if stream else 'an unstreamed'} answer was still running after the shutdown delay"),
        (status == 0, f"the replica's exit status: {status}"),
    ]


def tokens_generated(server: Server) -> float:
    return scrape.metrics(address_of(server))["icd_generated_tokens_total"]


async def check() -> list[Finding]:
    # HAProxy stops first, or it would report the loss of every replica.
    with ExitStack() as stack, ExitStack() as routing:

        def start() -> Server:
            return stack.enter_context(serve_tiny(f"--shutdown-delay={SHUTDOWN_DELAY}", "--shutdown-timeout=120"))

        servers = {1: start(), 2: start()}
        expected = await client.answers_alone(address_of(servers[1]), [*SHORT, LONG])
        proxy = routing.enter_context(haproxy.route({number: address_of(server) for number, server in servers.items()}))
        await proxy.wait_for(1)
        async with client.connect(proxy.address) as session, asyncio.TaskGroup() as clients:
            findings = [none_of("contrast fields altered by the hop", await altered_contrasts(session))]
            load, stop = Load(session, expected), asyncio.Event()
            for seed in range(CLIENTS):
                clients.create_task(load.keep_asking(seed, stop))
            for number in servers:
                findings += await stop_while_busy(servers[number], load, stream=number == 1)
                servers[number] = start()
                proxy.move(number, address_of(servers[number]))
                await proxy.wait_for(number)
                await asyncio.sleep(1)
                findings.append(some_of(f"tokens from the new replica {number}", tokens_generated(servers[number])))
            stop.set()
        return [*findings, none_of(f"requests lost or wrong, of {load.sent}", load.lost)]
