"""Prompt lookup: the drafts are what followed the last few tokens when they last appeared."""

from itertools import cycle, islice

from jaxinfer.runner.proposer import Proposer
from jaxinfer.scheduler.batch import Batch


class NgramProposer(Proposer):
    """Drafts from the sequence's earlier tokens, trying n-grams of each size in turn."""

    def __init__(self, ngram_sizes: range) -> None:
        self._ngram_sizes = ngram_sizes
        # Each slot's tokens are a string with a character for each token id, since Python searches
        # strings at memory speed.
        self._texts: dict[int, str] = {}

    def on_batch(self, batch: Batch) -> None:
        for new in batch.new_sequences:
            self._texts[new.slot] = ""
        for slot, token_ids in batch.new_token_ids.items():
            self._texts[slot] += "".join(map(chr, token_ids))

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        return [self._look_up(self._texts[slot], count) for slot in slots]

    def _look_up(self, text: str, count: int) -> list[int]:
        for size in self._ngram_sizes:
            match_start = text.rfind(text[-size:], 0, -1)
            if match_start >= 0:
                following = text[match_start + size : match_start + size + count]
                # A match near the end is a short cycle, which may well go on.
                return [ord(character) for character in islice(cycle(following), count)]
        return []
