"""Seeded requests of every kind."""

import random
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = "Ada Lovelace was born in London where who the engine wrote notes café 東京 🙂 1815".split()
# Shared openings give the prefix cache something to find.
OPENINGS = ["", "Answer in a few words, and say so if you do not know. ", "You are a careful historian of computing. "]
SCHEMA = {"type": "object", "properties": {"year": {"type": "integer"}}, "required": ["year"]}


@dataclass(frozen=True, eq=False)
class Request:
    path: str
    body: Json


def chat(text: str, **fields: object) -> Request:
    return Request(CHAT, {"messages": [{"role": "user", "content": text}], **fields})


def lengthy(seed: int, tokens: int, **fields: object) -> Request:
    return chat("Who was Ada Lovelace?", seed=seed, max_tokens=tokens, ignore_eos=True, **fields)


def mixed(seed: int) -> Request:
    draw = random.Random(seed)

    def text(most_words: int) -> str:
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most_words)))

    prompt = draw.choice(OPENINGS) + text(draw.choice([5, 5, 50]))
    shared = {
        "seed": seed,
        "max_tokens": draw.randint(4, draw.choice([30, 30, 200])),
        "temperature": draw.choice([0, 0.7, 1.5]),
        # Random weights soon repeat one token, which would hide a damaged cache.
        "frequency_penalty": 1,
        "n": draw.choice([1, 1, 1, 1, 3]),
        "stop": draw.choice([None, None, ["ss", " was"]]),
        "cache_salt": draw.choice([None, None, "tenant"]),
        **draw.choice([{}, {}, {"contrast": False}, {"contrast_alpha": 0.02, "contrast_beta": 1.5}]),
    }
    if draw.random() < 0.3:
        return Request(COMPLETIONS, {"prompt": prompt, **shared, **draw.choice([{}, {"echo": True, "logprobs": 1}])})
    features: list[Json] = [
        {},
        {"logprobs": True, "top_logprobs": 2},
        {"documents": [text(15)]},
        {"contrast_messages": [{"role": "user", "content": text(10)}]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "birth", "schema": SCHEMA}}, "stop": None},
    ]
    return chat(prompt, **shared | draw.choice(features))
