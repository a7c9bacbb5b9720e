"""What a chat template does with tools, found by rendering a few made-up conversations."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from jaxinfer.text.messages import REASONING_KEYS
from jaxinfer.text.tool_calls.formats import (
    ALIASES,
    COMMON,
    FAMILIES,
    LOOKALIKES,
    PLAIN_JSON,
    CallFormat,
)
from jaxinfer.text.tool_calls.reader import CallReader
from jaxinfer.text.tool_calls.syntax import Call, Json, Tool
from jaxinfer.text.tool_calls.values import as_json
from jaxinfer.utils.errors import brief, suggest

# It takes messages and the template's variables, and returns "" if the template fails.
Render = Callable[[list[Json], Json], str]
# With no more words than this around the tools, a template lists them and teaches no format.
MAX_WORDS_OF_A_HEADING = 8

_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "a"}},
    "required": ["x"],
}
_TOOL = Tool("jaxinfer0tool", _PARAMETERS)
_FUNCTION = {"name": _TOOL.name, "description": "a", "parameters": _PARAMETERS}
WITH_A_TOOL = {"tools": [{"type": "function", "function": _FUNCTION}]}
_BARE_FUNCTION = {"name": _TOOL.name, "parameters": _PARAMETERS}
_WITH_A_BARE_TOOL = {"tools": [{"type": "function", "function": _BARE_FUNCTION}]}
_CALLS = [Call(_TOOL.name, {"x": f"jaxinfer{number}value"}) for number in range(2)]
_USER = {"role": "user", "content": "a"}
_ANSWER = "jaxinfer0answer"
_RESULT = {
    "role": "tool",
    "tool_call_id": "a" * 9,
    "name": _TOOL.name,
    "content": "jaxinfer0result",
}


# A template takes a call's arguments either as a mapping or as JSON text.
ArgumentForm = Literal["mapping", "text"]


@dataclass(frozen=True)
class ToolSupport:
    shows_tools: bool
    # The first is the one to write and to force. There are none if the format is unknown.
    own_formats: tuple[CallFormat, ...]
    argument_form: ArgumentForm | None = "mapping"  # None if it leaves out past calls.
    writes_calls_beside_text: bool = True
    writes_several_calls: bool = True
    shows_results: bool = True
    # Whether text beside calls can follow a thought, and still come before the calls' results.
    writes_text_before_results: bool = True
    needs_descriptions: bool = False

    @property
    def written_format(self) -> CallFormat:
        if not self.own_formats:
            return PLAIN_JSON
        # Harmony's template writes a call's header in another order than the model does.
        is_harmony = self.own_formats[0] in FAMILIES["openai"]
        return FAMILIES["openai"][0] if is_harmony else self.own_formats[0]

    @property
    def read_formats(self) -> tuple[CallFormat, ...]:
        return tuple(dict.fromkeys((*self.own_formats, *COMMON)))


def family_named(parser: str) -> str | None:
    """Returns the family that a `tool_call_parser` stands for, or None for "auto"."""
    family = ALIASES.get(parser, parser)
    if parser != "auto" and family not in FAMILIES:
        hint = suggest(parser, ["auto", *FAMILIES, *ALIASES])
        raise ValueError(f"tool_call_parser: {brief(parser)} is not implemented; {hint}")
    return None if parser == "auto" else family


def probe_template(render: Render, clues: str, family: str | None) -> ToolSupport:
    """`clues` is the template's source and the tokenizer's added tokens."""
    with_tools = render([_USER], WITH_A_TOOL)
    if not with_tools:
        # It rejects this conversation and may well take others, so it gets those as they are.
        formats = FAMILIES[family] if family else _announced_in(clues)
        return ToolSupport(shows_tools=True, own_formats=formats)
    form = _find_argument_form(render)
    turn = _assistant_turn(form, _CALLS[:1]) if form else {"role": "assistant", "content": _ANSWER}

    def writes(calls: list[Call], content: str = "") -> bool:
        text = _render_turn(render, _assistant_turn(form, calls, content)) if form else ""
        return all(call.arguments["x"] in text for call in calls)

    written = _written_call(render, turn) if form else None
    instructions = _instructions(with_tools, render([_USER], {}))
    formats = _find_formats(written, instructions, clues)
    if family and not set(formats) & set(FAMILIES[family]):
        formats = FAMILIES[family]
    return ToolSupport(
        shows_tools=_TOOL.name in with_tools,
        own_formats=formats,
        argument_form=form,
        writes_calls_beside_text=writes(_CALLS[:1], content=_ANSWER),
        writes_several_calls=writes(_CALLS),
        shows_results=_RESULT["content"] in render([_USER, turn, _RESULT], WITH_A_TOOL),
        writes_text_before_results=not form or _writes_text_before_results(render, form),
        needs_descriptions=not render([_USER], _WITH_A_BARE_TOOL),
    )


def _writes_text_before_results(render: Render, form: ArgumentForm) -> bool:
    """gpt-oss's template refuses text beside a thought, and Gemma 4's puts it after the result."""
    turn = _assistant_turn(form, _CALLS[:1], _ANSWER)
    if not render([_USER, turn, _RESULT], WITH_A_TOOL):
        return True  # It fails for another reason, which the other probes deal with.
    text = render([_USER, turn | dict.fromkeys(REASONING_KEYS, "a"), _RESULT], WITH_A_TOOL)
    return bool(text) and _ANSWER not in text.partition(_RESULT["content"])[2]


def _assistant_turn(form: ArgumentForm, calls: list[Call], content: str = "") -> Json:
    tool_calls = [
        {
            "id": _RESULT["tool_call_id"],
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": as_json(call.arguments) if form == "text" else call.arguments,
            },
        }
        for call in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def _render_turn(render: Render, turn: Json) -> str:
    """Some templates treat the last turn apart, so another follows it."""
    return render([_USER, turn, _RESULT], WITH_A_TOOL) or render([_USER, turn, _USER], WITH_A_TOOL)


def _find_argument_form(render: Render) -> ArgumentForm | None:
    """The best form comes out as a call that can be read, and then as proper JSON.

    The other may be escaped, printed as Python, or put inside a second pair of braces.
    """
    arguments = _CALLS[0].arguments
    forms: tuple[ArgumentForm, ...] = "mapping", "text"
    texts = {form: _render_turn(render, _assistant_turn(form, _CALLS[:1])) for form in forms}
    shown = [form for form in forms if arguments["x"] in texts[form]]

    def quality(form: ArgumentForm) -> tuple[bool, bool]:
        written = _written_call(render, _assistant_turn(form, _CALLS[:1]))
        return bool(_families_reading(written)), as_json(arguments) in texts[form]

    return max(shown, key=quality, default=None)


def _written_call(render: Render, turn: Json) -> str:
    """Returns what the template writes for the turn, from where a plain answer would start."""
    options = WITH_A_TOOL | {"add_generation_prompt": False}
    text = render([_USER, turn], options)
    plain = render([_USER, {"role": "assistant", "content": _ANSWER}], options)
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(text, plain, strict=False))
    shared = "".join(char for char, _ in pairs)
    # The two may also share the first characters of different markers.
    start = max(map(shared.rfind, " \n>]:")) + 1
    prompt = render([_USER], WITH_A_TOOL)
    return text[max(start, len(prompt) if shared.startswith(prompt) else 0) :]


def _instructions(with_tools: str, without: str) -> str:
    """Returns the words that tools add to a prompt, apart from the tools themselves."""
    known = set(re.findall(r"\w+", without + as_json(WITH_A_TOOL)))
    return " ".join(word for word in with_tools.split() if set(re.findall(r"\w+", word)) - known)


def _find_formats(written: str | None, instructions: str, clues: str) -> tuple[CallFormat, ...]:
    """What a template writes outranks what it teaches, and that outranks any other clue."""
    if written is None:
        only_lists_tools = len(instructions.split()) <= MAX_WORDS_OF_A_HEADING
        asks_for_json = re.search(r"""\b(?:arguments|parameters)\\?["']\s*:""", instructions)
        plain = FAMILIES["json"] if only_lists_tools or asks_for_json else ()
        return _announced_in(instructions) or _announced_in(clues) or plain
    candidates = _families_reading(written)
    # Reading is loose, so the format that would write the very same opening is the best.
    found = min(candidates, key=lambda formats: _opening(formats[0]) not in written, default=())
    if found and not found[0].marker:
        # Phi-4-mini's template writes bare JSON, though it teaches a marker.
        return _announced_in(instructions) or found
    return found


