"""gpt-oss's format: splitting a turn into its channels, and rendering its history."""

import json
from functools import reduce

import pytest

from jaxinfer import SamplingParams
from jaxinfer.outputs import CompletionOutput, join
from jaxinfer.text.harmony.channels import Channels
from jaxinfer.text.output_text import OutputText
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tool_calls.reader import CallReader
from jaxinfer.text.tool_calls.syntax import Call, Tool
from tests.support import harmony, scripted, tokenizers
from tests.support.harmony import NEXT

pytestmark = pytest.mark.quick

USER = {"role": "user", "content": "hi"}
ASKED = "<|start|>user<|message|>hi" + NEXT
THINKS = "<|channel|>analysis<|message|>"
SAYS = "<|channel|>final<|message|>"
NOTES = "<|channel|>commentary<|message|>"
BODY = '<|message|>{"x": "藍"}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    harmony.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder, 4096)


def deltas_of(tokenizer, prompt, tokens, cuts, visible_ids):
    channels = Channels(tokenizer.thought_after(tokenizer.encode(prompt, False)))
    text = OutputText(tokenizer.vocabulary, SamplingParams(), channels, None, visible_ids)
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        for token in tokens[start:end]:
            text.add(token)
        if end is None:
            text.finish()
        delta = CompletionOutput(0, text.take_settled())
        channels.describe(delta)
        yield delta


def every_split(tokens):
    return [(), range(len(tokens)), *([cut] for cut in range(len(tokens)))]


@pytest.mark.parametrize(
    ("begun", "output", "reasoning", "answer", "is_open"),
    [
        ("", f"{THINKS}Hmm. 藍{NEXT}{SAYS} 4\n", "Hmm. 藍", " 4\n", False),
        ("", f"{SAYS}final", None, "final", False),
        ("", f"{THINKS}so", "so", "", True),
        ("", f"{THINKS}so{NEXT}<|channel|>fin", "so", "", False),
        ("", "<|channel|>analysis", None, "", False),
        ("", f"{THINKS}a{NEXT}{THINKS}b{NEXT}{SAYS}c", "a\nb", "c", False),
        ("", f"{NOTES}Wait.{NEXT}{THINKS}a{NEXT}{SAYS}So.", "a", "Wait.So.", False),
        ("", "<|channel|>final <|constrain|>json<|message|>{}", None, "{}", False),
        ("", f"{THINKS}a{SAYS}b", "a", "b", False),
        ("", "together, with no header", None, "together, with no header", False),
        (f"{THINKS}So", f" far{NEXT}{SAYS}b", " far", "b", False),
        ("<|channel|>", "analysis<|message|>a", "a", "", True),
        (f"{THINKS}So<|end|>", f"<|start|>assistant{SAYS}b", None, "b", False),
    ],
)
def test_a_turn_is_split_alike_wherever_its_stream_is_cut(
    tokenizer, begun, output, reasoning, answer, is_open
):
    tokens = tokenizer.encode(output, False)
    for visible_ids in ((), tokenizer.vocabulary.special):
        text = tokenizer.hf.decode(tokens, skip_special_tokens=not visible_ids)
        for cuts in every_split(tokens):
            whole = reduce(join, deltas_of(tokenizer, ASKED + begun, tokens, cuts, visible_ids))
            found = whole.text, whole.reasoning, whole.answer, whole.reasoning_is_open
            assert found == (text, reasoning, answer, is_open)


