import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

from tests.clients.common import GREEDY, MESSAGES, MODEL, ROOMY, Weather, client_options


@pytest.fixture
def chat(server):
    def make(request, **options):
        limit = request["max_completion_tokens"]
        return ChatOpenAI(**client_options(server), model=MODEL, temperature=0, max_tokens=limit, **options)

    return make


def test_invoke_and_stream_equal_the_sdk(chat, client):
    expected = client.chat.completions.create(**GREEDY)
    first, *rest = chat(GREEDY, stream_usage=True).stream(MESSAGES)
    for message in chat(GREEDY).invoke(MESSAGES), sum(rest, first):
        assert message.content == expected.choices[0].message.content
        assert message.usage_metadata["total_tokens"] == expected.usage.total_tokens


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(chat, method):
    assert isinstance(chat(ROOMY).with_structured_output(Weather, method=method).invoke(MESSAGES), Weather)


def test_tool_round_trip(chat):
    caller = chat(ROOMY).bind_tools([Weather], tool_choice="any")
    message = caller.invoke(MESSAGES)
    (call,) = message.tool_calls
    Weather.model_validate(call["args"], strict=True)
    first, *rest = caller.stream(MESSAGES)
    assert [sent["args"] for sent in sum(rest, first).tool_calls] == [call["args"]]

    def read(result):
        history = [*MESSAGES, message, ToolMessage(result, tool_call_id=call["id"])]
        return chat(GREEDY).bind_tools([Weather]).invoke(history).usage_metadata["input_tokens"]

    assert read("It rains, and it will rain all week.") > read("Sun.")


def test_contrast_fields_pass_through_extra_body(chat, contrasted):
    fields, text = contrasted
    assert chat(GREEDY, extra_body=fields).invoke(MESSAGES).content == text
