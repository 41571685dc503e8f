"""Times streamed answers from a running server."""

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

from benches.client import metric, send

GENERATED = "icd_generated_tokens_total"

# A route, and the fields of a request to it.
Ask = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Answer:
    text: str  # Of the first choice.
    tokens: int
    prompt_tokens: int


@dataclass(frozen=True)
class Run:
    """Rates are in tokens a second, over all clients."""

    prefill: float  # Until the last client has its first token.
    decode: float  # From then to the end.
    with_prefill: float  # Answer tokens, from the first request to the end.
    answers: list[Answer]


def request(url: str, ask: Ask, tokens: int, contrast: bool) -> HTTPResponse:
    route, fields = ask
    defaults = {
        "max_tokens": tokens,
        "ignore_eos": True,
        "contrast": contrast,
        # The peer shares no prefix, so we may not either.
        "cache_salt": uuid.uuid4().hex,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return send(url + route, defaults | fields)


def finish(first_line: bytes, stream: HTTPResponse) -> Answer:
    with stream:
        *events, last = (first_line + stream.read()).decode().strip().split("\n\n")
    if last != "data: [DONE]":
        raise SystemExit(f"an answer failed: {last}")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    usage = chunks[-1]["usage"]
    if usage["prompt_tokens_details"]["cached_tokens"]:
        raise SystemExit(f"a prompt was cached: {usage}")
    pieces = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]
    text = "".join(piece.get("text") or piece.get("delta", {}).get("content") or "" for piece in pieces)
    return Answer(text, usage["completion_tokens"], usage["prompt_tokens"])


def run_ours(url: str, clients: int, tokens: int, contrast: bool, ask: Callable[[int], Ask]) -> Run:
    """`ask` gives each client's route and prompt. Answers have `tokens` tokens, unless it turns `ignore_eos` off."""
    asks = [ask(client) for client in range(clients)]
    generated_before = metric(url, GENERATED)
    start = time.perf_counter()
    streams = [request(url, each, tokens, contrast) for each in asks]
    first_lines = [stream.readline() for stream in streams]
    prefilled = time.perf_counter()
    # Early clients decode while later ones prefill, and a token need not make a chunk, so the server counts.
    early = metric(url, GENERATED) - generated_before
    answers = list(map(finish, first_lines, streams))
    end = time.perf_counter()
    for (_, fields), answer in zip(asks, answers, strict=True):
        if fields.get("ignore_eos", True) and answer.tokens != tokens * fields.get("n", 1):
            raise SystemExit(f"an answer was cut short, at {answer.tokens} tokens")
    read, written = sum(answer.prompt_tokens for answer in answers), sum(answer.tokens for answer in answers)
    return Run(read / (prefilled - start), (written - early) / (end - prefilled), written / (end - start), answers)
