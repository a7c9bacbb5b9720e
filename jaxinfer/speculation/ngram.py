"""Drafts by lookup: what followed the last few tokens when they last appeared."""

from itertools import cycle, islice

from jaxinfer.runner.proposer import Proposer
from jaxinfer.scheduler.batch import Batch


class NgramProposer(Proposer):
    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        # By slot, a character for each token, since Python searches strings at memory speed.
        self._texts: dict[int, str] = {}

    def on_batch(self, batch: Batch) -> None:
        for new in batch.new_sequences:
            self._texts[new.slot] = ""
        for slot, token_ids in batch.new_token_ids.items():
            self._texts[slot] += "".join(map(chr, token_ids))

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        return [self._look_up(self._texts[slot], count) for slot in slots]

    def _look_up(self, text: str, count: int) -> list[int]:
        for size in self._sizes:
            if (found := text.rfind(text[-size:], 0, -1)) >= 0:
                # A match near the end is a short cycle, which may well go on.
                return list(map(ord, islice(cycle(text[found + size :][:count]), count)))
        return []
