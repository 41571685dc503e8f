"""The ways in which the soak's clients behave. Each returns how its visit ended, or raises a fault."""

import asyncio
import io
import json
import random
from dataclasses import dataclass
from enum import StrEnum

import aiohttp

from . import client, workload
from .client import Answer
from .workload import CHAT, COMPLETIONS, Request

IDLE_TIMEOUT = 3
MAX_BODY_MIB = 1
# Sockets buffer over 4 MB for a stalled reader. Every chunk repeats the model's name: a cheap way to an 8 MB stream.
LONG_NAME = "m" * 16_000
BULKY = [workload.lengthy(seed, 500, logprobs=True, model=LONG_NAME) for seed in range(5)]
SERVER_FLAGS = [f"--idle-timeout={IDLE_TIMEOUT}", f"--max-body-mb={MAX_BODY_MIB}", f"--served-model-name={LONG_NAME}"]


def _chat(text: str = "Hello", **fields: object) -> bytes:
    return json.dumps(workload.chat(text, **fields).body).encode()


BAD_INPUT = [
    (CHAT, b'{"messages": [', 400),
    (CHAT, b"\xff\xfe", 400),
    (CHAT, b"[" * 5000, 400),
    (CHAT, b'{"messages": []}', 400),
    (CHAT, _chat(temperature=9), 400),
    (CHAT, _chat(contrast_alpha=-1), 400),
    (CHAT, _chat(contrast_aplha=0.1), 400),
    (CHAT, _chat("too long " * 1000, stream=True), 400),
    (CHAT, _chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": 7}}}), 400),
    (CHAT, _chat(model="another"), 404),
    (CHAT, _chat(" " * (MAX_BODY_MIB << 20)), 413),
    (COMPLETIONS, b'{"prompt": [999999]}', 400),
    ("/v1/nothing", b"{}", 404),
    ("/health", b"{}", 405),
]


class Ending(StrEnum):
    ANSWERED = "answered"
    RESUMED = "answered after a stall"
    CUT_OFF = "cut off for stalling"
    LEFT = "left"
    REFUSED = "refused as bad input"
    OVERLOADED = "refused with 429"


class Fault(Exception):
    """The server did what it should not."""


@dataclass(frozen=True)
class Visitors:
    session: aiohttp.ClientSession
    requests: list[Request]
    expected: dict[Request, Answer]

    def _compare(self, request: Request, answer: Answer) -> None:
        if answer != self.expected[request]:
            raise Fault(
                f"{request.path}, seed {request.body['seed']}, gave {answer}, but alone {self.expected[request]}"
            )

    async def wait(self, draw: random.Random) -> Ending:
        request = draw.choice(self.requests)
        self._compare(request, await client.ask(self.session, request, stream=draw.random() < 0.5))
        return Ending.ANSWERED

    async def leave_soon(self, draw: random.Random) -> Ending:
        try:
            return await asyncio.wait_for(self.wait(draw), draw.uniform(0.001, 0.1))
        except TimeoutError:
            return Ending.LEFT

    async def leave_mid_answer(self, draw: random.Random) -> Ending:
        request, chunks = workload.lengthy(draw.randrange(1000), 300), draw.randint(2, 30)
        async with await client.send(self.session, request, stream=True) as response:
            async for part in client.parts(response):
                Answer().add(part)
                if (chunks := chunks - 1) == 0:
                    break
            response.close()
        return Ending.LEFT

    async def _stall(self, request: Request, seconds: float) -> Answer:
        response = await client.send(self.session, request, stream=True)
        await asyncio.sleep(seconds)
        return await client.read(response)

    async def stall_briefly(self, draw: random.Random) -> Ending:
        request = draw.choice(BULKY)
        self._compare(request, await self._stall(request, IDLE_TIMEOUT / 2))
        return Ending.RESUMED

    async def stall_too_long(self, draw: random.Random) -> Ending:
        try:
            await self._stall(draw.choice(BULKY), IDLE_TIMEOUT * 4)
        except aiohttp.ClientPayloadError:
            return Ending.CUT_OFF
        raise Fault("a reader that stalled past the idle timeout was not cut off")

    async def send_bad_input(self, draw: random.Random) -> Ending:
        path, body, status = draw.choice(BAD_INPUT)
        try:
            async with self.session.post(path, data=io.BytesIO(body)) as response:
                text = await response.text()
        except aiohttp.ClientError as error:
            raise Fault(f"{path} {body[:60]!r} gave {error!r}, not {status}") from error
        # A full queue refuses a request before reading it.
        if response.status == 429 and "Retry-After" in response.headers:
            return Ending.OVERLOADED
        if response.status != status or "error" not in json.loads(text):
            raise Fault(f"{path} {body[:60]!r} gave {response.status} {text}, not {status}")
        return Ending.REFUSED
