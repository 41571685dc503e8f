"""The parity section: each family with each kind of weak model, then quantized, then the classifiers."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from . import checkpoints, classifiers, pool, prequantized
from .checkpoints import Checkpoint
from .comparison import Comparison
from .reference import SLACK, SLACK_OF_LARGEST, Stream
from .report import Row, Section
from .setup import TINY, Setup

TOP = "top adapter"
KINDS = [TOP, "all adapter", "prompt", "model"]
WEAK_PROMPT = tuple(range(100, 111))
# The longest prompt then takes several chunks, and several servers can share the card and the cores.
LIMITS = ["--max-batch-tokens", "256", "--kv-cache-mb", "256", "--threads", "2"]
NOTE = (
    "Error and Gap are the mean distances in nats from transformers in f32: ours, and that of transformers in bf16 "
    "with weights rounded as Quant says. They are given for the part nearest to failing. We may err by "
    f"{SLACK['none']:g} times the gap ({SLACK['q8']:g} for q8), and by {SLACK_OF_LARGEST:g} times more than that on "
    "the largest value; Alone and Batched are the shares of this that we use. Greedy holds tokens chosen on the "
    "device equal to the host's when alone, and to a near-best of transformers when batched. For a checkpoint that "
    "is stored quantized, transformers reads its values from a plain one."
)


@dataclass(frozen=True)
class Case:
    family: str
    kind: str
    quant: str
    made: Checkpoint  # What transformers reads.
    weak_model: Path | None = None
    stored: Path | None = None  # What we read instead, if `quant` is a checkpoint's format.

    @property
    def name(self) -> str:
        return f"{self.family}, weak {self.kind}, quant {self.quant}"

    @property
    def rounding(self) -> str:
        """What is done to the weights as they load."""
        return "none" if self.stored else self.quant


def run(setup: Setup, section: Section) -> None:
    rows = section.table("Logprobs against transformers", NOTE)

    def compare(case: Case) -> None:
        figures, holds = _compare(setup, case)
        names: Row = {"Family": case.family, "Weak": case.kind, "Quant": case.quant}
        rows.append(names | figures | {"Verdict": section.check(case.name, holds)})

    jobs = {case.name: partial(compare, case) for case in _cases(setup, section)}
    pool.run(section, {**jobs, **classifiers.jobs(setup, section, checkpoints.tiny(setup, "llama").model, LIMITS)})
    # Rows came as their cases ended.
    for table in section.tables:
        table.rows.sort(key=lambda row: str(list(row.values())))


def _cases(setup: Setup, section: Section) -> list[Case]:
    """Makes all their checkpoints, which threads could not: the seed is the process's."""
    quants = ["q8", "q4"] if setup.on_gpu else ["q8"]
    cases = []
    for family, (kind, quant) in product(checkpoints.FAMILIES, [*product(KINDS, ["none"]), *product([TOP], quants)]):
        weak_model = checkpoints.tiny_weak(setup, family) if kind == "model" else None
        cases.append(Case(family, kind, quant, checkpoints.tiny(setup, family), weak_model))
    if not setup.on_gpu:
        section.not_run.append(f"q4, {', '.join(prequantized.FORMATS)}, which are checked only on a GPU")
        return cases
    for method in prequantized.FORMATS:
        with section.attempt(f"making a checkpoint in {method}"):
            stored, plain = prequantized.make(setup, method)
            cases.append(Case(prequantized.FAMILY, TOP, method, plain, stored=stored))
    return cases


def _weak(setup: Setup, case: Case) -> tuple[list[str | Path], Stream]:
    """The same weak model as flags, and in transformers."""
    made, stream = case.made, partial(Stream, setup.device, case.rounding)
    if case.weak_model:
        return setup.weak_model_flags(case.weak_model), stream(case.weak_model)
    if case.kind == "prompt":
        return ["--weak-prompt", checkpoints.spell(list(WEAK_PROMPT))], stream(made.model, prefix=WEAK_PROMPT)
    adapter = made.top_adapter if case.kind == TOP else made.all_adapter
    return ["--weak-adapter", adapter], stream(made.model, adapter)


def _compare(setup: Setup, case: Case) -> tuple[Row, bool]:
    model, quant = case.made.model, case.rounding
    flags, weak = _weak(setup, case)
    original = Stream(setup.device, quant, model)
    prompts = [checkpoints.random_tokens(length, TINY, seed=length) for length in setup.sizes.parity_prompts]
    with setup.serve(case.stored or model, *flags, *LIMITS, quant=quant) as server:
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
