"""The wide section: speed with long prompts, and with quantized weights."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from . import checkpoints, pool, traffic
from .report import Section
from .setup import Setup

QUANTS = ["q8", "q4"]
# Ample for one client, and leaves room for the other server.
SHARED_CARD = ["--kv-cache-mb", "8192"]


def run(setup: Setup, section: Section) -> None:
    made = checkpoints.large(setup)
    setup.release_memory()
    _long_prompts(setup, section, made)
    _quantized(setup, section, made)


def _long_prompts(setup: Setup, section: Section, made: checkpoints.Checkpoint) -> None:
    sizes = setup.sizes
    note = f"Prompts are cut to {sizes.prompt_budget} tokens in all, so that no request waits for the KV cache."
    rows = section.table("Long prompts in bf16", f"{traffic.NOTE} {note}")
    with section.attempt("long prompts"), setup.serve(made.model, "--weak-adapter", made.top_adapter) as server:
        for clients in sizes.clients:
            load = replace(sizes.long, prompt_tokens=min(sizes.long.prompt_tokens, sizes.prompt_budget // clients))
            rows.extend(traffic.measure(server.url, sizes.original, clients, load).rows("adapter"))


def _quantized(setup: Setup, section: Section, made: checkpoints.Checkpoint) -> None:
    rows, load = section.table("Quantized weights", traffic.NOTE), replace(setup.sizes.short, rounds=1)
    urls: dict[str, str] = {}
    with ExitStack() as stack:

        def start(quant: str) -> None:
            server = setup.serve(made.model, "--weak-adapter", made.top_adapter, *SHARED_CARD, quant=quant)
            urls[quant] = stack.enter_context(server).url

        # Quantizing takes longer than the timing, so the servers start together. Each is timed while the other idles.
        pool.run(section, {f"starting with {quant}": partial(start, quant) for quant in QUANTS})
        for quant in filter(urls.__contains__, QUANTS):
            with section.attempt(f"serving with {quant}"):
                timing = traffic.measure(urls[quant], setup.sizes.original, 1, load)
                rows.extend({"Quant": quant, **row} for row in timing.rows("adapter"))
