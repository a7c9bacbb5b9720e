"""Where in a Harmony turn a prompt ends."""

from typing import NamedTuple

from jaxinfer.text.harmony.markup import MESSAGE, MESSAGE_ENDS, START, Part, body_after
from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.vocabulary import Vocabulary


class PromptChannel(NamedTuple):
    """The message that an output goes on with. It stands in for a `PromptThought`."""

    form: ReasoningFormat
    part: Part = Part.HEADER
    header: str = ""  # So far, if the prompt ends inside it.
    num_tokens: int = 0  # Of an open thought, which count against the budget.

    @property
    def is_open(self) -> bool:
        return self.part is Part.THOUGHT


def read_prompt_channel(
    form: ReasoningFormat, token_ids: list[int], vocabulary: Vocabulary
) -> PromptChannel | None:
    """Returns None if the output is all answer: after plain text, or inside a final message.

    Only real special tokens count, since a message may spell one.
    """
    body_start = None
    for index in reversed(range(len(token_ids))):
        marker = vocabulary.added.get(token_ids[index])
        if marker == MESSAGE:
            body_start = index + 1
        elif marker == START or marker in MESSAGE_ENDS:
            break
    else:
        return None
    header_ids = token_ids[index + (marker != START) : body_start]
    header = b"".join(map(vocabulary.bytes_of, header_ids)).decode(errors="replace")
    if body_start is None:
        is_in_header = marker == START or not header.strip()
        return PromptChannel(form, header=header.lstrip()) if is_in_header else None
    part = body_after(header)
    if part is Part.FINAL:
        return None
    num_tokens = len(token_ids) - body_start if part is Part.THOUGHT else 0
    return PromptChannel(form, part, num_tokens=num_tokens)
