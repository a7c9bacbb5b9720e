"""The special tokens that calls are written with."""

from collections.abc import Iterable

from jaxinfer.text.reasoning_formats import ReasoningFormat
from jaxinfer.text.tool_calls.formats import CallFormat
from jaxinfer.text.vocabulary import Vocabulary


def marker_ids(
    formats: Iterable[CallFormat], reasoning: ReasoningFormat | None, vocabulary: Vocabulary
) -> dict[str, int]:
    """The reader needs these in the text, and a grammar names them by their ids."""
    markup = "\n".join(form.markup for form in formats)
    if reasoning:
        markup += reasoning.start + reasoning.end
    tokens = {vocabulary.added.get(token, ""): token for token in vocabulary.markers}
    return {text: token for text, token in tokens.items() if text.strip() and text in markup}
