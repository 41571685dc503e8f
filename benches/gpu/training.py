"""The training section: `icd induce` lowers its loss, and fits on the card."""

import json
import os
import re
import shutil
import time

import torch

from scripts.server import BINARY, child

from . import checkpoints
from .report import Section
from .setup import Setup

# 40 steps, since the loss is logged at the first and at every 20th.
ROWS, BATCH_SIZE, EPOCHS = 32, 8, 10
LOSS = re.compile(r"step (\d+) of \d+: loss (\S+)")
# Noise between batches must not pass for learning.
MOST_LOSS_KEPT = 0.9
POLL_SECONDS = 0.02


def run(setup: Setup, section: Section) -> None:
    sizes, model = setup.sizes, checkpoints.large(setup).model
    data, adapter, log = (setup.folder / name for name in ("rows.jsonl", "induced", "induce.log"))
    shutil.rmtree(adapter, ignore_errors=True)  # A kept folder has the last run's.
    texts = [checkpoints.random_tokens(sizes.training_row, sizes.original, seed) for seed in range(ROWS + 1)]
    # One answer for all, so that there is something to learn in so few steps.
    answer, *prompts = map(checkpoints.spell, texts)
    data.write_text("".join(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt in prompts))
    flags = {"data": data, "out": adapter, "layers": sizes.adapted_layers, "batch-size": BATCH_SIZE, "epochs": EPOCHS}
    command = [BINARY, "induce", *setup.model_flags(model), *(f"--{name}={value}" for name, value in flags.items())]

    setup.release_memory()
    before = peak = _used_bytes(setup)
    start = time.perf_counter()
    with log.open("w") as stderr, child(command, stderr=stderr, env=os.environ | {"RUST_LOG": "info"}) as process:
        while process.poll() is None:
            peak = max(peak, _used_bytes(setup))
            time.sleep(POLL_SECONDS)
    seconds = time.perf_counter() - start
    losses = LOSS.findall(log.read_text())
    if process.returncode or len(losses) < 2:
        raise RuntimeError(f"status {process.returncode}, and {len(losses)} losses logged:\n{log.read_text()[-2000:]}")

    first, last = float(losses[0][1]), float(losses[-1][1])
    note = f"Batches of {BATCH_SIZE} rows, with {sizes.training_row} tokens of prompt and as many of answer."
    section.table("Training a top-layer LoRA", note).append(
        {
            "Steps": int(losses[-1][0]),
            "First loss": first,
            "Last loss, smoothed": last,
            "Seconds, with loading": seconds,
            "Peak GPU memory (GiB)": (peak - before) / 2**30 if setup.on_gpu else None,
            "Verdict": section.check(f"the loss went from {first} to {last}", last < MOST_LOSS_KEPT * first),
        }
    )


def _used_bytes(setup: Setup) -> int:
    """Of the whole card, since a container may hide which process holds what."""
    free, total = torch.cuda.mem_get_info() if setup.on_gpu else (0, 0)
    return total - free
