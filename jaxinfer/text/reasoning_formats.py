"""The markers that models write around a thought, and which of them a model uses."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from jaxinfer.utils.errors import brief, suggest

_THOUGHT_FOLLOWS = re.compile(r"[\w\n<]|\s*\Z")


@dataclass(frozen=True)
class ReasoningFormat:
    """A marker is text. It may be a special token, an ordinary one, or several."""

    name: str
    start: str
    end: str
    aliases: tuple[str, ...] = ()  # vLLM has a name for each family that writes these markers.

    def opens_thought(self, text: str, index: int) -> bool:
        """Whether the start marker is at `index`, and is not just mentioned in a sentence."""
        if not text.startswith(self.start, index):
            return False
        starts_line = text.endswith("\n", 0, index) or not index
        return starts_line or bool(_THOUGHT_FOLLOWS.match(text, index + len(self.start)))

    def is_part_of_marker(self, token: str) -> bool:
        return token in self.start or token in self.end


FORMATS = (
    ReasoningFormat(
        "think",
        "<think>",
        "</think>",
        aliases=(
            *("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2"),
            *("kimi_k2", "mimo", "minimax_m2", "nemotron_v3", "olmo3", "step3", "step3p5"),
        ),
    ),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"),
    ReasoningFormat("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningFormat("granite", "Here is my thought process:", "Here is my response:"),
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
                if form.start in known or form.end in known:
                    return form
        return None
    if name not in _BY_NAME:
        hint = suggest(name, ["auto", "none", *_BY_NAME])
        raise ValueError(f"reasoning_parser: {brief(name)} is not implemented; {hint}")
    return _BY_NAME[name]
