"""Drafts by lookup: what followed the last few tokens when they last appeared."""

from itertools import cycle, islice

from jaxinfer.scheduler.plan import Chunk
from jaxinfer.speculation.proposer import Proposer


class NgramProposer(Proposer):
    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        # By slot, a character for each token, since Python searches strings at memory speed.
        self._texts: dict[int, str] = {}

    def hear(self, chunk: Chunk) -> None:
        if news := chunk.news:
            before = self._texts[chunk.slot] if news.start else ""
            self._texts[chunk.slot] = before + "".join(map(chr, news.tokens))

    def propose(self, chunks: list[Chunk], count: int) -> list[list[int]]:
        return [self._look_up(self._texts[chunk.slot], count) for chunk in chunks]

    def _look_up(self, text: str, count: int) -> list[int]:
        for size in self._sizes:
            if (found := text.rfind(text[-size:], 0, -1)) >= 0:
                # A match near the end is a short cycle, which may well go on.
                return list(map(ord, islice(cycle(text[found + size :][:count]), count)))
        return []
