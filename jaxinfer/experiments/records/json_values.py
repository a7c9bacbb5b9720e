"""Streams JSON and JSON Lines a value at a time, with the line on which each value starts.

One reader serves both, because people save arrays as .jsonl and lines as .json. The standard
library parses every value, and this module only walks from one value to the next.
"""

import json
import re
from pathlib import Path
from typing import Any

from jaxinfer.experiments.records.fields import MAX_RECORD_CHARACTERS, Records, is_conversation
from jaxinfer.utils.errors import is_deeper
from jaxinfer.utils.text_files import PIECE_CHARACTERS, read_pieces

MAX_DEPTH = 32

# Files that were joined with `cat` have byte-order marks between their values.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


class _AsWritten(float):
    """A number that prints as it was written, so that the reference 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class JsonRecords:
    """Each top-level value is a record. So is each item of an array, unless the array is a chat."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = read_pieces(path, PIECE_CHARACTERS)
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1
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
        self._advance(self._position + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self._position + 1)
            elif self._peek() != "]":
                raise ValueError(f"{self._where()}: not valid JSON (expecting ',' or ']')")
        self._advance(self._position + 1)

    def _value(self) -> tuple[str, Any]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                # An error on the buffer's last line may only mean that the value is cut off there.
                if "\n" in self._buffer[error.pos :] or not self._read_more():
                    self._line += self._buffer[self._position : error.pos].rstrip().count("\n")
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
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long value is parsed only a few times."""
        unread = len(self._buffer) - self._position
        if unread > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{self._where()}: longer than {MAX_RECORD_CHARACTERS:,} characters")
        pieces = []
        size = 0
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= max(unread, PIECE_CHARACTERS):
                break
        if pieces:
            self._buffer = self._buffer[self._position :] + "".join(pieces)
            self._position = 0
        return bool(pieces)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._position, to)
        self._position = to

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"
