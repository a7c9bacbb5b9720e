"""A list of any length in a page, which listing.js filters, searches and shows a page at a time.

The entries are stored in compressed blocks, each with its count of every tag. To show a page, the
browser unpacks only the blocks that the page's entries are in.
"""

import base64
import heapq
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

BLOCK_CHARACTERS = 1 << 18
PREVIEW_ENTRIES = 12
_BLOCK_LINE = re.compile(rb'<script type="application/octet-stream"[^>]*>([^<]*)</script>')

Texts = list[tuple[str, str]]  # each with its label


class Entry(NamedTuple):
    title: str
    summary: str
    tags: list[str]
    shown: list[Texts]  # The texts of one inner list stand side by side.
    folded: Texts  # These are shown on demand.


class Block(NamedTuple):
    size: int
    tag_counts: Counter[str]
    data: str  # a JSON array of entries, compressed and in base64


class Listing:
    def __init__(self, entries: Iterable[Entry], filters: Sequence[str]) -> None:
        """`filters` are the tags that get a button."""
        self._entries = entries
        self.filters = filters
        # Once the blocks are read, these are the entries with the most tags. They are written out
        # as HTML, for viewers that run no scripts.
        self.preview: list[Entry] = []

    def blocks(self) -> Iterator[Block]:
        entries = []
        texts = []
        characters = 0
        for entry in self._entries:
            entries.append(entry)
            texts.append(json.dumps(entry))
            characters += len(texts[-1])
            if characters >= BLOCK_CHARACTERS:
                yield self._pack(entries, texts)
                entries = []
                texts = []
                characters = 0
        if entries:
            yield self._pack(entries, texts)

    def _pack(self, entries: list[Entry], texts: list[str]) -> Block:
        self.preview = heapq.nlargest(
            PREVIEW_ENTRIES, self.preview + entries, key=lambda entry: len(entry.tags)
        )
        tag_counts = Counter(tag for entry in entries for tag in entry.tags)
        compressed = zlib.compress(f"[{','.join(texts)}]".encode())
        return Block(len(entries), tag_counts, base64.b64encode(compressed).decode())


def read_entries(page: Path) -> Iterator[Entry]:
    """Reads a listing back from its page, where listing.html gave each block a line."""
    with page.open("rb") as file:
        for block in filter(None, map(_BLOCK_LINE.match, file)):
            for fields in json.loads(zlib.decompress(base64.b64decode(block[1]))):
                yield Entry(*fields)


def present(*texts: tuple[str, str | None]) -> Texts:
    """Leaves out the labels that have no text. An empty text is worth showing, and stays."""
    return [(label, text) for label, text in texts if text is not None]
