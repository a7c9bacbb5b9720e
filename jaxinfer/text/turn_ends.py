"""The tokens that end an assistant's turn, according to a chat template."""

from collections.abc import Mapping

from jaxinfer.text.harmony import markup
from jaxinfer.text.tool_calls.template_probe import WITH_A_TOOL, Render

# A template that has the marker on the left ends turns with the tokens on the right. What it writes
# after an answer would not show them all.
_BY_MARKER = {
    # Harmony's `<|end|>` follows a past answer, but it also ends a thought, so it must not stop.
    markup.CHANNEL: (markup.RETURN, markup.CALL),
    # Gemma 4 waits for a tool's result inside its own turn.
    "<|tool_response>": ("<turn|>", "<|tool_response>"),
    # GLM has no closing token, and names the next speaker instead.
    "<|observation|>": ("<|user|>", "<|observation|>"),
}


def find_turn_ends(source: str, render: Render, added: Mapping[int, str]) -> frozenset[int]:
    """`source` is the template's text, and `added` has the tokenizer's added tokens."""
    ids = {content: token for token, content in added.items() if content.strip()}
    for marker, ends in _BY_MARKER.items():
        if marker in source and ids.keys() >= set(ends):
            return frozenset(ids[end] for end in ends)
    after = _after_an_answer(render)
    longest = max(filter(after.startswith, ids), key=len, default=None)
    return frozenset([ids[longest]] if longest else [])


def _after_an_answer(render: Render) -> str:
    answer = "jaxinfer0answer"
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
    options = {"add_generation_prompt": False}
    text = render(chat, options) or render(chat, options | WITH_A_TOOL)
    return text.partition(answer)[2].lstrip()
