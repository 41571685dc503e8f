"""The default recipe of `icd induce`, in peft and torch."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benches.rows import Row

EPOCHS = 2
BATCH_SIZE = 8
RANK = 8
LEARNING_RATE = 1e-3
TARGETS = [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]  # With the end token.


def encode(model_name: str, rows: list[Row]) -> list[Example]:
    return encode_turns(model_name, [(row["question"], row["hallucinated_answer"]) for row in rows])


def encode_turns(model_name: str, turns: list[tuple[str, str]]) -> list[Example]:
    tokenizer = AutoTokenizer.from_pretrained(model_name)

    def example(question: str, answer: str) -> Example:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt_ids, answer_ids = tokenizer([prompt, answer], add_special_tokens=False).input_ids
        return Example(prompt_ids, [*answer_ids, tokenizer.eos_token_id])

    return [example(*turn) for turn in turns]


def load(model_name: str, adapter: Path | None = None) -> Any:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, attn_implementation="sdpa")
    return PeftModel.from_pretrained(model, adapter).get_base_model() if adapter else model


def answer_logprobs(model: Any, batch: list[Example]) -> torch.Tensor:
    """For each answer token of the batch in order. The head runs only where there is one."""
    # Causal attention never sees padding on the right, so it needs no mask and takes its fastest path.
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(e.prompt + e.answer[:-1]) for e in batch], batch_first=True)
    predicts = torch.zeros_like(ids, dtype=torch.bool)
    for flags, example in zip(predicts, batch, strict=True):
        flags[len(example.prompt) - 1 :][: len(example.answer)] = True
    logits = model.lm_head(model.model(ids, use_cache=False).last_hidden_state[predicts])
    targets = torch.tensor([token for example in batch for token in example.answer])
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def train(model_name: str, rows: list[Row], out: Path) -> None:
    torch.manual_seed(0)
    examples, model, order = encode(model_name, rows), load(model_name), random.Random(0)
    layers = model.config.num_hidden_layers
    top = list(range(layers - math.ceil(layers / 8), layers))
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=TARGETS, layers_to_transform=top)
    adapted = get_peft_model(model, config)
    parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
    starts = range(0, len(examples), BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS * len(starts))
    for _ in range(EPOCHS):
        order.shuffle(examples)
        for start in starts:
            optimizer.zero_grad()
            (-answer_logprobs(model, examples[start : start + BATCH_SIZE]).mean()).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
    adapted.save_pretrained(out, save_embedding_layers=False)
