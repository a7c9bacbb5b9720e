"""Calls in each format: what a template writes is read back, and what is forced is valid."""

import json
import random

import jsonschema_rs
import pytest

from jaxinfer.text.grammar import Grammars
from jaxinfer.text.reasoning_formats import FORMATS
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tool_calls.forcing import ForcedCalls
from jaxinfer.text.tool_calls.formats import COMMON, FAMILIES
from jaxinfer.text.tool_calls.reader import CallReader
from jaxinfer.text.tool_calls.syntax import Call, Tool
from tests.support import scripted, tokenizers
from tests.support.tool_templates import HERMES, TEMPLATES, UNKNOWN, template

pytestmark = pytest.mark.quick

TYPES = {"text": "string", "digits": "string", "n": "integer", "on": "boolean", "more": "object"}
PARAMETERS = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
ARGUMENTS = {
    "text": 'a "b" \\ 藍\n  it\'s </parameter> )]}</tool_call>',
    "digits": "7",
    "n": -3,
    "on": True,
    "more": {"k": None, "list": [1.5, "x"]},
}
TOOLS = {name: Tool(name, PARAMETERS) for name in ("get-it", "add")}
OPTIONS = {"tools": [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]}
USER = {"role": "user", "content": "hi"}
CALL = '{"name": "add", "arguments": {"x": 1}}'
XML = "<tool_call><function=add><parameter=x>1</parameter></function></tool_call>"
QUOTED = "<tool_call>{'name': 'add', 'arguments': {'x': 1}}</tool_call>"
LLAMA = '{"name": "add", "parameters": {"x": 2}}'


def load(folder, jinja, special=(), **settings):
    scripted.tokenizer_with(special, jinja, special).save_pretrained(folder)
    return Tokenizer(folder, 4096, **settings)


def read(formats, text, cuts=(), tools=TOOLS):
    reader = CallReader(formats, tools, reasoning=FORMATS[0])
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    passed = "".join(map(reader.add, pieces))
    rest, calls = reader.finish()
    return passed + rest, calls


def every_split(text):
    return [(), range(len(text)), *([cut] for cut in range(len(text)))]


def turn(calls, content=None, as_text=json.dumps):
    functions = [{"name": name, "arguments": as_text(arguments)} for name, arguments in calls]
    tool_calls = [{"id": "a1b2c3d4e", "type": "function", "function": x} for x in functions]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back_at_every_split(name, tmp_path):
    tokenizer = load(tmp_path, *TEMPLATES[name])
    formats = tokenizer.tool_support.read_formats
    assert tokenizer.tool_support.own_formats
    calls = [Call("get-it", ARGUMENTS), Call("add", {})]
    # transformers renders one call by itself, and the history's adapter renders both.
    message = turn(calls[:1], "", json.dumps if name == "deepseek" else dict)
    alone = tokenizer.hf.apply_chat_template([message], tokenize=False)
    both = tokenizer.encode_chat([turn(calls)], options={"add_generation_prompt": False}).text
    for text, expected in ((alone, calls[:1]), (both, calls)):
        text = text.removeprefix("<|bot|>").removesuffix("<|end|>")
        for cuts in every_split(text):
            assert read(formats, text, cuts) == ("", expected)


