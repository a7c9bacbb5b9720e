"""Control tokens: the added tokens that structure a conversation, such as `<|im_start|>`.

The text of a message must never become one of them, or a user could forge a turn.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from jaxinfer.text.literal_encoder import LiteralEncoder

_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Templates build these from a message's role, so their source may never spell them out.
_TURN_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>|\W+(system|user|assistant|tool)\W+", re.I)
# These only shape the model's own answer, so they cannot forge a turn. Prompts name them to ask for
# that shape, and the model has seen them there as tokens.
_ANSWER_MARKER = re.compile(r"</?(think|tool_call)>")


class ControlTokens:
    """The special tokens, and the markers of one chat template that are not flagged special.

    `<tool_response>` is such a marker for Qwen. Gemma's `<table>` and runs of spaces are also
    added tokens, but they are ordinary text.
    """

    def __init__(self, tokenizer: Any, special_ids: set[int], template_source: str) -> None:
        self._backend = tokenizer.backend_tokenizer
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.content.strip()
            and (token_id in special_ids or _is_marker(token.content, template_source))
        }
        # The unknown token is allowed, since any text may have a character that the vocabulary
        # lacks.
        self._forbidden_ids = frozenset(self.ids.values()) - {tokenizer.unk_token_id}
        self.pattern = re.compile(_trie_regex(self.ids) or "(?!)")
        # This finds every character that could start or end a token, even beside other text.
        edges = {char for token in self.ids for char in (token[0], token[-1])}
        brackets = [re.escape(char) for char in sorted(edges) if re.match(r"[^\w\s]", char)]
        self.edge_pattern = re.compile("|".join([*brackets, f"(?={self.pattern.pattern})(?s:.)"]))
        self._template_source = template_source
        self._names = {_without_brackets(token) for token in self.ids} - {""}
        self._all_spellings = "\n".join(self.ids)

    def is_name(self, text: str) -> bool:
        """Whether a template could make a control token of `text`, as `'<' ~ key ~ '>'` would.

        A word that the template looks up or compares with does not count, since the template must
        see such words unmasked.
        """
        text = text.strip()
        if _without_brackets(text) not in self._names or text not in self._all_spellings:
            return False
        return not re.search(rf"""['".]{re.escape(text)}\b""", self._template_source)

    def only_has(self, token_ids: list[int], allowed: list[int]) -> bool:
        """Whether no control token occurs more often in `token_ids` than in `allowed`."""
        found = Counter(token_id for token_id in token_ids if token_id in self._forbidden_ids)
        return found <= Counter(allowed)

    @cached_property
    def literal_encoder(self) -> LiteralEncoder:
        return LiteralEncoder(self._backend, set(self.ids), self._forbidden_ids)


def _is_marker(token: str, template_source: str) -> bool:
    if _ANSWER_MARKER.fullmatch(token):
        return False
    is_in_template = bool(_BRACKETED.fullmatch(token)) and token in template_source
    return is_in_template or bool(_TURN_MARKER.fullmatch(token))


def _without_brackets(text: str) -> str:
    inside = re.search(r"(?s)\w(.*\w)?", text)
    return inside[0] if inside else ""


def _trie_regex(words: Iterable[str]) -> str:
    """Return a regex for the longest of the words. It is a trie, since there can be thousands."""
    words = sorted(words)
    branches = [
        re.escape(first) + _trie_regex(word[1:] for word in group)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if branches and "" in words:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
