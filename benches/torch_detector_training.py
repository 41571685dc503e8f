"""`icd detector train` with no target and no masked-LM loss, as a plain PyTorch loop."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benches.rows import Row
from benches.torch_detector import TorchDetector, is_hallucinated, text_places

UNLABELLED = -100


@dataclass(frozen=True)
class Recipe:
    """The fields are named after our flags."""

    model: str
    freeze_layers: int
    epochs: int
    batch_size: int
    learning_rate: float


def example(detector: TorchDetector, row: Row) -> tuple[torch.Tensor, torch.Tensor]:
    encoding = detector.encode(row)
    labels = [UNLABELLED] * len(encoding.input_ids)
    for at in text_places(encoding):
        labels[at] = int(is_hallucinated(row, *encoding.offset_mapping[at]))
    return torch.tensor(encoding.input_ids), torch.tensor(labels)


def freeze(model: Any, count: int) -> None:
    encoder = model.base_model
    layers = encoder.layers if hasattr(encoder, "layers") else encoder.encoder.layer
    for module in [encoder.embeddings, *layers[:count]]:
        module.requires_grad_(False)


def train(recipe: Recipe, rows: list[Row], out: Path) -> None:
    torch.manual_seed(0)
    detector, order = TorchDetector(recipe.model, "pair"), random.Random(0)
    # It stays in eval mode: on a CPU, dropout would take sdpa off its fused kernel.
    model, padding = detector.model, detector.model.config.pad_token_id
    examples = [example(detector, row) for row in rows]
    freeze(model, recipe.freeze_layers)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, recipe.learning_rate, fused=True)
    starts = range(0, len(examples), recipe.batch_size)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, recipe.epochs * len(starts))
    for _ in range(recipe.epochs):
        order.shuffle(examples)
        for start in starts:
            batch = examples[start : start + recipe.batch_size]
            ids = torch.nn.utils.rnn.pad_sequence([ids for ids, _ in batch], True, padding)
            labels = torch.nn.utils.rnn.pad_sequence([labels for _, labels in batch], True, UNLABELLED)
            optimizer.zero_grad()
            model(ids, attention_mask=ids != padding, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
    detector.save(out)
