"""A served model's loss and BLEU on held-out pairs, and paired bootstrap intervals for their differences."""

import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sacrebleu.metrics import BLEU

from benches.client import call
from benches.induce import served_logprobs
from benches.peft_training import Example
from benches.rows import Row

CONCURRENCY = 16
RESAMPLES = 1000


def write_answers(url: str, examples: list[Example], max_tokens: int) -> list[str]:
    def answer(example: Example) -> str:
        body = {"prompt": example.prompt, "max_tokens": max_tokens, "temperature": 0, "contrast": False}
        return call(f"{url}/v1/completions", body)["choices"][0]["text"].strip()

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return list(pool.map(answer, examples))


def measure(url: str, examples: list[Example], targets: list[str], max_tokens: int) -> list[Row]:
    """For each pair, the counts that add up to a corpus's scores."""
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        logprobs = list(pool.map(lambda example: served_logprobs(url, example), examples))
    metric, results = BLEU(), []
    for answer, target, own in zip(write_answers(url, examples, max_tokens), targets, logprobs, strict=True):
        score = metric.corpus_score([answer], [[target]])
        grams = {"matches": score.counts, "grams": score.totals, "lengths": [score.sys_len, score.ref_len]}
        results.append({"answer": answer, "target": target, "nats": -sum(own), "tokens": len(own)} | grams)
    return results


def loss(results: list[Row]) -> float:
    return sum(result["nats"] for result in results) / sum(result["tokens"] for result in results)


def bleu(results: list[Row]) -> float:
    def total(name: str) -> list[int]:
        return [sum(column) for column in zip(*(result[name] for result in results), strict=True)]

    written, wanted = total("lengths")
    return BLEU.compute_bleu(total("matches"), total("grams"), written, wanted, smooth_method="exp").score


def interval(score: Callable[[list[Row]], float], results: list[Row], baseline: list[Row]) -> tuple[float, float]:
    """95%, for the first's score less the baseline's. Both are scored on the same draw of pairs."""
    rng, pairs = random.Random(0), list(zip(results, baseline, strict=True))
    draws = (rng.choices(pairs, k=len(pairs)) for _ in range(RESAMPLES))
    cuts = statistics.quantiles([score([a for a, _ in draw]) - score([b for _, b in draw]) for draw in draws], n=40)
    return cuts[0], cuts[-1]


def print_scores(systems: dict[str, list[Row]], baseline: str) -> None:
    print(f"| Trained on | Loss | Less {baseline} (95%) | BLEU | Less {baseline} (95%) |\n|---|---|---|---|---|")
    for name, results in systems.items():
        cells = [name]
        for score, digits in [(loss, 3), (bleu, 2)]:
            change = ""
            if name != baseline:
                low, high = interval(score, results, systems[baseline])
                change = f"{score(results) - score(systems[baseline]):+.{digits}f}"
                change += f" ({low:+.{digits}f} to {high:+.{digits}f})"
            cells += [f"{score(results):.{digits}f}", change]
        print("| " + " | ".join(cells) + " |", flush=True)
