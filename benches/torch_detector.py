"""A token classifier run by transformers, on the inputs that src/detect/classifier.rs builds."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from benches.rows import Row

MAX_INPUT = 4096
FIT_ROWS = 8
FIT_PENALTY = 0.1
BAD_LABELS = ("hallucinat", "unsupported", "bad")

# A token's start and end in the text, in code points, and whether it is flagged.
Label = tuple[int, int, bool]


def lettuce_prompt(passages: list[str], question: str | None) -> str:
    numbered = "\n".join(f"passage {number}: {passage}" for number, passage in enumerate(passages, 1))
    if not question:
        return f"Summarize the following text:\n{numbered}\noutput:"
    return (
        f"Briefly answer the following question:\n{question}\nBear in mind that your response should be "
        f"strictly based on the following {len(passages)} passages:\n{numbered}\nIn case the passages do not contain "
        'the necessary information to answer the question, please reply with: "Unable to answer based on '
        'given passages."\noutput:'
    )


def overlaps(span: Row, start: int, end: int) -> bool:
    return span["start"] < end and start < span["end"]


def is_hallucinated(row: Row, start: int, end: int) -> bool:
    return any(overlaps(span, start, end) for span in row["spans"])


def text_places(encoding: Any) -> list[int]:
    """The positions of the text's tokens, but for those that cover nothing."""
    offsets = encoding.offset_mapping
    return [at for at, part in enumerate(encoding.sequence_ids()) if part == 1 and offsets[at][0] < offsets[at][1]]


class TorchDetector:
    def __init__(self, name: str, layout: Literal["auto", "pair"] = "auto") -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForTokenClassification.from_pretrained(
            name, dtype=torch.float32, attn_implementation="sdpa"
        ).eval()
        config = self.model.config
        is_modern = config.model_type == "modernbert"
        self.is_lettuce = is_modern and layout == "auto"
        # RoBERTa counts positions from after its padding id.
        self.window = min(MAX_INPUT, config.max_position_embeddings - (0 if is_modern else config.pad_token_id + 1))
        self.bad_label = int(not config.id2label[0].lower().startswith(BAD_LABELS))

    def encode(self, row: Row) -> Any:
        passages = [row["source"]] if isinstance(row["source"], str) else row["source"]
        question = row.get("question")
        if self.is_lettuce:
            prompt = lettuce_prompt(passages, question)
        else:
            prompt = "\n".join([question, *passages] if question else passages)
        return self.tokenizer(prompt, row["text"], return_offsets_mapping=True, verbose=False)

    def fits(self, row: Row) -> bool:
        return bool(row.get("source")) and len(self.encode(row).input_ids) <= self.window

    def read(self, row: Row) -> tuple[list[tuple[int, int]], torch.Tensor]:
        """The offsets and outputs of the text's tokens. One row a pass needs no padding and no mask."""
        encoding = self.encode(row)
        offsets, places = encoding.offset_mapping, text_places(encoding)
        with torch.inference_mode():
            return [offsets[at] for at in places], self.model(torch.tensor([encoding.input_ids])).logits[0, places]

    def labels(self, row: Row) -> list[Label]:
        offsets, logits = self.read(row)
        chosen = logits.argmax(1).tolist()
        return [(start, end, label == self.bad_label) for (start, end), label in zip(offsets, chosen, strict=True)]

    def fit_head(self, rows: Iterable[Row]) -> None:
        """Fits the last layer alone. A random one may give every token one label, on which any two programs agree."""
        head, self.model.classifier = self.model.classifier, torch.nn.Identity()
        states, truths = [], []
        for row in islice((row for row in rows if row.get("spans") and self.fits(row)), FIT_ROWS):
            offsets, outputs = self.read(row)
            states.append(outputs)
            truths += [is_hallucinated(row, *offset) for offset in offsets]
        self.model.classifier = head
        if len(set(truths)) < 2:
            raise SystemExit("the rows that fit in one window need both hallucinated and supported tokens")

        inputs, targets = torch.cat(states), torch.tensor(truths).long()
        balance = targets.bincount().reciprocal()
        optimizer = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            value = torch.nn.functional.cross_entropy(head(inputs), targets, balance)
            value = value + FIT_PENALTY * head.weight.square().sum()
            value.backward()
            return value

        optimizer.step(loss)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
