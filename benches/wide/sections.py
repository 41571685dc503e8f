"""Every row. Neighbours share a server where they can, and a job that several rows need runs once a round."""

from dataclasses import replace
from typing import Any

from . import models, prompts
from .figures import DECODE, MEMORY, PAUSE, PREFILL, SECONDS, STEP
from .ours import Detect, Echo, Generate, Pause, SecondTurn, StartUp, Steps
from .prompts import Prose
from .results import EIGHT_CLIENTS, ONE_CLIENT, PREFILL_512, Target, beside
from .rows import AgainstLimit, AgainstNoDrafts, AgainstOurs, AgainstPeer, Alone, Row
from .setup import Peer, Setup, Weak

SHORT, MEDIUM, LONG = Prose(32), Prose(512), Prose(4096)
ONE, EIGHT, READ = Generate(), Generate(clients=8), Generate(prompt=MEDIUM, most_tokens=1)
DEEP = Generate(prompt=LONG, most_tokens=64)
ARRIVAL = Pause(Generate(prompt=LONG))
GREEDY: dict[str, Any] = {"temperature": 0}
BARE = Steps(Generate(fields=GREEDY | {"stream": False}))
HEADLINE = [(ONE_CLIENT, DECODE, ONE), (EIGHT_CLIENTS, DECODE, EIGHT), (PREFILL_512, PREFILL, READ)]


def plain(work: Generate) -> Generate:
    return replace(work, contrast=False)


def decode(label: str, work: Generate, least: float | None = None) -> Row:
    return AgainstPeer(label, DECODE, work, target=Target(least) if least else None)


def prefill(label: str, work: Generate, least: float | None = None) -> Row:
    return AgainstPeer(label, PREFILL, work, target=Target(least) if least else None)


def both(name: str, setup: Setup, least: float | None = None, tokens: int | None = None) -> list[Row]:
    """`least` is for decoding."""
    return [
        decode(f"{name}, 1 client", Generate(setup, most_tokens=tokens), least),
        prefill(f"{name}, prefill of 512 tokens", replace(READ, setup=setup)),
    ]


def cost_of_contrast(label: str, work: Generate, most: float, turns: int) -> Row:
    return AgainstOurs(label, STEP, Steps(work), Steps(plain(work)), "ours, plain", turns, target=Target(most=most))


def feature(label: str, fields: dict[str, Any], most: float | None = None, turns: int = 2) -> Row:
    job, target = Steps(Generate(fields=fields)), Target(most=most) if most else None
    return AgainstOurs(label, STEP, job, BARE, "ours, greedy and not streamed", turns, target=target)


def drafts(label: str, work: Generate, turns: int) -> Row:
    # An answer ends where the model ends it, since what follows would loop.
    without = replace(work, fields=work.fields | {"ignore_eos": False})
    drafted = replace(without, setup=Setup(drafts=True))
    return AgainstNoDrafts(label, DECODE, drafted, without, "ours, no drafts", turns)


