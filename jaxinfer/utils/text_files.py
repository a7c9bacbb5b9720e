"""Reading text as people save it: UTF-8, with or without a byte-order mark, or UTF-16 with one."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.utils.errors import missing_file

PIECE_CHARACTERS = 1 << 20
# Bytes that do not decode become surrogates, so that the error can name their line.
_UNDECODED = re.compile("[\ud800-\udfff]")


def _open_text(path: Path) -> io.TextIOWrapper:
    """Opens a file in the encoding that its byte-order mark names, or else as UTF-8."""
    file = path.open("rb")
    # Three bytes hold the mark. Given four, the standard library would also guess from the text.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(3)[:3]), "surrogateescape")


def has_byte_order_mark(path: Path) -> bool:
    with _open_text(path) as file:
        return file.encoding != "utf-8"


def read_pieces(path: Path, max_characters: int) -> Iterator[str]:
    """Yields a file's lines, with longer ones cut up. Every kind of line end becomes a newline."""
    line = 1
    try:
        with _open_text(path) as file:
            while piece := file.readline(max_characters):
                if "\0" in piece:
                    raise ValueError(f"{path}, line {line}: not UTF-8 text; it has NUL bytes")
                if _UNDECODED.search(piece):
                    raise UnicodeError
                yield piece
                line += piece.endswith("\n")
    except UnicodeError:
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise ValueError(f"cannot read '{path}': {error.strerror}") from None


def read_lines(path: Path, max_characters: int) -> Iterator[str]:
    """Yields each line with its newline, and refuses one that is longer than the limit."""
    for number, line in enumerate(read_pieces(path, max_characters + 1), start=1):
        if len(line) > max_characters:
            raise ValueError(f"{path}, line {number}: longer than {max_characters:,} characters")
        yield line


def read_text(path: Path, max_bytes: int = 64 << 20) -> str:
    size = path.stat().st_size if path.is_file() else 0
    text = io.StringIO()
    for piece in read_pieces(path, PIECE_CHARACTERS):
        text.write(piece)
        # A pipe reports no size, so the characters that it has given count too.
        if max(size, text.tell()) > max_bytes:
            raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    return text.getvalue()


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files, such as config.json."""
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or fetch it again") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object")
    return content


def is_template_text(value: str) -> bool:
    """Whether a `chat_template` setting is the template itself, and not the path of a file."""
    return "{" in value and not os.path.isfile(value)
