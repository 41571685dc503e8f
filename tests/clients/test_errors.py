import openai
import pytest

from scripts.server import serve
from tests.clients.common import GREEDY, MODEL, client_options, tiny

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize("headers", [{"Authorization": "Bearer wrong"}, {"Authorization": openai.omit}])
def test_a_wrong_or_absent_key_is_refused(client, headers):
    with pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**GREEDY, extra_headers=headers)
    with pytest.raises(openai.AuthenticationError):
        client.models.list(extra_headers=headers)


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match=f"{MODEL}:plain") as raised:
        client.chat.completions.create(**GREEDY | {"model": "gpt-4o"})
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4o")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("temperature", {"temperature": 3}),
        ("contrast_alpha", {"contrast_alpha": 2}),
        ("contrast_alpah", {"contrast_alpah": 0.1}),
        ("messages", {"messages": [{"role": "user", "content": [IMAGE]}]}),
    ],
)
def test_a_bad_request_names_its_field(client, param, fields, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**GREEDY, stream=stream, extra_body=fields)
    assert raised.value.param.startswith(param)


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_refused_before_any_chunk(client, stream):
    messages = [{"role": "user", "content": "word " * 2000}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024") as raised:
        client.chat.completions.create(**GREEDY | {"messages": messages}, stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_a_full_queue_is_a_rate_limit():
    flags = *tiny("qwen2"), "--max-running", "1", "--max-queue", "63"
    with serve(*flags) as server, openai.OpenAI(**client_options(server)) as client:
        # One request fills every place, for seconds.
        long = GREEDY | {"n": 64, "max_completion_tokens": 800, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(**long, stream=True), pytest.raises(openai.RateLimitError) as raised:
            client.chat.completions.create(**long)
    assert int(raised.value.response.headers["retry-after"]) > 0
