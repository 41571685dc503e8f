import litellm
import pytest

from tests.clients.common import GREEDY, MODEL, ROOMY, Weather, client_options


@pytest.fixture(params=["openai", "hosted_vllm"])
def complete(request, server):
    fixed = client_options(server) | {"model": f"{request.param}/{MODEL}"}
    return lambda **fields: litellm.completion(**fields | fixed)


def test_whole_and_streamed_answers_equal_the_sdk(complete, client):
    expected = client.chat.completions.create(**GREEDY)
    text = expected.choices[0].message.content
    answer = complete(**GREEDY)
    assert (answer.choices[0].message.content, answer.contrast) == (text, expected.contrast)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in complete(**GREEDY, stream=True)) == text


def test_structured_output(complete):
    Weather.model_validate_json(complete(**ROOMY, response_format=Weather).choices[0].message.content, strict=True)


def test_contrast_fields_pass_through_extra_body(complete, contrasted):
    fields, text = contrasted
    assert complete(**GREEDY, extra_body=fields).choices[0].message.content == text


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_recognised(complete, stream):
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(messages=[{"role": "user", "content": "word " * 2000}], stream=stream)
