"""The markers that models write around a thought, and which of them a model uses."""

import re
from collections.abc import Collection, Container
from dataclasses import dataclass

from jaxinfer.text.harmony import markup
from jaxinfer.utils.errors import brief, suggest

_THOUGHT_FOLLOWS = re.compile(r"[\w\n<]|\s*\Z")


@dataclass(frozen=True)
class ReasoningFormat:
    """A marker is text. It may be a special token, an ordinary one, or several."""

    name: str
    start: str
    end: str
    aliases: tuple[str, ...] = ()  # vLLM has a name for each family that writes these markers.
    answer_header: str = ""  # What the model writes before an answer, even without a thought.
    # Whether the end marker starts a line. After a forced one that does not, SmolLM3 thinks anew.
    ends_on_own_line: bool = False

    def is_used_by(self, known: Container[str]) -> bool:
        """Takes a template's source, or a tokenizer's added tokens."""
        return self.start in known or self.end in known

    def effort(self, level: str) -> str:
        """Returns the model's own word for a `reasoning_effort`."""
        return level

    def begin_answer(self, prompt: str, prefix: str) -> str:
        """Returns a prompt for the model to go on from `prefix`."""
        return prompt + prefix

    def continue_turn(self, prompt: str, thought: str, content: str, calls: str) -> str:
        """Writes an unfinished turn as the model did, after the prompt that asks for it."""
        content = "\n".join(filter(None, [content, calls]))
        if thought:
            ending = f"\n{self.end}\n\n{content}" if content else ""
            content = f"{self.start}\n{thought}{ending}"
        opening = re.search(rf"{re.escape(self.start)}\s*({re.escape(self.end)}\s*)?\Z", prompt)
        if opening and content.lstrip().startswith(self.start):
            return prompt[: opening.start()] + content
        if opening and not opening[1] and content and self.end not in content:
            return f"{prompt}{self.end}\n\n{content}"  # It is an answer, and not the thought.
        return prompt + content

    def opens_thought(self, text: str, index: int) -> bool:
        """Whether the start marker is at `index`, and is not just mentioned in a sentence."""
        if not text.startswith(self.start, index):
            return False
        starts_line = text.endswith("\n", 0, index) or not index
        return starts_line or bool(_THOUGHT_FOLLOWS.match(text, index + len(self.start)))

    def is_part_of_marker(self, token: str) -> bool:
        return token in self.start or token in self.end


class HarmonyFormat(ReasoningFormat):
    """The thought, the answer and a call are each a message with a header of its own."""

    def is_used_by(self, known: Container[str]) -> bool:
        return all(marker in known for marker in (markup.START, markup.CHANNEL, markup.MESSAGE))

    def effort(self, level: str) -> str:
        return {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(level, level)

    def begin_answer(self, prompt: str, prefix: str) -> str:
        needs_header = prompt.endswith(markup.ROLE) and prefix and markup.CHANNEL not in prefix
        return prompt + (self.answer_header if needs_header else "") + prefix

    def continue_turn(self, prompt: str, thought: str, content: str, calls: str) -> str:
        if content and markup.CHANNEL not in content:
            content = (markup.COMMENTARY + markup.MESSAGE if calls else markup.FINAL) + content
        messages = [thought and self.start + thought, content, calls]
        return prompt + (self.end + markup.ROLE).join(filter(None, messages))

    def is_part_of_marker(self, token: str) -> bool:
        return token in (markup.START, markup.CONSTRAIN) or super().is_part_of_marker(token)


HARMONY = HarmonyFormat("openai_gptoss", markup.ANALYSIS, markup.END, answer_header=markup.FINAL)
FORMATS = (
    ReasoningFormat(
        "think",
        "<think>",
        "</think>",
        aliases=(
            *("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2"),
            *("kimi_k2", "mimo", "minimax_m2", "nemotron_v3", "olmo3", "step3", "step3p5"),
        ),
        ends_on_own_line=True,
    ),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningFormat("granite", "Here is my thought process:", "Here is my response:"),
    HARMONY,
)
_BY_NAME = {name: form for form in FORMATS for name in (form.name, *form.aliases)}


def find_reasoning_format(
    name: str, template_source: str, added_tokens: Collection[str]
) -> ReasoningFormat | None:
    """Returns the format of that name. For "auto", the template outranks the tokenizer.

    A model may have the markers and never write them. An output without a thought is all answer.
    """
    if name == "none":
        return None
    if name == "auto":
        for known in (template_source, added_tokens):
            for form in FORMATS:
                if form.is_used_by(known) and _can_write(form, added_tokens):
                    return form
        return None
    if name not in _BY_NAME:
        hint = suggest(name, ["auto", "none", *_BY_NAME])
        raise ValueError(f"reasoning_parser: {brief(name)} is not implemented; {hint}")
    if not _can_write(_BY_NAME[name], added_tokens):
        raise ValueError(f"reasoning_parser: the tokenizer lacks the special tokens of {name}")
    return _BY_NAME[name]


def _can_write(form: ReasoningFormat, added_tokens: Collection[str]) -> bool:
    """Other formats' markers may be spelled in several tokens, but not Harmony's."""
    return form is not HARMONY or form.is_used_by(added_tokens)