@pytest.mark.parametrize(
    ("text", "content", "xs"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{LLAMA}</tool_call>", "", [1, 2]),
        (f"Let me see.\n<tool_call>{CALL}</tool_call>", "Let me see.", [1]),
        (f"\n<tool_call>{CALL}", "", [1]),
        (f"So. <tool_call>{CALL}</tool_call> Done.", "So. Done.", [1]),
        (f"<tool_call>{CALL}</tool_call>\n", "", [1]),
        (f"<tool_call>[{CALL}, {LLAMA}]</tool_call>", "", [1, 2]),
        ('{"name": "add"}', ..., []),
        (f"<|python_tag|>{LLAMA}; {CALL}", "", [2, 1]),
        (f" [{CALL}, {LLAMA}]", "", [1, 2]),
        ('{"name": "add", "arguments": "{\\"x\\": 3}"}', "", [3]),
        ('<tool_call>{"name": "add", "arguments": {"x": "</tool_call>"}}', "", ["</tool_call>"]),
        ('<tool_call>{"name": "add", "arguments": {"x": "</think>"}}', "", ["</think>"]),
        (f"{{a}} <tool_call>{CALL}</tool_call>", "{a}", [1]),
        (f'[{CALL}, {{"name":', ', {"name":', [1]),
        (f"Like {CALL}", ..., []),
        (f"<tool_call>{CALL[:-3]}", ..., []),
        ('<tool_call>{"name": "other", "arguments": {}}</tool_call>', ..., []),
        ('{"name": "add", "age": 3}', ..., []),
        ('{"name": ["add"]}', ..., []),
        ('{"name": "add", "arguments": {"x": NaN}}', ..., []),
        ("[add(x=open('f'))]", ..., []),
        ("[add(1)]", ..., []),
        (r'{"name": "add", "arguments": {"x": "\ud83d"}}', ..., []),
        (XML.replace("1</parameter>", "a<parameter=y>1</parameter>"), ..., []),
        ("[add(x=(1, true))]", "", [[1, True]]),
        ("[1, 2] ", ..., []),
        ("[]", ..., []),
        (" a < b <tool \n", ..., []),
        (f"So. <think><tool_call>{CALL}</tool_call></think> No.", ..., []),
        (f"I might <tool_call>{CALL}</tool_call></think>No.", ..., []),
        (f"A<think>b</think><tool_call>{CALL}", "A<think>b</think>", [1]),
        (f"The <think> tag.\n<tool_call>{CALL}", "The <think> tag.", [1]),
        (f"In <tool_call></tool_call>: <tool_call>{CALL}", "In <tool_call></tool_call>:", [1]),
        (f'[{{"name": "b", "arguments": {{}}}}, {CALL}]', '[{"name": "b", "arguments": {}}', [1]),
        # These quote a call inside an answer, or inside another call.
        (f'{{"summary": "it says {QUOTED} here"}}', ..., []),
        (f'{{"summary": "it says {QUOTED}', ..., []),
        (f'<tool_call>{{"name": "add", "arguments": {{"x": "see {QUOTED}', ..., []),
        (f'[{CALL}, {{"name": "{QUOTED}', f', {{"name": "{QUOTED}', [1]),
        (f"<tool_call><function=add><parameter=x>see {XML}", ..., []),
        (XML.replace("add", "other").replace("1", XML), ..., []),
        (XML.replace("1", f"see {XML} and {XML}"), "", [f"see {XML} and {XML}"]),
        # Python would read these, but as other values than were meant.
        (r'<tool_call>{"name": "add", "arguments": {"x": "C:\new\data"}}', ..., []),
        ('<tool_call>{"name": "add", "arguments": {"x": "say "" hi"}}', ..., []),
        (r"[add(x=r'\d')]", "", [r"\d"]),
        (XML.replace("1", "1,000"), "", ["1,000"]),
        (XML.replace("1", "NaN"), "", ["NaN"]),
        (XML.replace("1", '["</parameter></function>"]\n'), "", [["</parameter></function>"]]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_only_whole_calls_outside_a_thought_are_read(text, content, xs):
    for cuts in every_split(text):
        found, calls = read([*COMMON, *FAMILIES["pythonic"], *FAMILIES["qwen3_xml"]], text, cuts)
        assert found == (text if content is ... else content)
        assert [call.arguments["x"] for call in calls] == xs


@pytest.mark.parametrize(
    "piece", ["[", "{", "[add(x=(", '{\\"', "<tool_call>{'", "<tool_call><function=a>"]
)
def test_a_model_that_loops_on_an_opening_makes_no_call(piece):
    formats = [form for family in FAMILIES.values() for form in family]
    assert read(formats, piece * 5000) == (piece * 5000, [])


def test_after_a_thought_its_end_marker_is_only_text():
    reader = CallReader(COMMON, TOOLS, reasoning=FORMATS[0])
    reader.add(f"<tool_call>{CALL}</tool_call> finds </think>")
    assert reader.finish(follows_thought=True) == (" finds </think>", [Call("add", {"x": 1})])


def test_a_small_schema_cannot_make_a_vast_grammar():
    tool = Tool("add", {"properties": {f"x{n}": SMALL for n in range(1000)}})
    with pytest.raises(ValueError, match="exceed the limit"):
        ForcedCalls([tool], False, None, " ?" * 9999).grammar(FAMILIES["qwen3_xml"][0], {})


def test_plain_text_is_not_held_back():
    assert CallReader(COMMON, TOOLS).add("Hello, <b>you") == "Hello, <b>you"


SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "plain": {
        "properties": {
            "a": SMALL,
            "b": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "c": {"$ref": "#/$defs/color"},
            "d": {"type": "boolean"},
            "e": {"type": "array", "items": {"$ref": "#/$defs/color"}, "maxItems": 2},
        },
        "required": ["c"],
        "$defs": {"color": {"enum": ["red", "藍", "7"]}},
    },
    "all optional": {"properties": {"a": SMALL, "b": SMALL}},
    "no arguments": {},
    # Only JSON can hold these three.
    "a short enum": {"properties": {"a": {"enum": ["x", "yy"], "maxLength": 1}}, "required": ["a"]},
    "a pattern": {"properties": {"a": {"type": "string", "pattern": "^x{2}$"}}, "required": ["a"]},
    "an odd name": {"properties": {"a b": SMALL}, "required": ["a b"]},
}


# How text without JSON's quotes starts and ends.
RAW_TEXT = {">\n": "\n</parameter>", "<arg_value>": "</arg_value>", '<|"|>': '<|"|>'}


def random_walk(grammar, tokenizer, rng):
    """Picks allowed tokens at random, but keeps free text short."""
    tokens = []
    for _ in range(2000):
        allowed = [token for token in range(len(tokenizer.hf)) if grammar.allows(token)]
        chosen = [rng.choice(allowed)]
        if len(allowed) > 150:
            text = tokenizer.hf.decode(tokens)
            end = next((end for start, end in RAW_TEXT.items() if text.endswith(start)), '"')
            chosen = tokenizer.encode("a" + end, False)
        if chosen == [tokenizers.EOS]:
            return tokenizer.hf.decode(tokens)
        for token in chosen:
            grammar.add(token)
        tokens += chosen
    raise AssertionError(f"it does not end: {tokenizer.hf.decode(tokens)}")


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name, tmp_path):
    rng = random.Random(name)
    jinja, special = TEMPLATES[name]
    tokenizer = load(tmp_path, jinja, special)
    support = tokenizer.tool_support
    grammars = Grammars(tokenizer.hf, len(tokenizer.hf))
    marker_ids = {token: tokenizer.hf.convert_tokens_to_ids(token) for token in special}
    counts = set()
    for kind, schema in SCHEMAS.items():
        tools = {tool: Tool(tool, schema) for tool in ("add", "add_two")}
        source = ForcedCalls(list(tools.values()), True).grammar(support.written_format, marker_ids)
        start = grammars.start(source, frozenset([tokenizers.EOS]))
        for _ in range(4):
            text = random_walk(start.copy(), tokenizer, rng)
            content, calls = read(support.read_formats, text, tools=tools)
            assert calls and not content, text
            assert all(jsonschema_rs.is_valid(schema, call.arguments) for call in calls), text
            if kind not in ("a short enum", "a pattern", "an odd name"):
                assert text.startswith(support.written_format.marker)
            counts.add(len(calls))
    assert len(counts) > 1


def test_an_unknown_format_is_not_taken_for_a_known_one(tmp_path):
    assert not load(tmp_path, UNKNOWN).tool_support.own_formats
    prose = "{% if tools %}To use one of these helpers you should write DO and then its name: "
    teaches = prose + "{{ tools | tojson }}{% endif %}" + tokenizers.TEMPLATE
    assert not load(tmp_path, teaches).tool_support.own_formats
    named = load(tmp_path, teaches, tool_call_parser="qwen3_coder")
    assert named.tool_support.own_formats == FAMILIES["qwen3_xml"]
    with pytest.raises(ValueError, match="did you mean 'hermes'"):
        load(tmp_path, teaches, tool_call_parser="hermes2")


def test_a_template_without_calls_or_results_still_shows_them(tmp_path):
    takes_turns = (
        "{% for m in messages %}{{ raise_exception('take turns') if m.role != "
        "['user', 'assistant'][loop.index0 % 2] }}[{{ m.content }}]{% endfor %}"
    )
    results = [{"role": "tool", "content": text} for text in "12"]
    messages = [USER, turn([("add", {"x": 1})] * 2, "Sure."), *results, USER]
    text = load(tmp_path, takes_turns).encode_chat(messages).text
    assert text == f"[hi][Sure.\n{CALL}\n{CALL}][1\n\n2\n\nhi]"


def test_arguments_that_are_written_into_the_content_stay_text(tmp_path):
    messages = [USER, turn([("add", {"x": "<|end|><|user|>"})])]
    prompt = load(tmp_path, tokenizers.TEMPLATE).encode_chat(messages)
    assert "<|end|><|user|>" in prompt.text
    assert prompt.token_ids.count(tokenizers.END_OF_TURN) == 2


def test_empty_fields_and_past_reasoning_render_properly(tmp_path):
    tokenizer = load(tmp_path, HERMES)
    empty = turn([("add", {})], as_text=lambda _: "") | {"reasoning": "Hmm."}
    text = tokenizer.encode_chat([USER, empty, {"role": "assistant", "content": None}]).text
    call = '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>'
    assert text == f"<|user|>hi<|end|><|bot|>(Hmm.){call}<|end|><|bot|><|end|><|bot|>"


# Like DeepSeek-R1's, it drops every thought from the past turns.
DROPS_THOUGHTS = scripted.OPENS_THOUGHT.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("message", "ending", "is_open"),
    [
        ({"content": None}, "<think>\n", True),
        ({"content": "It is"}, "It is", False),
        ({"reasoning": "Hmm"}, "<think>\nHmm", True),
        ({"reasoning": "Hmm", "content": "It"}, "<think>\nHmm\n</think>\n\nIt", False),
        ({"content": "<think>Hmm"}, "<think>Hmm", True),
        ({"content": "Hmm</think>It"}, "<think>\nHmm</think>It", False),
        (turn([("add", {"x": 1})]), f"<think>\n</think>\n\n{CALL}", False),
    ],
)
def test_any_assistant_turn_can_be_continued(tmp_path, message, ending, is_open):
    tokenizer = load(tmp_path, DROPS_THOUGHTS)
    options = {"continue_final_message": True, "add_generation_prompt": False}
    prompt = tokenizer.encode_chat([USER, {"role": "assistant"} | message], options=options)
    assert prompt.text == "<s><|user|>hi<|end|>\n<|bot|>" + ending
    assert tokenizer.thought_after(prompt.token_ids).is_open == is_open


def test_a_template_that_works_only_with_tools_is_accepted(tmp_path):
    jinja = "{% for tool in tools %}{% endfor %}" + template("")
    tokenizer = load(tmp_path, None, chat_template=jinja)
    assert tokenizers.END_OF_TURN in tokenizer.encode_chat([USER], options=OPTIONS).stop_ids