SECTIONS: dict[str, list[Row]] = {
    "targets": [
        decode(ONE_CLIENT, ONE, 3),
        AgainstLimit("1 client, share of the memory limit", DECODE, ONE, target=Target(0.8)),
        decode("Contrast off, 1 client", plain(ONE), 1.5),
        decode("1 client, a 135M weak checkpoint", Generate(Setup(weak=Weak.SMALL_MODEL)), 1.5),
        decode("1 client, weak prompt", Generate(Setup(weak=Weak.PROMPT)), 2.5),
        decode("1 client, all-layer adapter", Generate(Setup(weak=Weak.FULL_ADAPTER)), 2.5),
        decode("8 clients, all-layer adapter", Generate(Setup(weak=Weak.FULL_ADAPTER), 8), 2.5),
        decode("8 clients, weak prompt", Generate(Setup(weak=Weak.PROMPT), 8), 2.5),
        decode(EIGHT_CLIENTS, EIGHT, 4),
        prefill(PREFILL_512, READ, 3),
        prefill("Contrast off, prefill of 512 tokens", plain(READ), 1.5),
        cost_of_contrast("Cost of contrast, 1 client", ONE, 1.1, turns=4),
        cost_of_contrast("Cost of contrast, 8 clients", EIGHT, 1.25, turns=2),
        feature("Cost of sampling, a JSON schema and streaming", prompts.SCHEMA, 1.05, turns=4),
        Alone("Longest pause while 4,096 tokens arrive", PAUSE, ARRIVAL, target=Target(most=250)),
        # The lead holds if it is still what one client must have at a short context.
        decode("1 client, 4,096 tokens of context", DEEP, 3),
    ],
    # Ours with contrast against the peer without it.
    "goal": [
        AgainstPeer(beside(label, peer), figure, plain(work), work, peer=peer, target=Target(1))
        for peer in (Peer.LLAMA_CPP, Peer.LLAMA_CPP_BF16)
        for label, figure, work in HEADLINE
    ],
    # Which is fastest depends on the processor. mistral.rs serves one request at a time.
    "peers": [
        AgainstPeer(beside(label, peer), figure, work, peer=peer, target=Target(2))
        for peer in (Peer.LLAMA_CPP_BF16, Peer.TRANSFORMERS, Peer.MISTRAL_RS)
        for label, figure, work in HEADLINE
        if peer is not Peer.MISTRAL_RS or work.clients == 1
    ],
    "load": [
        decode("32 clients", Generate(clients=32, prompt=SHORT)),
        decode("1 client, 512 tokens of context", Generate(prompt=MEDIUM)),
        prefill("Prefill of 32 tokens", replace(READ, prompt=SHORT)),
        prefill("Prefill of 4,096 tokens", DEEP),
        Alone("The same, beside a running stream", PREFILL, ARRIVAL),
    ],
    "features": [
        decode("Greedy", Generate(fields=GREEDY)),
        decode("Sampling with top-p and a penalty", Generate(fields={"top_p": 0.9, "repetition_penalty": 1.1})),
        decode("Logprobs, the top 5", Generate(fields={"logprobs": True, "top_logprobs": 5})),
        decode("JSON schema", Generate(fields=prompts.SCHEMA)),
        decode("`documents`", Generate(fields={"documents": ["The town library reopened in May 2019."]})),
        decode("`contrast_messages`", Generate(fields={"contrast_messages": [prompts.user("Make up a history.")]})),
        decode("`n` of 8", Generate(fields={"n": 8})),
        feature("Cost of streaming", GREEDY),
        feature("Cost of sampling", {"stream": False}),
        feature("Cost of a JSON schema", BARE.work.fields | prompts.SCHEMA),
        # The peer only reads the tokens: it computes no logits for them.
        AgainstPeer("Echo of 512 tokens", PREFILL, READ, Echo(MEDIUM)),
        AgainstPeer("`/v1/detect`, a source of 512 tokens", PREFILL, plain(READ), Detect(MEDIUM)),
        AgainstOurs(
            "First token of a second turn, after 512 tokens",
            SECONDS,
            SecondTurn(MEDIUM, warm=True),
            SecondTurn(MEDIUM, warm=False),
            "ours, cold cache",
        ),
        AgainstPeer("Start-up", SECONDS, plain(ONE), StartUp()),
        Alone("Idle memory", MEMORY, StartUp()),
    ],
    "quants": [
        *both("`none` against BF16", Setup(quant="none")),
        *both("q4 against Q4_0", Setup(quant="q4")),
    ],
    "gguf": [
        *both("Q8_0", Setup(gguf="Q8_0"), least=2),
        *both("Q4_K_M", Setup(gguf="Q4_K_M"), least=2),
    ],
    # With a random adapter on the top layers.
    "sizes": [
        *both("135M", Setup(models.SMALL)),
        *both("1.7B", Setup(models.LARGE), tokens=64),
    ],
    "drafts": [
        drafts("Quoting a passage", Generate(prompt=prompts.QUOTE, fields=GREEDY), turns=2),
        drafts("Rewriting a passage", Generate(prompt=prompts.REWRITE, fields=GREEDY), turns=2),
        drafts("Quoting, sampled", Generate(prompt=prompts.QUOTE), turns=2),
        drafts("Quoting, 8 clients", Generate(clients=8, prompt=prompts.QUOTE, fields=GREEDY), turns=1),
        drafts("Free writing", ONE, turns=4),
        drafts("Free writing, 8 clients", EIGHT, turns=2),
    ],
}
