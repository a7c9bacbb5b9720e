"""Reading text as people save it: UTF-8, with or without a byte-order mark, or UTF-16 with one."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.utils.errors import similar_path

PIECE_CHARACTERS = 1 << 20
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_TEXT = re.compile("[\ud800-\udfff]")


def has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, *_UTF16_MARKS))


def read_text(path: Path, max_bytes: int = 64 << 20) -> str:
    pieces, size = [], path.stat().st_size if path.is_file() else 0
    characters = 0  # a pipe reports no size
    for piece in read_pieces(path):
        pieces.append(piece)
        characters += len(piece)
        if max(size, characters) > max_bytes:
            raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    return "".join(pieces)


def read_lines(path: Path, max_characters: int) -> Iterator[str]:
    """Each with its newline."""
    pieces: list[str] = []
    number = 1
    for piece in read_pieces(path):
        pieces.append(piece)
        if piece.endswith("\n"):
            yield "".join(pieces)
            pieces, number = [], number + 1
        elif len(pieces) * PIECE_CHARACTERS > max_characters:
            raise ValueError(f"{path}, line {number}: longer than {max_characters:,} characters")
    if pieces:
        yield "".join(pieces)


def read_pieces(path: Path) -> Iterator[str]:
    """Lines, with long ones cut up. Every kind of line end becomes a newline."""
    line = 1
    try:
        with path.open("rb") as file:
            is_utf16 = file.peek(2)[:2] in _UTF16_MARKS
            # Bad bytes become surrogates, so that they are found on their own line.
            form = ("utf-16", "surrogatepass") if is_utf16 else ("utf-8-sig", "surrogateescape")
            with io.TextIOWrapper(file, *form) as text:
                while piece := text.readline(PIECE_CHARACTERS):
                    if "\0" in piece:
                        raise ValueError(f"{path}, line {line}: not UTF-8 text; it has NUL bytes")
                    if _NOT_TEXT.search(piece):
                        raise UnicodeError
                    line += piece.endswith("\n")
                    yield piece
    except UnicodeError:
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except FileNotFoundError:
        similar = similar_path(path)
        hint = f"did you mean '{similar}'?" if similar else "check the path"
        raise ValueError(f"there is no file '{path}'; {hint}") from None
    except OSError as error:
        raise ValueError(f"cannot read '{path}': {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's files."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or fetch it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object")
    return content


def is_template_text(value: str) -> bool:
    """Rather than the path of a file that holds one."""
    return "{" in value and not os.path.isfile(value)