def _families_reading(written: str) -> list[tuple[CallFormat, ...]]:
    return [formats for formats in _each_first() if _reads_back(formats[0], written)]


def _opening(form: CallFormat) -> str:
    return form.write(_CALLS[:1]).partition(_CALLS[0].arguments["x"])[0]


def _each_first() -> Iterator[tuple[CallFormat, ...]]:
    """Yields each family once for each of its formats, with that format in front."""
    for family in FAMILIES.values():
        for first in family:
            yield first, *(form for form in family if form is not first)


def _announced_in(text: str) -> tuple[CallFormat, ...]:
    """Of formats that share a marker, the text must have all that stands around the call."""
    candidates = [formats for formats in _each_first() if _has_marker_of(formats[0], text)]

    def evidence(formats: tuple[CallFormat, ...]) -> tuple[bool, bool]:
        words = _opening(formats[0]).partition(_TOOL.name)[0].split()
        return all(word in text for word in words), formats[0].end.lstrip("]") in text

    return max(candidates, key=evidence, default=())


def _has_marker_of(form: CallFormat, text: str) -> bool:
    """A tag counts without the bracket that follows it in a call."""
    marker = form.marker.replace(">[", ">")
    return bool(marker) and marker in text and form not in LOOKALIKES


def _reads_back(form: CallFormat, written: str) -> bool:
    reader = CallReader([form], {_TOOL.name: _TOOL})
    return not reader.add(written) and reader.finish()[1] == _CALLS[:1]
