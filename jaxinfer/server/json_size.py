"""Measures JSON without parsing it, since a few megabytes can spell millions of objects."""

from typing import NamedTuple


class JsonSize(NamedTuple):
    values: int  # at every level, without the keys of objects
    containers: int  # arrays and objects
    strings: int  # with the keys of objects


_BLOCK_BYTES = 1 << 18


def measure(text: bytes) -> JsonSize:
    """Count a text's JSON values. The counts are exact for valid JSON in UTF-8."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes = 0
    skeleton = bytearray()  # It has one letter in place of each string.
    # Splitting makes an object of each string, so it is done a block at a time.
    for start in range(0, len(text), _BLOCK_BYTES):
        parts = text[start : start + _BLOCK_BYTES].split(b'"')
        if quotes % 2:
            skeleton += b"s"
        skeleton += b"s".join(parts[quotes % 2 :: 2]).translate(None, b" \t\r\n")
        quotes += len(parts) - 1
    containers = skeleton.count(b"[") + skeleton.count(b"{")
    empty = skeleton.count(b"[]") + skeleton.count(b"{}")
    # Every value but the root is the first in its container, or follows a comma.
    return JsonSize(1 + containers - empty + skeleton.count(b","), containers, quotes // 2)
