import openai
import pytest

from scripts.server import serve
from tests.clients.common import GREEDY, MESSAGES, ROOMY, Weather, client_options, tiny

TOOLS = [openai.pydantic_function_tool(Weather)]


@pytest.fixture(scope="module", params=["llama", "llama3", "mistral", "qwen2", "qwen3"])
def chat(request):
    """Each family writes calls and results in its own way."""
    with serve(*tiny(request.param)) as server, openai.OpenAI(**client_options(server)) as client:
        yield client.chat.completions


def whole(chat, **request):
    return chat.create(**request).choices[0]


def streamed(chat, **request):
    with chat.stream(**request) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "Weather"}}], ids=["required", "named"]
)
def test_round_trip(chat, ask, tool_choice):
    choice = ask(chat, **ROOMY, tools=TOOLS, tool_choice=tool_choice)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "Weather")
    Weather.model_validate_json(call.function.arguments, strict=True)

    def read(result):
        # The SDK's own message object goes back unchanged.
        messages = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return chat.create(**GREEDY | {"messages": messages}, tools=TOOLS).usage.prompt_tokens

    assert read("It rains, and it will rain all week.") > read("Sun."), "the result must reach the prompt"


def test_parse_reads_the_arguments_that_a_stream_sends(chat):
    request = ROOMY | {"tools": TOOLS, "tool_choice": "required"}
    (parsed,) = chat.parse(**request).choices[0].message.tool_calls
    (sent,) = streamed(chat, **request).message.tool_calls
    assert parsed.function.parsed_arguments == Weather.model_validate_json(sent.function.arguments)
