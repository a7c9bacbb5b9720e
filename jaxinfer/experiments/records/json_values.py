"""JSON and JSON Lines, a value at a time. People save lists as .jsonl and lines as .json."""

import json
import re
from pathlib import Path
from typing import Any

from jaxinfer.experiments.records.fields import MAX_RECORD_CHARACTERS, Records, is_conversation
from jaxinfer.utils.errors import is_deeper
from jaxinfer.utils.text_files import PIECE_CHARACTERS, read_pieces

MAX_DEPTH = 32

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files have byte-order marks inside


class _AsWritten(float):
    """So that the reference 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class JsonRecords:
    """Values one after another. The items of a list count as values, unless they are messages."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_pieces(path)
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(parse_float=_AsWritten, parse_constant=lambda _: None)

    def records(self) -> Records:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            items = self._items()
            for where, item in items:
                if is_conversation([item]):
                    item = [item, *(message for _, message in items)]
                yield where, item

    def _items(self) -> Records:
        self._advance(self._at + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() != "]":
                raise ValueError(f"{self._where()}: not valid JSON (expecting ',' or ']')")
        self._advance(self._at + 1)

    def _value(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # A fault on the last line read may only be where the reading stopped.
                if "\n" in self._text[error.pos :] or not self._read_more():
                    self._line += self._text[self._at : error.pos].rstrip().count("\n")
                    raise ValueError(f"{self._where()}: not valid JSON ({error.msg})") from None
            except (RecursionError, ValueError):
                raise ValueError(
                    f"{self._where()}: too deeply nested or too long a number"
                ) from None
        where = self._where()
        self._advance(end)
        if is_deeper(value, MAX_DEPTH):
            raise ValueError(f"{where}: too deeply nested; the limit is {MAX_DEPTH} levels")
        return where, value

    def _peek(self) -> str:
        """Skips white space, and returns the next character; none at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long value is parsed only a few times."""
        unread = len(self._text) - self._at
        if unread > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{self._where()}: longer than {MAX_RECORD_CHARACTERS:,} characters")
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= max(unread, PIECE_CHARACTERS):
                break
        if pieces:
            self._text, self._at = self._text[self._at :] + "".join(pieces), 0
        return bool(pieces)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"
