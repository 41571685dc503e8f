"""The jobs that our server does."""

import gc
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from benches.client import call, metric
from benches.rounds import Figures
from benches.serving import Ask, request, run_ours
from scripts.server import serve

from .bench import Bench
from .figures import CHECKSUM, DECODE, MEMORY, PAUSE, PREFILL, REPEATS, SECONDS, STEP
from .prompts import CHAT, HISTORY, Prompt, Prose, user
from .setup import Setup

BETWEEN_TOKENS = "icd_time_between_tokens_seconds"
PHRASE_WORDS = 4
END_TOKEN = "2"


@dataclass(frozen=True)
class Generate:
    """Clients that arrive together, and stream their answers."""

    setup: Setup = Setup()
    clients: int = 1
    contrast: bool = True
    prompt: Prompt = HISTORY
    fields: dict[str, Any] = field(default_factory=dict)
    most_tokens: int | None = None  # Where a full answer would add time and tell nothing.

    def answer_tokens(self, bench: Bench) -> int:
        return min(bench.tokens, self.most_tokens or bench.tokens)

    def answers(self) -> int:
        return self.clients * self.fields.get("n", 1)

    def ask(self, client: int) -> Ask:
        route, fields = self.prompt.ask(client)
        return route, fields | {"temperature": 1} | self.fields

    def run(self, bench: Bench) -> Figures:
        run = run_ours(bench.url(self.setup), self.clients, self.answer_tokens(bench), self.contrast, self.ask)
        texts = [answer.text for answer in run.answers]
        return {
            PREFILL: run.prefill,
            DECODE: run.decode,
            CHECKSUM: zlib.crc32(repr(texts).encode()),
            REPEATS: sum(map(_repeated_share, texts)) / len(texts),
        }


@dataclass(frozen=True)
class Steps:
    """The mean time between tokens by the server's clock, which also sees into answers that are not streamed."""

    work: Generate

    def run(self, bench: Bench) -> Figures:
        url, work = bench.url(self.work.setup), self.work
        asks = [work.ask(client) for client in range(work.clients)]
        before = _between_tokens(url)
        for response in [request(url, ask, work.answer_tokens(bench), work.contrast) for ask in asks]:
            with response:
                response.read()
        seconds, steps = (now - then for now, then in zip(_between_tokens(url), before, strict=True))
        return {STEP: 1000 * seconds / steps}


@dataclass(frozen=True)
class Pause:
    """The longest wait between a stream's chunks, while another request's prompt is read."""

    arriving: Generate

    def run(self, bench: Bench) -> Figures:
        url = bench.url(self.arriving.setup)
        # Past its end a model writes control tokens, which make no chunk and so would look like a pause.
        running = Generate(fields={"logit_bias": {END_TOKEN: -100}})
        # Tokenizing, or collecting PyTorch's objects, would stall this reader for as long as a step takes.
        arriving = self.arriving.ask(0)
        gc.freeze()
        with request(url, running.ask(0), self.arriving.prompt.tokens, True) as stream, ThreadPoolExecutor() as pool:
            stream.readline()
            arrivals = [time.perf_counter()]
            prefill = pool.submit(run_ours, url, 1, 1, True, lambda _: arriving)
            for _ in filter(bytes.strip, stream):
                arrivals.append(time.perf_counter())
                if prefill.done():
                    break
            else:
                raise SystemExit("the stream ended before the prompt was read")
        longest = max(later - earlier for earlier, later in pairwise(arrivals))
        return {PAUSE: 1000 * longest, PREFILL: prefill.result().prefill}


@dataclass(frozen=True)
class Echo:
    """Scores a prompt."""

    prompt: Prose

    def run(self, bench: Bench) -> Figures:
        route, fields = self.prompt.ask(0)
        seconds, _ = _timed(bench, route, fields | {"echo": True, "logprobs": 0, "max_tokens": 0})
        return {PREFILL: self.prompt.tokens / seconds}


@dataclass(frozen=True)
class Detect:
    """Checks one sentence against a source."""

    source: Prose

    def run(self, bench: Bench) -> Figures:
        body = {"source": self.source.text(), "text": "The council closed the bridge for six weeks."}
        seconds, answer = _timed(bench, "/v1/detect", body)
        return {PREFILL: answer["usage"]["prompt_tokens"] / seconds}


@dataclass(frozen=True)
class SecondTurn:
    """The time to the first token of a chat's second answer."""

    opening: Prose
    warm: bool

    def run(self, bench: Bench) -> Figures:
        salt = {"cache_salt": uuid.uuid4().hex}
        messages = [user(f"{self.opening.text()}\n\nWhat is the first story about?")]
        _, first = _timed(bench, CHAT, {"messages": messages, "max_tokens": 32, "seed": 0} | salt)
        messages += [first["choices"][0]["message"], user("And what happens in the last one?")]
        seconds, second = _timed(bench, CHAT, {"messages": messages, "max_tokens": 1} | (salt if self.warm else {}))
        if self.warm and not second["usage"]["prompt_tokens_details"]["cached_tokens"]:
            raise SystemExit("the second turn missed the prefix cache")
        return {SECONDS: seconds}


@dataclass(frozen=True)
class StartUp:
    """With the model's files in the page cache."""

    setup: Setup = Setup()

    def run(self, bench: Bench) -> Figures:
        bench.url(self.setup)  # Reads them.
        start = time.perf_counter()
        with serve(*bench.flags(self.setup)) as server:
            call(f"{server.url}/ready")
            seconds = time.perf_counter() - start
            return {SECONDS: seconds, MEMORY: metric(server.url, "process_resident_memory_bytes") / 2**20}


def _timed(bench: Bench, route: str, body: dict[str, Any]) -> tuple[float, Any]:
    """Seconds for the default server's answer, and the answer. Its cache is cold, unless `body` has a salt."""
    url = bench.url(Setup()) + route
    start = time.perf_counter()
    answer = call(url, {"cache_salt": uuid.uuid4().hex} | body)
    return time.perf_counter() - start, answer


def _between_tokens(url: str) -> list[float]:
    return [metric(url, f"{BETWEEN_TOKENS}_{part}") for part in ("sum", "count")]


def _repeated_share(text: str) -> float:
    words = text.split()
    phrases = [tuple(words[end - PHRASE_WORDS : end]) for end in range(PHRASE_WORDS, len(words) + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0
