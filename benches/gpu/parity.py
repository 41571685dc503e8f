"""The parity section: each family with each kind of weak model, then quantized, then the classifiers."""

from itertools import product
from pathlib import Path

from . import checkpoints, classifiers
from .comparison import Comparison
from .reference import SLACK, SLACK_OF_LARGEST, Stream
from .report import Row, Section
from .setup import TINY, Setup

KINDS = ["top adapter", "all adapter", "prompt", "model"]
WEAK_PROMPT = tuple(range(100, 111))
# The longest prompt then takes several chunks, and no time goes on a cache that fills the card.
LIMITS = ["--max-batch-tokens", "256", "--kv-cache-mb", "256"]
NOTE = (
    "Error and Gap are the mean distances in nats from transformers in f32: ours, and that of transformers in bf16 "
    "with weights rounded as Quant says. They are given for the part nearest to failing. We may err by "
    f"{SLACK['none']:g} times the gap ({SLACK['q8']:g} for q8), and by {SLACK_OF_LARGEST:g} times more than that on "
    "the largest value; Alone and Batched are the shares of this that we use. Greedy holds tokens chosen on the "
    "device equal to the host's when alone, and to a near-best of transformers when batched."
)


def run(setup: Setup, section: Section) -> None:
    rows = section.table("Logprobs against transformers", NOTE)
    quants = ["q8", "q4"] if setup.on_gpu else ["q8"]
    cases = [*product(checkpoints.FAMILIES, KINDS, ["none"]), *product(checkpoints.FAMILIES, KINDS[:1], quants)]
    for family, kind, quant in cases:
        name = f"{family}, weak {kind}, quant {quant}"
        with section.attempt(name):
            figures, holds = _compare(setup, family, kind, quant)
            case: Row = {"Family": family, "Weak": kind, "Quant": quant}
            rows.append(case | figures | {"Verdict": section.check(name, holds)})
    if not setup.on_gpu:
        section.not_run.append("q4, which is checked only on a GPU")
    classifiers.run(setup, section, checkpoints.tiny(setup, "llama").model, LIMITS)


def _weak(setup: Setup, family: str, kind: str, quant: str) -> tuple[list[str | Path], Stream]:
    """The same weak model as flags, and in transformers."""
    made = checkpoints.tiny(setup, family)
    if kind == "model":
        model = checkpoints.tiny_weak(setup, family)
        return setup.weak_model_flags(model), Stream(setup.device, quant, model)
    if kind == "prompt":
        text = checkpoints.spell(list(WEAK_PROMPT))
        return ["--weak-prompt", text], Stream(setup.device, quant, made.model, prefix=WEAK_PROMPT)
    adapter = made.top_adapter if kind == "top adapter" else made.all_adapter
    return ["--weak-adapter", adapter], Stream(setup.device, quant, made.model, adapter)


def _compare(setup: Setup, family: str, kind: str, quant: str) -> tuple[Row, bool]:
    model = checkpoints.tiny(setup, family).model
    flags, weak = _weak(setup, family, kind, quant)
    original = Stream(setup.device, quant, model)
    prompts = [checkpoints.random_tokens(length, TINY, seed=length) for length in setup.sizes.parity_prompts]
    with setup.serve(model, *flags, *LIMITS, quant=quant) as server:
        comparison = Comparison(server.url, original, weak, quant, prompts, setup.sizes.parity_answer)
        alone, batched = comparison.errors(batched=False), comparison.errors(batched=True)
        equal = comparison.device_equals_host()
        near_best = comparison.batched_choices_hold(batched["contrast decode"].largest_allowed)
    part, worst = max([*alone.items(), *batched.items()], key=lambda item: item[1].share)
    figures: Row = {
        "Part": part,
        "Error": worst.ours.mean().item(),
        "Gap": worst.theirs.mean().item(),
        "Alone": max(errors.share for errors in alone.values()),
        "Batched": max(errors.share for errors in batched.values()),
        "Greedy": "differs alone" if not equal else "ok" if near_best else "wrong batched",
    }
    return figures, worst.share <= 1 and equal and near_best
