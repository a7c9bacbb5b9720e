"""Log probabilities in the forms of the two routes."""

import codecs
from collections.abc import Sequence

from jaxinfer.async_llm import AsyncLLM
from jaxinfer.outputs import Logprob
from jaxinfer.server.protocol import Json

LOWEST = -9999.0  # JSON has no infinity

Entries = dict[int, Logprob]


def chat_entry(llm: AsyncLLM, token: int, entries: Entries, top: int) -> Json:
    def describe(own: int) -> Json:
        data, logprob = _bytes(llm, own), _finite(entries[own])
        return {"token": _name(llm, own), "logprob": logprob, "bytes": list(data)}

    return describe(token) | {"top_logprobs": list(map(describe, _likeliest(entries, top)))}


def by_id(rows: Sequence[Entries | None]) -> list[Json | None]:
    """vLLM's `prompt_logprobs`."""

    def describe(entries: Entries) -> Json:
        return {str(id_): vars(own) | {"logprob": _finite(own)} for id_, own in entries.items()}

    return [describe(entries) if entries else None for entries in rows]


class Columns:
    """A completion's, gathered until they are taken."""

    def __init__(self, llm: AsyncLLM, top: int, skips_special: bool) -> None:
        self._llm, self._top, self._skips_special = llm, top, skips_special
        self._special = llm.vocabulary.special if llm.vocabulary else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, Json | None, int]] = []

    def add_prompt(self, tokens: list[int], rows: Sequence[Entries | None], text: str) -> None:
        """A tokenizer may have added special tokens or a space, which the text lacks."""
        for token, entries in zip(tokens, rows, strict=True):
            piece = self._add(token, entries)
            forms = (piece, piece.removeprefix(" "), "" if token in self._special else piece)
            shown = next((own for own in forms if text.startswith(own, self._offset)), piece)
            self._offset = min(self._offset + len(shown), len(text))
        self._utf8.reset()
        self._offset = len(text)

    def add(self, tokens: list[int], rows: Sequence[Entries]) -> None:
        for token, entries in zip(tokens, rows, strict=True):
            piece = self._add(token, entries)
            self._offset += 0 if self._skips_special and token in self._special else len(piece)

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token: int, entries: Entries | None) -> str:
        name = _name(self._llm, token)
        if entries:
            top: Json = {}
            for own in (*_likeliest(entries, self._top), token):
                top.setdefault(_name(self._llm, own), _finite(entries[own]))
            self._rows.append((name, _finite(entries[token]), top, self._offset))
        else:
            self._rows.append((name, None, None, self._offset))
        return self._utf8.decode(_bytes(self._llm, token))


def _likeliest(entries: Entries, count: int) -> list[int]:
    return sorted(entries, key=lambda token: entries[token].rank)[:count]


def _finite(entry: Logprob) -> float:
    return max(LOWEST, entry.logprob)


def _bytes(llm: AsyncLLM, token: int) -> bytes:
    return llm.vocabulary.bytes_of(token) if llm.vocabulary else b""


def _name(llm: AsyncLLM, token: int) -> str:
    return llm.vocabulary.name_of(token) if llm.vocabulary else f"token_id:{token}"
