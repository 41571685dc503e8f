"""The peer section: times each variant of ICD in transformers, in a process of its own.

So they compile side by side, one that fails spoils no other, and all their memory is given back.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import torch
import transformers

from scripts.fixtures.files import Json
from scripts.server import ROOT, child

from . import checkpoints
from .report import Section, target
from .setup import Setup
from .two_pass import Decoder

TWO_PASSES, ONE_BATCH = "two passes", "one batch"
OURS = "icd"
# A static cache makes every step cost the same, so a few time the slow eager mode well enough.
FEW_TOKENS = 24
READY = "ready\n"


def compare(setup: Setup, section: Section) -> None:
    """Adds the targets to whichever of the speed and peer sections comes second."""
    ours, rows = setup.rates.get(OURS), section.table("Targets against transformers")
    for streams, least in [(TWO_PASSES, 2.0), (ONE_BATCH, None)]:
        if ours and (theirs := setup.rates.get(streams)):
            ratios = [rate / max(theirs) for rate in ours]
            rows.append(target(f"Against transformers' best, {streams}", ratios, least=least))


def run(setup: Setup, section: Section) -> None:
    made, load = checkpoints.large(setup), setup.sizes.short
    rows = section.table(f"ICD in transformers, 1 client, {load.prompt_tokens} prompt tokens")
    if not setup.on_gpu:
        section.not_run.append("torch.compile, which is timed only on a GPU")
    job = {
        "model": str(made.model),
        "adapter": str(made.top_adapter),
        "device": setup.device,
        "prompt": checkpoints.random_tokens(load.prompt_tokens, setup.sizes.original, seed=0),
        "tokens": load.answer_tokens,
        "rounds": load.rounds,
    }
    # Each worker would start a compiler for every core that it sees.
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ}
    setup.release_memory()
    with ExitStack() as stack:
        workers = {}
        for streams, attention in product([TWO_PASSES, ONE_BATCH], setup.sizes.peer_attentions):
            variant = json.dumps(job | {"attention": attention, "batched": streams == ONE_BATCH})
            command = [sys.executable, "-m", __name__, variant]
            worker = child(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            workers[streams, attention] = stack.enter_context(worker)
        # Nothing is timed until all are idle.
        for process in workers.values():
            assert process.stdout is not None
            next((line for line in process.stdout if line == READY), None)
        for (streams, attention), process in workers.items():
            name = f"transformers, {streams}, {attention} attention"
            output, _ = process.communicate("go\n")
            if process.returncode:
                section.failures.append(f"{name}: status {process.returncode}; see its stderr")
                continue
            figures = json.loads(output.splitlines()[-1])
            section.failures += [f"{name}: {failure}" for failure in figures["failures"]]
            for mode, rates in figures["rates"].items():
                rows.append({"Streams": streams, "Attention": attention, "Mode": mode, "Tokens/s": rates})
                setup.rates.setdefault(streams, []).extend(rates)
    compare(setup, section)


def _work(job: Json) -> None:
    transformers.logging.disable_progress_bar()
    prompt, tokens, outcome = job["prompt"], job["tokens"], Section()
    model, adapter = Path(job["model"]), Path(job["adapter"])
    decoder = Decoder(model, adapter, job["device"], job["attention"], job["batched"], len(prompt) + tokens)
    decoder.generate(prompt, 2, compiled=False)
    modes = {"eager": FEW_TOKENS}
    if job["device"] == "cuda":
        with outcome.attempt("torch.compile"):
            decoder.generate(prompt, FEW_TOKENS, compiled=True)
            modes["compiled"] = tokens
            # PyTorch falls back quietly, and a slow peer would flatter us.
            counters = torch._dynamo.utils.counters
            outcome.check("CUDA graphs were skipped", not counters["inductor"]["cudagraph_skips"])
            outcome.check(f"the graph broke: {list(counters['graph_break'])}", not counters["graph_break"])
    print(READY, end="", flush=True)
    input()
    rates = {
        mode: [decoder.generate(prompt, count, mode == "compiled")[1] for _ in range(job["rounds"])]
        for mode, count in modes.items()
    }
    print(json.dumps({"rates": rates, "failures": outcome.failures}))


if __name__ == "__main__":
    _work(json.loads(sys.argv[1]))
