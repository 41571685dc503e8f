"""What the clients ask. Each client has a prompt and a seed of its own."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from tokenizers import Tokenizer

from benches.prose import passages, prose
from benches.serving import Ask

from . import models

CHAT = "/v1/chat/completions"
TOPICS = [
    "the printing press",
    "the steam engine",
    "the Roman roads",
    "the Silk Road",
    "the electric telegraph",
    "the Panama Canal",
    "the first vaccines",
    "the magnetic compass",
]
PASSAGES_A_PROMPT = 3


class Prompt(Protocol):
    @property
    def tokens(self) -> int:
        """Its length, give or take a few: what the peer and the limit are given."""

    def ask(self, client: int) -> Ask: ...


def user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def excerpt(client: int) -> str:
    return " ".join(passages()[client * PASSAGES_A_PROMPT :][:PASSAGES_A_PROMPT])


@dataclass(frozen=True)
class Chat:
    template: str
    tokens: int

    def ask(self, client: int) -> Ask:
        content = self.template.format(topic=TOPICS[client % len(TOPICS)], excerpt=excerpt(client))
        return CHAT, {"messages": [user(content)], "seed": client}


@dataclass(frozen=True)
class Prose:
    """A raw prompt of an exact length, to be continued."""

    tokens: int

    def ask(self, client: int) -> Ask:
        return "/v1/completions", {"prompt": self._ids(client), "seed": client}

    def text(self) -> str:
        return _tokenizer().decode(self._ids(0))

    def _ids(self, client: int) -> list[int]:
        ids = _tokenizer().encode(prose()).ids[client * self.tokens :][: self.tokens]
        assert len(ids) == self.tokens, "data/ has too little prose"
        return ids


@cache
def _tokenizer() -> Any:
    """All the sizes share one."""
    return Tokenizer.from_file(str(models.folder(models.DEFAULT) / "tokenizer.json"))


HISTORY = Chat(
    "Write a long and detailed history of {topic}, with the names of the people who took part, "
    "the places where they worked, and the dates that matter.",
    tokens=63,
)
QUOTE = Chat("{excerpt}\n\nRepeat the text above word for word.", tokens=186)
REWRITE = Chat("{excerpt}\n\nRewrite the text above so that it reads more formally.", tokens=190)

_EVENT = {"year": {"type": "integer"}, "place": {"type": "string"}, "what_happened": {"type": "string"}}
# So many events that the token cap ends the answer, as `ignore_eos` does without a grammar.
_EVENTS = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": _EVENT, "required": [*_EVENT]}}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "events", "schema": _EVENTS}}}
