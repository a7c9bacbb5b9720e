"""A command's output: text that a user or a model wrote, tables and files."""

import json
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and any that it cannot show."""
    text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_table(rows: list[list[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def require_writable(path: Path) -> None:
    """Checks a result's path before the work starts, so that a bad path does not waste the work."""
    if path.is_dir():
        raise ValueError(f"cannot write '{path}': it is a folder")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ValueError(f"cannot write '{path}': its folder is missing or read-only")


def require_room_for_report(path: Path, command: str) -> None:
    """Only an earlier report is replaced, so that a slip cannot cost a config or an input."""
    require_writable(path)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(100)
        if start and f'"report": "{command}"'.encode() not in start:
            raise ValueError(f"'{path}' exists, and is no report of {command}; name another file")


def write_report(path: Path, command: str, format_version: int, content: dict[str, Any]) -> None:
    versions = {name: metadata.version(name) for name in ("jaxinfer", "jax", "transformers")}
    report = {"report": command, "format_version": format_version, "versions": versions} | content
    path.write_text(json.dumps(report, indent=1) + "\n")
