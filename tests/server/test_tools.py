import json
from typing import Literal

import jsonschema_rs
import pydantic
import pytest

from tests.support import tokenizers
from tests.support.server import CALL, HI, PIECES, saying, serving
from tests.support.tool_templates import UNKNOWN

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
    written = f"<|bot|>Sure.\n<tool_call>\n{CALL}\n</tool_call><|end|>\n<|user|>2"
    assert written in server.answer(body, "/tokenize")["prompt"]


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


@pytest.mark.parametrize(
    ("template", "problem"),
    [(tokenizers.TEMPLATE, "ignores them"), (UNKNOWN, "format for calls is unknown")],
    ids=["no tools", "unknown format"],
)
def test_calls_that_could_not_be_read_are_no_silent_failure(served_folder, template, problem):
    with serving(served_folder, {"chat_template": template}) as server:
        body = {"messages": HI, "tools": TOOLS[:1], "max_tokens": 1}
        response = server.post(body)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, "tools")
        assert problem in error["message"]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    rooms: set[Literal[1, 2]] = pydantic.Field(max_length=2)


def test_a_forced_tool_takes_what_pydantic_writes_unless_it_is_strict(server):
    function = {"name": "home", "parameters": Home.model_json_schema()}
    body = {"messages": HI, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    answer = server.answer(body | {"tools": [{"type": "function", "function": function}]})
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert Home.model_validate_json(call["function"]["arguments"])
    assert list(json.loads(call["function"]["arguments"])["pet"]) == ["kind"]
    strict = [{"type": "function", "function": function | {"strict": True}}]
    error = server.post(body | {"tools": strict}).json()["error"]
    assert error["param"] == "tools" and "%json" not in error["message"], error
