"""Logprobs in the formats of the chat and the completions routes."""

import codecs
from collections.abc import Sequence

from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.outputs import Logprob
from jaxinfer.server.protocol import Json

MIN_LOGPROB = -9999.0  # JSON has no infinity

Entries = dict[int, Logprob]


def chat_entry(llm: BackgroundEngine, token: int, entries: Entries, num_top: int) -> Json:
    """Return one token's entry in a chat choice's `logprobs.content`."""

    def describe(token_id: int) -> Json:
        data = _token_bytes(llm, token_id)
        logprob = _finite_logprob(entries[token_id])
        return {"token": _token_name(llm, token_id), "logprob": logprob, "bytes": list(data)}

    return describe(token) | {"top_logprobs": list(map(describe, _likeliest(entries, num_top)))}


def by_id(rows: Sequence[Entries | None]) -> list[Json | None]:
    """Return logprobs keyed by token id, as in vLLM's `prompt_logprobs`."""

    def describe(entries: Entries) -> Json:
        return {
            str(token_id): vars(entry) | {"logprob": _finite_logprob(entry)}
            for token_id, entry in entries.items()
        }

    return [describe(entries) if entries else None for entries in rows]


class CompletionLogprobs:
    """Collects the `logprobs` of a completion choice, until a chunk takes them."""

    def __init__(self, llm: BackgroundEngine, num_top: int, skip_special_tokens: bool) -> None:
        self._llm = llm
        self._num_top = num_top
        self._skip_special_tokens = skip_special_tokens
        self._special = llm.vocabulary.special if llm.vocabulary else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, float | None, Json | None, int]] = []

    def add_prompt(self, tokens: list[int], rows: Sequence[Entries | None], text: str) -> None:
        """Add an echoed prompt, whose text may lack special tokens or a space that its ids have."""
        for token, entries in zip(tokens, rows, strict=True):
            piece = self._add(token, entries)
            candidates = (piece, piece.removeprefix(" "), "" if token in self._special else piece)
            shown = next(
                (candidate for candidate in candidates if text.startswith(candidate, self._offset)),
                piece,
            )
            self._offset = min(self._offset + len(shown), len(text))
        self._utf8.reset()
        self._offset = len(text)

    def add(self, tokens: list[int], rows: Sequence[Entries]) -> None:
        for token, entries in zip(tokens, rows, strict=True):
            piece = self._add(token, entries)
            if not (self._skip_special_tokens and token in self._special):
                self._offset += len(piece)

    def take(self) -> Json:
        rows = self._rows
        self._rows = []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token: int, entries: Entries | None) -> str:
        name = _token_name(self._llm, token)
        if entries:
            top_logprobs: Json = {}
            for token_id in (*_likeliest(entries, self._num_top), token):
                top_logprobs.setdefault(
                    _token_name(self._llm, token_id), _finite_logprob(entries[token_id])
                )
            self._rows.append((name, _finite_logprob(entries[token]), top_logprobs, self._offset))
        else:
            self._rows.append((name, None, None, self._offset))
        return self._utf8.decode(_token_bytes(self._llm, token))


def _likeliest(entries: Entries, count: int) -> list[int]:
    ranked = sorted(entries, key=lambda token: entries[token].rank)
    return ranked if count == ALL_LOGPROBS else ranked[:count]


def _finite_logprob(entry: Logprob) -> float:
    return max(MIN_LOGPROB, entry.logprob)


def _token_bytes(llm: BackgroundEngine, token: int) -> bytes:
    return llm.vocabulary.bytes_of(token) if llm.vocabulary else b""


def _token_name(llm: BackgroundEngine, token: int) -> str:
    return llm.vocabulary.name_of(token) if llm.vocabulary else f"token_id:{token}"
