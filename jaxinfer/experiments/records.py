"""Streams the records of a JSON, JSON Lines, CSV or text file, each with its file and line."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from jaxinfer.text_files import PIECE_CHARACTERS, read_lines, read_pieces
from jaxinfer.validation import brief

MAX_RECORD_CHARACTERS = 64 << 20
MAX_DEPTH = 32
MAX_TITLE_LINES = 20
DELIMITERS = ",;\t|"

Records = Iterator[tuple[str, Any]]

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files have byte-order marks inside


def read_records(path: Path, columns: Collection[str]) -> Records:
    """A table's header is its first line that has one of `columns`."""
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        # One reader for both kinds, since people save lists as .jsonl and lines as .json.
        return _JsonReader(path).records()
    if suffix in (".csv", ".tsv"):
        return _table_records(path, columns)
    if suffix == ".txt":
        lines = enumerate(read_lines(path, MAX_RECORD_CHARACTERS), start=1)
        return ((f"{path}, line {n}", line.rstrip()) for n, line in lines if line.strip())
    raise ValueError(f"{path}: the input must be a .jsonl, .json, .csv, .tsv or .txt file")


def field_name(key: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(key).strip().lower())


def fields_of(where: str, record: dict[Any, Any]) -> dict[str, Any]:
    fields = {field_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise ValueError(f"{where}: two of the keys {brief(list(record))} are the same name")
    return fields


def is_conversation(value: Any) -> bool:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and "role" in item

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _table_records(path: Path, columns: Collection[str]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with closing(read_lines(path, MAX_RECORD_CHARACTERS)) as lines:  # type: ignore[type-var]
        header_line, delimiter, header = _find_header(path, lines, columns)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        while True:
            where = f"{path}, line {header_line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise ValueError(f"{where}: not valid CSV ({error}); check its quotes") from None
            if cells is None:
                return
            named = list(zip(chain(header, [""] * len(cells)), cells, strict=False))
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{where}: {len(cells)} cells under {len(header)} headings; put text that "
                    f"holds {delimiter!r} in quotes"
                )
            record = {name: cell.strip() for name, cell in named if name}
            is_header = all(field_name(cell) == name for name, cell in record.items())
            if any(record.values()) and not is_header:
                yield where, dict.fromkeys(filter(None, header), "") | _with_numeric_id(record)


def _with_numeric_id(record: dict[str, Any]) -> dict[str, Any]:
    is_number = re.fullmatch("0|[1-9][0-9]{0,14}", record.get("id", ""))
    return record | {"id": int(record["id"])} if is_number else record


def _find_header(
    path: Path, lines: Iterator[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    for number, line in islice(filled, MAX_TITLE_LINES + 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [field_name(cell) for cell in cells]
            if any(name in columns for name in header):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise ValueError(f"{path}, line {number}: two columns are called {twice[0]!r}")
                return number, delimiter, header
    wanted = " or ".join(map(repr, columns))
    raise ValueError(f"{path}: no header with a column {wanted} in the first lines")


class _JsonReader:
    """Values one after another. The items of a list count as values, unless they are messages."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_pieces(path)
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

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
        if _is_too_deep(value):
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


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [item for item in level if isinstance(item, list | dict)]
        if not holders:
            return False
        level = [x for item in holders for x in (item.values() if isinstance(item, dict) else item)]
    return True
