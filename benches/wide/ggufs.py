"""GGUF files, made by llama.cpp's own tools when they are first needed."""

from dataclasses import dataclass
from pathlib import Path

from . import models

CONVERTER_WRITES = ("F16", "Q8_0")


@dataclass(frozen=True)
class Ggufs:
    checkout: Path
    folder: Path

    def file(self, model: str, kind: str) -> Path:
        path = self.folder / f"{Path(model).name}-{kind}.gguf"
        if not path.exists():
            from scripts.fixtures.llama_cpp import LlamaCpp  # Takes seconds, and most runs make no file.

            self.folder.mkdir(parents=True, exist_ok=True)
            # Renamed once whole, so that an interrupted run leaves nothing that looks finished.
            partial = path.with_suffix(".part")
            tools = LlamaCpp(self.checkout)
            if kind in CONVERTER_WRITES:
                tools.convert(models.folder(model), str(partial), kind.lower(), "smollm")
            else:
                tools.quantize(str(self.file(model, "F16")), str(partial), kind, [])
            partial.rename(path)
        return path
