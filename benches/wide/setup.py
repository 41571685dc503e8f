"""How a server is started, and what it is compared with."""

from dataclasses import dataclass
from enum import Enum, auto

from . import models

TOP_LAYERS = 4


class Peer(Enum):
    LLAMA_CPP = "llama.cpp"  # On the kind of file that is most like our weights.
    LLAMA_CPP_BF16 = "llama.cpp in bf16"
    TRANSFORMERS = "transformers in bf16"
    MISTRAL_RS = "mistral.rs in f32"


class Weak(Enum):
    TOP_ADAPTER = auto()
    FULL_ADAPTER = auto()
    PROMPT = auto()
    SMALL_MODEL = auto()


@dataclass(frozen=True)
class Setup:
    model: str = models.DEFAULT
    quant: str = "q8"
    gguf: str | None = None  # The kind of file to serve, in place of the checkpoint under `quant`.
    weak: Weak = Weak.TOP_ADAPTER
    drafts: bool = False
    engine: str = "native"

    def peer_kind(self) -> str:
        """The kind of GGUF file that is most like our weights."""
        return self.gguf or {"none": "BF16", "q8": "Q8_0", "q4": "Q4_0"}[self.quant]
