"""The table of formats, which serves reading, streaming, forcing and writing calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from jaxinfer.text.harmony.markup import CHANNEL, CONSTRAIN, FINAL, MESSAGE
from jaxinfer.text.tool_calls.gemma_syntax import QUOTE, GemmaCall
from jaxinfer.text.tool_calls.glm_syntax import KeysAndValues
from jaxinfer.text.tool_calls.json_syntax import HarmonyCall, JsonObject, NameThenJson
from jaxinfer.text.tool_calls.python_syntax import PythonCall
from jaxinfer.text.tool_calls.syntax import Call, Syntax
from jaxinfer.text.tool_calls.xml_syntax import XmlParameters


@dataclass(frozen=True)
class CallFormat:
    """The calls of a turn are `begin`, each call between `before` and `after`, and `end`."""

    syntax: Syntax
    begin: str = ""
    before: str = ""
    after: str = ""
    separator: str = ""
    end: str = ""
    optional_markup: str = ""  # The model may write it, though `write` does not.
    ends_turn: bool = False  # Whether a call ends the turn, so that a turn has only one.
    text_header: str = ""  # It precedes whatever the model writes in place of a call.

    @property
    def marker(self) -> str:
        """The text that announces calls. Without one, they count only at the start of an answer."""
        opening = (self.begin or self.before).split()
        return opening[0] if opening and opening[0] != "[" else ""

    @property
    def markup(self) -> str:
        """All of the format's own text, in which its special tokens can be found."""
        return self.write([Call("", {"": 0})] * 2) + self.optional_markup

    def write(self, calls: Iterable[Call]) -> str:
        written = (self.before + self.syntax.write(call) + self.after for call in calls)
        return self.begin + self.separator.join(written) + self.end


def _list(syntax: Syntax, begin: str = "", end: str = "") -> CallFormat:
    return CallFormat(syntax, begin=f"{begin}[", separator=", ", end=f"]{end}")


def _tagged(syntax: Syntax) -> CallFormat:
    return CallFormat(syntax, before="<tool_call>\n", after="\n</tool_call>", separator="\n")


def _harmony(before_recipient: str, after_name: str) -> CallFormat:
    return CallFormat(
        HarmonyCall(after_name + MESSAGE),
        before=f"{before_recipient} to=functions.",
        ends_turn=True,
        text_header=FINAL,
    )


def _deepseek(marker: str) -> str:
    return f"<\uff5c{marker.replace(' ', '▁')}\uff5c>"


# Each family has vLLM's name, and lists the forms that its models write.
FAMILIES: dict[str, tuple[CallFormat, ...]] = {
    "hermes": (_tagged(JsonObject()), _list(JsonObject(), "<tool_call>", "</tool_call>")),
    "qwen3_xml": (_tagged(XmlParameters()),),
    "mistral": (
        _list(JsonObject(), "[TOOL_CALLS] "),
        _list(JsonObject(), "[TOOL_CALLS]"),
        CallFormat(
            NameThenJson("[ARGS]", "[CALL_ID]"), before="[TOOL_CALLS]", optional_markup="[CALL_ID]"
        ),
    ),
    "phi4_mini_json": (
        _list(JsonObject(), "functools"),
        _list(JsonObject(), "<|tool_call|>", "<|/tool_call|>"),
    ),
    "granite": (_list(JsonObject(), "<|tool_call|>"),),
    "deepseek_v3": (
        CallFormat(
            NameThenJson("\n```json\n"),
            begin=_deepseek("tool calls begin"),
            before=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",
            after=f"\n```{_deepseek('tool call end')}",
            separator="\n",
            end=_deepseek("tool calls end"),
        ),
    ),
    "deepseek_v31": (
        CallFormat(
            NameThenJson(_deepseek("tool sep")),
            begin=_deepseek("tool calls begin"),
            before=_deepseek("tool call begin"),
            after=_deepseek("tool call end"),
            end=_deepseek("tool calls end"),
        ),
    ),
    "glm45": (
        CallFormat(KeysAndValues("\n"), before="<tool_call>", after="</tool_call>", separator="\n"),
    ),
    "glm47": (CallFormat(KeysAndValues(""), before="<tool_call>", after="</tool_call>"),),
    "gemma4": (
        CallFormat(
            GemmaCall(), before="<|tool_call>call:", after="<tool_call|>", optional_markup=QUOTE
        ),
    ),
    "openai": (
        _harmony(f"{CHANNEL}commentary", f" {CONSTRAIN}json"),
        _harmony(f"{CHANNEL}analysis", f" {CONSTRAIN}json"),
        _harmony("", f"{CHANNEL}commentary json"),
    ),
    "olmo3": (
        CallFormat(PythonCall(), "<function_calls>", separator="\n", end="</function_calls>"),
    ),
    "pythonic": (
        _list(PythonCall()),
        _list(PythonCall(), "<|python_start|>", "<|python_end|>"),
    ),
    "llama3_json": (
        CallFormat(JsonObject("parameters", needs_arguments=True), separator="; "),
        CallFormat(JsonObject("parameters"), begin="<|python_tag|>", separator="; "),
    ),
    "json": (
        CallFormat(JsonObject(needs_arguments=True), separator="\n"),
        _list(JsonObject(needs_arguments=True)),
    ),
}
ALIASES = {
    "qwen3_coder": "qwen3_xml",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "granite4": "hermes",
}
# These have the markers of an older family, so they count only where a template writes their calls.
LOOKALIKES = (*FAMILIES["deepseek_v31"], *FAMILIES["glm45"], *FAMILIES["glm47"])
# Any model can be made to write this, and it can hold any schema.
PLAIN_JSON = FAMILIES["json"][0]
# Small models fall back on these, whatever their template teaches, so they are always read.
COMMON = (*FAMILIES["hermes"], *FAMILIES["llama3_json"], *FAMILIES["json"])
