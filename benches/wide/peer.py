"""The jobs that llama-batched-bench does. It reads random tokens, which cost what any others do."""

import json
import math
import time
from dataclasses import dataclass

from benches import llama_cpp
from benches.rounds import Figures

from . import models
from .bench import Bench, Job
from .figures import DECODE, PREFILL, SECONDS
from .ours import Generate
from .setup import Weak

# llama.cpp pads each sequence's context to a multiple of this.
CONTEXT_STEP = 256
# Past this many prompt tokens in all, one sequence is read and copied to the rest. Reading each would take minutes at
# the same rate, and every sequence still decodes from a cache of its own.
MOST_PREFILL = 1024


@dataclass(frozen=True)
class Batched:
    model: str
    kind: str
    answers: int
    streams: int  # Sequences for each answer.
    prompt_tokens: int
    tokens: int

    def run(self, bench: Bench) -> Figures:
        sequences = self.answers * self.streams
        flags = {
            "--model": bench.ggufs.file(self.model, self.kind),
            "--threads": bench.threads,
            "--n-gpu-layers": 0,
            "--flash-attn": bench.flash_attn,
            "--ctx-size": sequences * CONTEXT_STEP * math.ceil((self.prompt_tokens + self.tokens) / CONTEXT_STEP),
            "-npp": self.prompt_tokens,
            "-ntg": self.tokens,
            "-npl": sequences,
            "--output-format": "jsonl",
        }
        shared = ["-pps"] * (sequences * self.prompt_tokens > MOST_PREFILL)
        start = time.perf_counter()
        output = llama_cpp.run(bench.ggufs.checkout, "llama-batched-bench", flags, *shared)
        seconds = time.perf_counter() - start
        results = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
        if not results:
            raise SystemExit(f"llama-batched-bench gave no result:\n{output[-2000:]}")
        prefill, decode = (results[0][name] / self.streams for name in ("speed_pp", "speed_tg"))
        return {PREFILL: prefill, DECODE: decode, SECONDS: seconds - results[0]["t"]}


def jobs(work: Generate, bench: Bench) -> list[Job]:
    """What the peer runs in turn to do the same work. Its SECONDS are those of starting and stopping."""
    setup = work.setup
    if work.contrast and setup.weak is Weak.SMALL_MODEL:
        passes = [(setup.model, 1), (models.SMALL, 1)]
    else:
        passes = [(setup.model, 2 if work.contrast else 1)]
    kind, tokens = setup.peer_kind(), work.answer_tokens(bench)
    return [Batched(model, kind, work.answers(), streams, work.prompt.tokens, tokens) for model, streams in passes]
