import json
import random

import jsonschema_rs
import pytest

from jaxinfer.server.tools import ToolCallParser
from tests.support.server import CALL, HI, PIECES, saying

pytestmark = pytest.mark.quick

SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
ADD = {"type": "object", "properties": {"x": SMALL}, "required": ["x"]}
PAINT = {
    "properties": {"colour": {"$ref": "#/$defs/call"}},
    "required": ["colour"],
    "$defs": {"call": {"enum": ["red", "藍"]}},
}
SCHEMAS = {"add": ADD, "paint": PAINT}
TOOLS = [{"type": "function", "function": {"name": k, "parameters": v}} for k, v in SCHEMAS.items()]
LLAMA = '{"name": "add", "parameters": {"x": 2}}'


@pytest.mark.parametrize(
    ("text", "content", "xs"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{LLAMA}</tool_call>", "", [1, 2]),
        (f"Let me see.\n<tool_call>{CALL}</tool_call>", "Let me see.", [1]),
        (f"\n<tool_call>{CALL}", "", [1]),
        (f"So. <tool_call>{CALL}</tool_call> Done.", "So. Done.", [1]),
        (f"<tool_call>{CALL}</tool_call>\n", "", [1]),
        ('{"name": "add"}', ..., []),
        (f"<|python_tag|>{LLAMA}; {CALL}", "", [2, 1]),
        (f" [{CALL}, {LLAMA}]", "", [1, 2]),
        ('{"name": "add", "arguments": "{\\"x\\": 3}"}', "", [3]),
        ('<tool_call>{"name": "add", "arguments": {"x": "</tool_call>"}}', "", ["</tool_call>"]),
        (f"{{a}} <tool_call>{CALL}</tool_call>", "{a}", [1]),
        (f'[{CALL}, {{"name":', ' {"name":', [1]),
        (f"Like {CALL}", ..., []),
        (f"<tool_call>{CALL[:-3]}", ..., []),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', ..., []),
        ('{"name": "add", "age": 3}', ..., []),
        ('{"name": ["add"]}', ..., []),
        ("[1, 2] ", ..., []),
        ("[]", ..., []),
        (" a < b <tool \n", ..., []),
        ("[" * 5000, ..., []),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_calls_are_read_alike_however_the_text_is_cut(text, content, xs):
    rng = random.Random(0)
    for cuts in (
        [],
        range(len(text)),
        *(sorted(rng.sample(range(len(text)), 2)) for _ in range(9)),
    ):
        reader = ToolCallParser({"add": lambda _: True}, parallel=True)
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        passed = "".join(map(reader.add, pieces))
        rest, calls = reader.finish()
        assert passed + rest == (text if content is ... else content)
        assert [json.loads(call["function"]["arguments"])["x"] for call in calls] == xs


def test_plain_text_is_not_held_back():
    assert ToolCallParser({}, parallel=True).add("Hello, <b>you") == "Hello, <b>you"


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "paint"}}]
)
def test_a_forced_call_fits_its_schema_even_from_a_random_model(server, choice):
    with server.openai.chat.completions.stream(
        model="tiny", messages=HI, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False,
        n=6, seed=0, temperature=9, stop="}",
    ) as stream:  # fmt: skip
        answer = stream.get_final_completion()
    names = set()
    for sample in answer.choices:
        (call,) = sample.message.tool_calls
        assert (sample.message.content, sample.finish_reason) == (None, "tool_calls")
        jsonschema_rs.validate(SCHEMAS[call.function.name], json.loads(call.function.arguments))
        names.add(call.function.name)
    assert names == ({"add", "paint"} if choice == "required" else {"paint"})


def test_the_client_reads_a_streamed_call_and_can_send_it_back(server):
    with server.openai.chat.completions.stream(
        model="tiny", messages=HI, tools=TOOLS, extra_body=saying(*PIECES)
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    assert (call.function.name, call.function.arguments) == ("add", '{"x": 1}')

    assert len(call.id) == 9 and call.id.isalnum()  # Mistral's templates refuse any other

    result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
    body = {"messages": [*HI, choice.message.model_dump(), result], "tools": TOOLS}
    assert server.answer(body, "/tokenize")["prompt"].startswith("[add][paint]1<|user|>")


def test_what_may_not_be_a_call_stays_text(server):
    strict = {"name": "add", "strict": True, "parameters": ADD | {"required": ["y"]}}
    strict_tools = [{"type": "function", "function": strict}]
    for fields in ({"tools": TOOLS, "tool_choice": "none"}, {"tools": strict_tools}):
        (choice,) = server.answer({"messages": HI} | fields | saying(CALL))["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (CALL, "stop")


def test_beside_a_response_format_the_model_may_answer_or_call(server):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 2, 3]}}}
    body = {"messages": HI, "tools": TOOLS, "response_format": form, "parallel_tool_calls": False}
    choices = server.answer(body | {"n": 12, "seed": 0, "temperature": 9})["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop", "tool_calls"}
    assert {choice["message"]["content"] for choice in choices} <= {None, "1", "2", "3"}


def test_a_template_that_ignores_tools_is_no_silent_failure(server, monkeypatch):
    monkeypatch.setattr(
        server.llm._input_processor.tokenizer.hf, "chat_template", "{{ messages[0].content }}"
    )
    vars(server.service.preparer.prompts).pop("template_shows_tools", None)
    response = server.post({"messages": HI, "tools": TOOLS})
    del server.service.preparer.prompts.template_shows_tools
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")
