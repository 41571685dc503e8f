import lm_eval
import pytest
import torch
from datasets import Dataset

from scripts.server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Lyon", "The capital of France is Paris."]),
    ("Which planet is the largest?", ["Jupiter", "Mars", "It is the café at 東京 station"]),
    ("What do bees make?", ["Honey", "Milk", "Silk and paper"]),
    ("How many legs has a spider?", ["8", "6", "100"]),
]
TASK = {
    "task": "trivia",
    "custom_dataset": lambda **_: {"test": Dataset.from_list([{"q": q, "choices": c} for q, c in QUESTIONS])},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{q}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def score(backend, **arguments):
    """Each choice's loglikelihood, and whether greedy decoding would write it."""
    results = lm_eval.simple_evaluate(backend, arguments, tasks=[dict(TASK)], bootstrap_iters=0)
    return zip(*(pair for sample in results["samples"]["trivia"] for pair in sample["filtered_resps"]), strict=True)


def test_loglikelihoods_match_transformers_only_with_contrast_off():
    torch.set_num_threads(1)
    expected, expected_greedy = score("hf", pretrained=MODEL, dtype="float32", device="cpu")
    with serve("--model", MODEL, "--quant", "none", "--threads", "1") as server:
        arguments = {"base_url": f"{server.url}/v1/completions", "tokenizer": MODEL, "tokenizer_backend": "huggingface"}
        plain, greedy = score("local-completions", model=f"{MODEL}:plain", batch_size=4, **arguments)
        contrasted, _ = score("local-completions", model=MODEL, **arguments)
    print("largest difference:", max(abs(a - b) for a, b in zip(plain, expected, strict=True)))
    assert len(plain) == 12
    assert plain == pytest.approx(expected, abs=1e-3)
    assert greedy == expected_greedy and any(greedy)
    assert contrasted != pytest.approx(expected, abs=0.1)
