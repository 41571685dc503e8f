"""The speed section: our server beside the memory limit, its own plain decoding, and transformers."""

import statistics
import time
from pathlib import Path

import torch

from . import checkpoints, peer, traffic
from .comparison import ALPHA, BETA
from .report import Row, Section
from .setup import Load, Setup, synchronize
from .traffic import DECODE, SET_SIZE, WITH_PREFILL, Timing

COPIES = 10
NOTE = (
    f"Greedy, with alpha {ALPHA:g} and beta {BETA:g}; medians, with the range of the rounds. Decode counts from the "
    "last client's first token, so where requests wait for the KV cache it covers only the last of them. First token "
    "(waiting included) and the plausible set's size are means from /metrics."
)


def run(setup: Setup, section: Section) -> None:
    sizes, made = setup.sizes, checkpoints.large(setup)
    weight_bytes = sum(path.stat().st_size for path in made.model.glob("*.safetensors"))
    bandwidth = _copy_bandwidth(setup)
    limit = bandwidth / weight_bytes
    section.table("The memory limit", "Bandwidth counts the bytes read and written.").append(
        {"Copy bandwidth (GB/s)": bandwidth / 1e9, "Weights (GB)": weight_bytes / 1e9, "Limit (tokens/s)": limit}
    )
    rows, targets = section.table("Serving in bf16", NOTE), section.table("Targets")

    def serve(weak: str, flags: list[str | Path], loads: list[Load], counts: tuple[int, ...]) -> dict[int, Timing]:
        """The timings at the short prompt, by the number of clients."""
        found = {}
        with section.attempt(f"serving with a weak {weak}"), setup.serve(made.model, *flags) as server:
            for clients in counts:
                traffic.warm_up(server.url, sizes.original, clients, sizes.short)
            for load in loads:
                for clients in counts:
                    timing = traffic.measure(server.url, sizes.original, clients, load)
                    rows.extend(_rows(weak, load, clients, timing))
                    if load == sizes.short:
                        found[clients] = timing
        return found

    adapted = serve("adapter", ["--weak-adapter", made.top_adapter], [sizes.short, sizes.long], sizes.clients)
    separate = serve("model", setup.weak_model_flags(checkpoints.large_weak(setup)), [sizes.short], (1,))
    costs = [("adapter", adapted, 1, 1.1), ("adapter", adapted, sizes.clients[-1], 1.25), ("model", separate, 1, 1.25)]
    for weak, timings, clients, most in costs:
        if clients in timings:
            name = f"Cost of contrast, weak {weak}, {clients} client{'s' * (clients > 1)}"
            targets.append(_target(name, timings[clients].cost(DECODE), most=most))
    rates = adapted[1].contrast[DECODE] if 1 in adapted else []
    targets.append(_target("Share of the limit, 1 client", [rate / limit for rate in rates], least=0.7))
    for streams, best in peer.measure(setup, section).items():
        name, least = f"Against transformers' best, {streams}", 2.0 if streams == peer.TWO_PASSES else None
        targets.append(_target(name, [rate / best for rate in rates], least=least))


def _copy_bandwidth(setup: Setup) -> float:
    source = torch.randn(setup.sizes.copy_bytes // 4, device=setup.device)
    destination = source.clone()
    synchronize(setup.device)
    start = time.perf_counter()
    for _ in range(COPIES):
        destination.copy_(source)
    synchronize(setup.device)
    return 2 * COPIES * source.nbytes / (time.perf_counter() - start)


def _rows(weak: str, load: Load, clients: int, timing: Timing) -> list[Row]:
    case: Row = {"Weak": weak, "Tokens": f"{load.prompt_tokens}+{load.answer_tokens}", "Clients": clients}
    contrast: Row = {**case, **timing.contrast, "Cost with prefill": timing.cost(WITH_PREFILL)}
    if sizes := timing.contrast.get(SET_SIZE):
        contrast[SET_SIZE] = statistics.mean(sizes)
    return [contrast, {**case, "Weak": "none", **timing.plain}]


def _target(name: str, ratios: list[float], least: float | None = None, most: float | None = None) -> Row:
    row: Row = {"Decoding": name, "Ratio": ratios}
    if ratios and least:
        row |= {"Target": f"at least {least:g}", "Met": "yes" if statistics.median(ratios) >= least else "NO"}
    if ratios and most:
        row |= {"Target": f"at most {most:g}", "Met": "yes" if statistics.median(ratios) <= most else "NO"}
    return row
