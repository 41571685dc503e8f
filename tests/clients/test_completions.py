from itertools import accumulate

import pytest

from tests.clients.common import MODEL

# The SDK marks this whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "The keeper was born in"
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 8}


def test_a_batch_equals_its_prompts_streamed_one_by_one(client):
    prompts = [PROMPT, "Once"]
    batch = client.completions.create(**GREEDY, prompt=prompts)
    assert batch.usage.completion_tokens == 16
    for prompt, choice in zip(prompts, batch.choices, strict=True):
        stream = client.completions.create(**GREEDY, prompt=prompt, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == choice.text


def test_echo_repeats_and_scores_the_prompt(client):
    (bare,) = client.completions.create(**GREEDY, prompt=PROMPT).choices
    answer = client.completions.create(**GREEDY, prompt=PROMPT, echo=True, logprobs=1)
    (choice,) = answer.choices
    assert choice.text == PROMPT + bare.text
    assert len(choice.logprobs.tokens) == answer.usage.total_tokens
    prompt = choice.logprobs.tokens[: answer.usage.prompt_tokens]
    assert "".join(prompt) == PROMPT
    assert choice.logprobs.text_offset[: len(prompt) + 1] == [0, *accumulate(map(len, prompt))]


def test_echoed_token_ids_get_one_logprob_each(client):
    answer = client.completions.create(**GREEDY | {"max_tokens": 1}, prompt=[70, 71, 72], echo=True, logprobs=1)
    first, *rest = answer.choices[0].logprobs.token_logprobs
    assert first is None
    assert len(rest) == 3
    assert all(-9999 < logprob <= 0 for logprob in rest)
