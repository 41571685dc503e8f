import asyncio
import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.clients.common import GREEDY, MODEL, ROOMY, Weather, client_options


def text_of(answer):
    return answer.choices[0].message.content


def joined(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def test_an_answer_fits_the_sdk_types(client):
    # The SDK builds its objects without validating them.
    raw = client.chat.completions.with_raw_response.create(**GREEDY)
    answer = ChatCompletion.model_validate_json(raw.text, strict=True)
    (choice,) = answer.choices
    assert choice.message.content
    assert choice.finish_reason == "length"
    assert answer.usage.completion_tokens == 24
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + 24
    assert raw.request_id


def test_a_stream_equals_the_whole_answer(client):
    whole = client.chat.completions.create(**GREEDY)
    stream = client.chat.completions.create(**GREEDY, stream=True, stream_options={"include_usage": True})
    *chunks, usage = [ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in stream]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert joined(chunks) == text_of(whole)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[-1].contrast == whole.contrast
    assert (usage.choices, usage.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_concurrent_async_answers_equal_the_sync_one(server, client):
    async def whole(chat):
        return text_of(await chat.create(**GREEDY))

    async def streamed(chat):
        return joined([chunk async for chunk in await chat.create(**GREEDY, stream=True)])

    async def helped(chat):
        async with chat.stream(**GREEDY) as stream:
            return "".join([event.delta async for event in stream if event.type == "content.delta"])

    async def ask():
        async with openai.AsyncOpenAI(**client_options(server)) as client:
            return await asyncio.gather(*(way(client.chat.completions) for way in (whole, streamed, helped)))

    assert asyncio.run(ask()) == [text_of(client.chat.completions.create(**GREEDY))] * 3


def test_the_stream_helper_rebuilds_text_and_logprobs(client):
    (whole,) = client.chat.completions.create(**GREEDY, logprobs=True).choices
    with client.chat.completions.stream(**GREEDY, logprobs=True) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        # `get_final_completion` raises for any answer that ends in `length`.
        (final,) = stream.current_completion_snapshot.choices
    assert "".join(deltas) == final.message.content == whole.message.content
    assert final.logprobs.content == whole.logprobs.content


def test_parse_gives_the_model_class_streamed_or_not(client):
    message = client.chat.completions.parse(**ROOMY, response_format=Weather).choices[0].message
    assert isinstance(message.parsed, Weather)
    assert json.loads(message.content).keys() == Weather.model_fields.keys()
    with client.chat.completions.stream(**ROOMY, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed


def test_parse_raises_when_the_object_is_cut_short(client):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**GREEDY | {"max_completion_tokens": 3}, response_format=Weather)


def test_n_gives_distinct_seeded_choices_streamed_or_not(client):
    request = GREEDY | {"n": 3, "temperature": 1, "seed": -7}
    choices = client.chat.completions.create(**request).choices
    texts = [choice.message.content for choice in choices]
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert [joined(chunks, index) for index in range(3)] == texts


def test_logprobs_rank_the_greedy_token_first(client):
    answer = client.chat.completions.create(**GREEDY, logprobs=True, top_logprobs=20)
    entries = answer.choices[0].logprobs.content
    assert len(entries) == answer.usage.completion_tokens
    for entry in entries:
        ranked = [top.logprob for top in entry.top_logprobs]
        assert len(ranked) == 20
        assert ranked == sorted(ranked, reverse=True)
        assert (entry.bytes, entry.logprob) == (entry.top_logprobs[0].bytes, ranked[0])
        assert entry.original_logprob <= 0 and entry.weak_logprob <= 0


def test_contrast_fields_pass_through_extra_body(client):
    answer = client.chat.completions.create(**GREEDY, extra_body={"contrast_alpha": 0.03125, "contrast_beta": 0.5})
    assert (answer.contrast["alpha"], answer.contrast["beta"]) == (0.03125, 0.5)
    assert answer.contrast["changed_tokens"] > 0
    off = client.chat.completions.create(**GREEDY, extra_body={"contrast": False})
    plain = client.chat.completions.create(**GREEDY | {"model": f"{MODEL}:plain"})
    assert off.contrast is None and plain.contrast is None
    assert text_of(off) == text_of(plain) != text_of(answer)
