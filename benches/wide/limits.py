"""The rates that this machine cannot pass, while each step makes one token of each answer."""

import math
import time
from dataclasses import dataclass

import numpy
import torch

from benches.rounds import Figures

from . import models
from .bench import Bench
from .figures import DECODE, PREFILL
from .ours import Generate
from .setup import TOP_LAYERS, Weak

# With the scales, which take 2 bytes for 32 weights. Under q4 the head stays at q8.
BYTES_A_WEIGHT = {"none": 2, "q8": 34 / 32, "q4": 18 / 32}
PROBE_VALUES, PROBES = 128 << 20, 8


@dataclass(frozen=True)
class Cost:
    """Of one checkpoint."""

    weight_bytes: float
    cache_bytes: float  # For each token of an answer's context, in all its streams.
    attention_macs: float  # Likewise.
    layer_macs: float  # For each token, in all its streams.
    head_macs: float


def limits(work: Generate, bench: Bench) -> Figures:
    """Prefill is bound by arithmetic alone, so it has no limit without a peak."""
    costs, prompt, answers = _costs(work, bench), work.prompt.tokens, work.answers()
    context = prompt + work.answer_tokens(bench) / 2
    step_bytes = sum(cost.weight_bytes + answers * context * cost.cache_bytes for cost in costs)
    by_memory = answers * 1e9 * (bench.bandwidth or read_bandwidth(bench.threads)) / step_bytes
    if bench.peak is None:
        return {DECODE: by_memory}
    # The weak head is left out, since only the plausible tokens need it.
    decode_macs = costs[0].head_macs + sum(cost.layer_macs + context * cost.attention_macs for cost in costs)
    prefill_macs = sum(cost.layer_macs + prompt / 2 * cost.attention_macs for cost in costs)
    return {DECODE: min(by_memory, 1e9 * bench.peak / decode_macs), PREFILL: 1e9 * bench.peak / prefill_macs}


def read_bandwidth(threads: int) -> float:
    """In GB/s. The array is NumPy's because NumPy asks for huge pages, as the server does."""
    torch.set_num_threads(threads)
    values = torch.from_numpy(numpy.ones(PROBE_VALUES, numpy.float32))
    fastest = math.inf
    for _ in range(PROBES):
        start = time.perf_counter()
        values.sum()
        fastest = min(fastest, time.perf_counter() - start)
    return values.nbytes / fastest / 1e9


def _costs(work: Generate, bench: Bench) -> list[Cost]:
    setup = work.setup

    def cost(model: str, layers_run_twice: int, head_is_read: bool = True) -> Cost:
        shape = models.shape(model)
        layer = sum(outputs * inputs for outputs, inputs in shape.projections().values())
        head = shape.vocabulary * shape.hidden * head_is_read
        width = BYTES_A_WEIGHT[setup.quant]
        weight_bytes = shape.layers * layer * width + head * max(width, BYTES_A_WEIGHT["q8"])
        if setup.gguf:
            weight_bytes = bench.ggufs.file(model, setup.gguf).stat().st_size
        passes = shape.layers + layers_run_twice
        value_bytes = 4 if setup.quant == "none" else 2
        return Cost(
            weight_bytes, passes * 2 * shape.keys * value_bytes, passes * 2 * shape.hidden, passes * layer, head
        )

    if not work.contrast:
        return [cost(setup.model, 0)]
    if setup.weak is Weak.SMALL_MODEL:
        return [cost(setup.model, 0), cost(models.SMALL, 0, head_is_read=False)]
    shares_lower_layers = setup.weak is Weak.TOP_ADAPTER and not {"documents", "contrast_messages"} & {*work.fields}
    return [cost(setup.model, TOP_LAYERS if shares_lower_layers else models.shape(setup.model).layers)]
