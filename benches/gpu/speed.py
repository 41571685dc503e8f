"""The speed section: our server beside the memory limit and its own plain decoding."""

import time
from pathlib import Path

import torch

from . import checkpoints, peer, traffic
from .report import Section, target
from .setup import Setup, synchronize
from .traffic import DECODE, NOTE, Timing

COPIES = 10


def run(setup: Setup, section: Section) -> None:
    sizes, made = setup.sizes, checkpoints.large(setup)
    weight_bytes = sum(path.stat().st_size for path in made.model.glob("*.safetensors"))
    bandwidth = _copy_bandwidth(setup)
    limit = bandwidth / weight_bytes
    section.table("The memory limit", "Bandwidth counts the bytes read and written.").append(
        {"Copy bandwidth (GB/s)": bandwidth / 1e9, "Weights (GB)": weight_bytes / 1e9, "Limit (tokens/s)": limit}
    )
    rows, targets = section.table("Serving in bf16", NOTE), section.table("Targets")

    def serve(weak: str, flags: list[str | Path], counts: tuple[int, ...]) -> dict[int, Timing]:
        """The timings by the number of clients."""
        found = {}
        setup.release_memory()
        with section.attempt(f"serving with a weak {weak}"), setup.serve(made.model, *flags) as server:
            for clients in counts:
                found[clients] = traffic.measure(server.url, sizes.original, clients, sizes.short)
                rows.extend(found[clients].rows(weak))
        return found

    adapted = serve("adapter", ["--weak-adapter", made.top_adapter], sizes.clients)
    separate = serve("model", setup.weak_model_flags(checkpoints.large_weak(setup)), (1,))
    costs = [("adapter", adapted, 1, 1.1), ("adapter", adapted, sizes.clients[-1], 1.25), ("model", separate, 1, 1.25)]
    for weak, timings, clients, most in costs:
        if clients in timings:
            name = f"Cost of contrast, weak {weak}, {clients} client{'s' * (clients > 1)}"
            targets.append(target(name, timings[clients].cost(DECODE), most=most))
    rates = setup.rates[peer.OURS] = adapted[1].contrast[DECODE] if 1 in adapted else []
    targets.append(target("Share of the limit, 1 client", [rate / limit for rate in rates], least=0.7))
    peer.compare(setup, section)


def _copy_bandwidth(setup: Setup) -> float:
    source = torch.randn(setup.sizes.copy_bytes // 4, device=setup.device)
    destination = source.clone()
    synchronize(setup.device)
    start = time.perf_counter()
    for _ in range(COPIES):
        destination.copy_(source)
    synchronize(setup.device)
    return 2 * COPIES * source.nbytes / (time.perf_counter() - start)