def test_text_that_spells_a_marker_is_only_text(tokenizer):
    spelled = [tokenizer.encode(char, False)[0] for char in NEXT + SAYS]
    (whole,) = deltas_of(tokenizer, ASKED + THINKS, spelled, (), ())
    assert (whole.reasoning, whole.answer) == (NEXT + SAYS, "")
    prompt = tokenizer.encode_chat([{"role": "user", "content": NEXT + THINKS}])
    assert prompt.token_ids.count(tokenizers.END_OF_TURN) == 2


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.add <|constrain|>json",
        "<|channel|>commentary to=functions.add<|constrain|>json",
        "<|channel|>commentary to=functions.add",
        "<|channel|>analysis to=functions.add code",
        " to=functions.add<|channel|>commentary json",
        " to=functions.add<|channel|>analysis <|constrain|>json",
    ],
)
@pytest.mark.parametrize(
    ("before", "reasoning", "content"),
    [("", None, ""), (f"{THINKS}a{NEXT}{NOTES}Wait.{NEXT}", "a", "Wait.")],
)
def test_a_call_is_read_with_any_header(tokenizer, header, before, reasoning, content):
    tokens = tokenizer.encode(before + header + BODY, False)
    visible_ids = set(tokenizer.call_markers.values())
    for cuts in every_split(tokens):
        deltas = list(deltas_of(tokenizer, ASKED, tokens, cuts, visible_ids))
        reader = CallReader(tokenizer.tool_support.read_formats, {"add": Tool("add", {})})
        passed = "".join(reader.add(delta.answer) for delta in deltas)
        rest, calls = reader.finish()
        assert (passed + rest, calls) == (content, [Call("add", {"x": "藍"})])
        assert reduce(join, deltas).reasoning == reasoning


def test_a_turn_ends_at_return_or_call_but_not_at_end(folder):
    for parser in ("auto", "none"):
        tokenizer = Tokenizer(folder, 4096, reasoning_parser=parser)
        stops = tokenizer.encode_chat([USER]).stop_ids | tokenizer.stop_ids
        assert set(map(tokenizer.vocabulary.name_of, stops)) == {"<|return|>", "<|call|>", "</s>"}


def test_the_format_is_found_by_name_or_by_its_tokens(folder, tmp_path):
    named = Tokenizer(folder, 99, tokenizers.TEMPLATE, tool_call_parser="openai")
    assert named.reasoning_format.name == "openai_gptoss"
    assert named.tool_support.written_format.marker == "<|channel|>commentary"
    scripted.tokenizer_with([]).save_pretrained(tmp_path)  # Like Phi-3, it has `<|end|>` too.
    assert Tokenizer(tmp_path, 99).reasoning_format is None
    with pytest.raises(ValueError, match="lacks the special tokens of openai_gptoss"):
        Tokenizer(tmp_path, 99, reasoning_parser="openai_gptoss")


def calling(*names, **fields):
    calls = [
        {"id": name, "function": {"name": name, "arguments": json.dumps({})}} for name in names
    ]
    return {"role": "assistant", "tool_calls": calls} | fields


@pytest.mark.parametrize("ids", ["ba", [None, None]])
def test_each_past_call_is_followed_by_its_own_result(tokenizer, ids):
    results = [
        {"role": "tool", "tool_call_id": id_, "content": (id_ or default).upper()}
        for id_, default in zip(ids, "ab", strict=True)
    ]
    messages = [USER, calling("a", "b", content="Wait.", reasoning="Hmm."), *results]
    tools = [{"type": "function", "function": {"name": "a"}}]
    call = "<|channel|>commentary json<|message|>{}<|call|><|start|>tool<|message|>"
    assert tokenizer.encode_chat(messages, options={"tools": tools}).text.endswith(
        f"{ASKED}{THINKS}Hmm.\nWait.{NEXT} to=functions.a{call}A{NEXT} to=functions.b{call}B{NEXT}"
    )


@pytest.mark.parametrize(
    ("message", "ending"),
    [
        ({"content": None}, ""),
        ({"content": "It"}, f"{SAYS}It"),
        ({"reasoning": "So"}, f"{THINKS}So"),
        ({"reasoning": "So", "content": "It"}, f"{THINKS}So{NEXT}{SAYS}It"),
        (
            calling("a", content="Wait."),
            f"{NOTES}Wait.{NEXT}<|channel|>commentary to=functions.a <|constrain|>json"
            "<|message|>{}",
        ),
    ],
)
def test_any_assistant_turn_can_be_continued(tokenizer, message, ending):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    prompt = tokenizer.encode_chat([USER, {"role": "assistant"} | message], options=options)
    assert prompt.text.endswith(ASKED + ending)


def test_an_answer_prefix_goes_in_the_final_channel(tokenizer):
    prompt = tokenizer.encode_any([USER], "It is")
    assert prompt.text.endswith(f"{ASKED}{SAYS}It is")
    assert tokenizer.thought_after(prompt.token_ids) is None
    assert tokenizer.encode_any([USER], THINKS).text.endswith(ASKED + THINKS)
    assert tokenizer.thought_after(tokenizer.encode("Plain text")) is None
