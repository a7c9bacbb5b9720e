"""What sets one family's text apart: its thought, the end of its turn, and its tools."""

import pytest

from jaxinfer import SamplingParams
from jaxinfer.outputs import CompletionOutput
from jaxinfer.text.grammar import Grammars
from jaxinfer.text.output_text import OutputText
from jaxinfer.text.thought import Thought
from jaxinfer.text.tool_calls.forcing import ForcedCalls
from jaxinfer.text.tool_calls.formats import FAMILIES
from jaxinfer.text.tool_calls.syntax import Call, Tool
from tests.support import tokenizers
from tests.support.tool_templates import TEMPLATES
from tests.text.test_tool_calls import USER, every_split, load, read, turn

pytestmark = pytest.mark.quick

GEMMA_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_response>"]
# A call's result comes inside the model's turn, before the turn's text.
GEMMA = (
    "{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}\n"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}<|tool_response>"
    "{{ messages[-1].content }}{% endfor %}{{ m.content }}<turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
GLM = (
    "{% for m in messages %}{{ '<|observation|>' if m.role == 'tool' else '<|' ~ m.role ~ '|>' }}"
    "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
GLM_OPENING = "<tool_call>add<arg_key>x</arg_key><arg_value>"
MINISTRAL = tokenizers.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for chunk in m.content %}"
    "{{ chunk.text if chunk.type == 'text' else '[THINK]' + chunk.thinking + '[/THINK]' }}"
    "{% endfor %}{% endif %}",
)
GRANITE = "Write 'Here is my thought process:' and 'Here is my response:'." + tokenizers.TEMPLATE


@pytest.mark.parametrize(
    ("jinja", "special", "output"),
    [
        (GEMMA, GEMMA_TOKENS, "<|channel>thought\nHmm.\n<channel|>Four."),
        (GRANITE, [], "Here is my thought process:\nHmm.\n\nHere is my response:\n\nFour."),
    ],
    ids=["gemma4", "granite"],
)
def test_markers_of_several_tokens_are_found_and_split(tmp_path, jinja, special, output):
    tokenizer = load(tmp_path, jinja, special)
    prompt = tokenizer.encode_chat([USER], options={"enable_thinking": True})
    thought = Thought(tokenizer.thought_after(prompt.token_ids), has_gap=True)
    text = OutputText(tokenizer.vocabulary, SamplingParams(), thought)
    deltas = []
    for token in tokenizer.encode(output, False):
        text.add(token)
        deltas.append(CompletionOutput(0, text.take_settled()))
        thought.describe(deltas[-1])
    assert "".join(delta.reasoning or "" for delta in deltas) == "Hmm."
    assert "".join(delta.answer for delta in deltas) == "Four."


def test_gemma_4_does_not_think_unless_it_is_asked_to(tmp_path):
    tokenizer = load(tmp_path, GEMMA, GEMMA_TOKENS)
    assert tokenizer.thought_after(tokenizer.encode_chat([USER]).token_ids) is None


def test_a_past_thought_is_a_chunk_of_the_content_only_where_the_template_wants_that(tmp_path):
    messages = [USER, {"role": "assistant", "reasoning": "Hmm.", "content": "Four."}, USER]
    tokenizer = load(tmp_path, MINISTRAL, ["[THINK]", "[/THINK]"])
    assert "<|bot|>[THINK]Hmm.[/THINK]Four.<|end|>" in tokenizer.encode_chat(messages).text
    assert "<|bot|>Four.<|end|>" in tokenizer.encode_chat(messages, tokenizers.TEMPLATE).text


def test_text_beside_a_call_never_lands_after_its_result(tmp_path):
    messages = [USER, turn([("add", {})], "Wait."), {"role": "tool", "content": "2"}]
    text = load(tmp_path, GEMMA, GEMMA_TOKENS).encode_chat(messages).text
    assert "thought\nWait.\n<channel|>" in text and "<|tool_response>2<turn|>" in text


@pytest.mark.parametrize(
    ("jinja", "special", "ends"),
    [
        (GEMMA, GEMMA_TOKENS, {"<turn|>", "<|tool_response>"}),
        (GLM, ["<|assistant|>", "<|observation|>"], {"<|user|>", "<|observation|>"}),
    ],
    ids=["gemma4", "glm"],
)
def test_a_turn_also_ends_where_a_tools_result_would_begin(tmp_path, jinja, special, ends):
    tokenizer = load(tmp_path, jinja, special)
    assert set(map(tokenizer.vocabulary.name_of, tokenizer.end_of_turn())) == ends


@pytest.mark.parametrize(
    ("tokens", "written"),
    [
        (["<|tool_call|>"], FAMILIES["granite"][0]),
        (["<|tool_call|>", "<|/tool_call|>"], FAMILIES["phi4_mini_json"][1]),
        (["<tool_call>"], FAMILIES["hermes"][0]),
        (TEMPLATES["deepseek"][1], FAMILIES["deepseek_v3"][0]),
    ],
)
def test_a_template_that_writes_no_calls_gets_the_format_of_its_tokens(tmp_path, tokens, written):
    jinja = tokenizers.TEMPLATE + "{# " + "".join(tokens[:2]) + " #}"
    assert load(tmp_path, jinja, tokens).tool_support.written_format == written


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ('<|tool_call>call:add{ x : [{a b:null, <|"|>c<|"|>:"d"}]}', [{"a b": None, "c": "d"}]),
        ('<|tool_call>call:add{x:<|"|>cut short}<tool_call|>', None),
        ("<|tool_call>call:add{x:bare}<tool_call|>", None),
        (f"{GLM_OPENING}</arg_value>.</arg_value></tool_call>", "</arg_value>."),
        (f"{GLM_OPENING}1</arg_value>", None),
        ("<tool_call>add is the tool to use.", None),
    ],
)
def test_only_whole_calls_of_gemma_4_and_glm_are_read(text, x):
    expected = (text, []) if x is None else ("", [Call("add", {"x": x})])
    for cuts in every_split(text):
        assert read([*FAMILIES["gemma4"], *FAMILIES["glm47"]], text, cuts) == expected


def test_a_forced_string_cannot_spell_the_token_that_ends_it(tmp_path):
    tokenizer = load(tmp_path, *TEMPLATES["gemma 4"])
    tool = Tool("add", {"properties": {"x": {"type": "string"}}})
    source = ForcedCalls([tool], False).grammar(FAMILIES["gemma4"][0], tokenizer.call_markers)
    grammar = Grammars(tokenizer.hf, len(tokenizer.hf)).start(source, frozenset()).copy()
    for token in tokenizer.encode('<|tool_call>call:add{x:<|"|><|"|', False):
        grammar.add(token)
    allowed = [grammar.allows(*tokenizer.encode(text, False)) for text in ("a", '<|"|>', ">")]
    assert allowed == [True, True, False]
