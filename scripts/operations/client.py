"""Sends a request, and reduces its answer to what must not depend on streaming, load or route."""

import json
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiohttp

from .processes import API_KEY
from .workload import Json, Request

DONE = b"data: [DONE]"


class Refused(Exception):
    def __init__(self, response: aiohttp.ClientResponse, text: str) -> None:
        super().__init__(f"{response.status} {text}")
        self.status, self.retry_after = response.status, response.headers.get("Retry-After")


class Broken(Exception):
    """A stream that reported an error, or ended without [DONE]."""


FAILURES = (Refused, Broken, aiohttp.ClientError)


@dataclass
class Choice:
    text: str = ""
    logprobs: list[float | None] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Answer:
    choices: dict[int, Choice] = field(default_factory=dict)
    tokens: int = 0
    contrast: Json | None = None

    def add(self, part: Json) -> None:
        """Takes in a whole body, or one chunk of a stream."""
        if "error" in part:
            raise Broken(part)
        for piece in part["choices"]:
            choice = self.choices.setdefault(piece["index"], Choice())
            message, logprobs = piece.get("message") or piece.get("delta") or {}, piece["logprobs"] or {}
            choice.text += piece.get("text") or message.get("content") or ""
            choice.logprobs += logprobs.get("token_logprobs") or [e["logprob"] for e in logprobs.get("content") or []]
            choice.finish_reason = piece["finish_reason"]
        if part["usage"]:
            self.tokens = part["usage"]["completion_tokens"]
        if contrast := part.get("contrast"):
            earlier = self.contrast["changed_tokens"] if self.contrast else 0
            self.contrast = contrast | {"changed_tokens": earlier + contrast["changed_tokens"]}


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Left alone, a reused connection's buffer grows until it can hide a stalled reader from the server."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    return connection


def connect(address: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_socket)
    headers = {"Authorization": f"Bearer {API_KEY}"}
    return aiohttp.ClientSession(f"http://{address}", connector=connector, headers=headers)


async def send(session: aiohttp.ClientSession, request: Request, stream: bool) -> aiohttp.ClientResponse:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    response = await session.post(request.path, json=request.body | streaming)
    if response.status != 200:
        raise Refused(response, await response.text())
    return response


async def parts(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    if response.content_type != "text/event-stream":
        yield await response.json()
        return
    ended = False
    async for line in response.content:
        if line.startswith(DONE):
            ended = True
        elif line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    if not ended:
        raise Broken("the stream ended without [DONE]")


async def read(response: aiohttp.ClientResponse) -> Answer:
    answer = Answer()
    async with response:
        async for part in parts(response):
            answer.add(part)
    return answer


async def ask(session: aiohttp.ClientSession, request: Request, stream: bool = False) -> Answer:
    return await read(await send(session, request, stream))


async def answers_alone(address: str, requests: list[Request]) -> dict[Request, Answer]:
    async with connect(address) as session:
        return {request: await ask(session, request) for request in requests}
