"""Whether a prompt leaves a thought open, as the templates of QwQ and DeepSeek-R1 do."""

import re
from collections.abc import Container
from itertools import takewhile
from typing import NamedTuple

from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.vocabulary import Vocabulary


class PromptThought(NamedTuple):
    """What a prompt leaves for its output, if that can still hold a thought."""

    form: ReasoningFormat
    is_open: bool = False
    num_tokens: int = 0  # Of the open thought, which count against the budget.
    has_text: bool = False  # Whether the output goes on from words of the open thought.


def read_prompt_thought(
    form: ReasoningFormat, token_ids: list[int], vocabulary: Vocabulary, control_ids: Container[int]
) -> PromptThought | None:
    """Returns None if the prompt ends with a closed thought, as it does with thinking turned off.

    Only the text after the last control token counts, since a message may mention a marker.
    """
    last_turn = list(takewhile(lambda token: token not in control_ids, reversed(token_ids)))
    pieces = list(map(vocabulary.bytes_of, reversed(last_turn)))
    text = b"".join(pieces).decode(errors="surrogateescape")
    if text.rstrip().endswith(form.end):
        return None
    text = text.rpartition(form.end)[2]
    markers = re.finditer(re.escape(form.start), text)
    start = next((found for found in markers if form.opens_thought(text, found.start())), None)
    if not start:
        return PromptThought(form)
    num_tokens = 0
    thought = text[start.end() :]
    num_bytes = len(thought.encode(errors="surrogateescape"))
    while num_bytes > 0:
        num_tokens += 1
        num_bytes -= len(pieces[-num_tokens])
    return PromptThought(form, True, num_tokens, has_text=bool(thought.strip()))
