"""The tokens that each row may not sample, as a bit for each, in `numpy.packbits` order."""

from collections.abc import Mapping

import numpy as np

from jaxinfer.scheduler.batch import NewSequence

NOTHING_LEFT = (
    "every token is banned, by allowed_token_ids, bad_words, min_tokens, a grammar and logits "
    "processors together"
)


class BannedTokens:
    """Knows what each slot's sequence bans whatever it has written."""

    def __init__(self, is_real: np.ndarray, num_slots: int) -> None:
        self._real = np.packbits(is_real)
        self._first_stop_position = np.zeros(num_slots, np.int64)
        self._stop_ids: dict[int, frozenset[int]] = {}
        self._always: dict[int, bytes] = {}

    def add_sequence(self, new: NewSequence) -> None:
        self._first_stop_position[new.slot] = new.prompt_length + min(new.params.min_tokens, 2**31)
        self._stop_ids[new.slot] = new.stop_ids
        if new.always_banned:
            self._always[new.slot] = new.always_banned
        else:
            self._always.pop(new.slot, None)

    def nothing(self, size: int) -> np.ndarray:
        return np.zeros((size, len(self._real)), np.uint8)

    def of_rows(
        self, size: int, slots: np.ndarray, positions: np.ndarray, masks: Mapping[int, bytes]
    ) -> np.ndarray | None:
        """It is None if no row bans anything. `masks` are the batch's."""
        cannot_stop = positions < self._first_stop_position[slots]
        has_masks = masks or (self._always and not self._always.keys().isdisjoint(slots.tolist()))
        if not (has_masks or cannot_stop.any()):
            return None
        banned = self.nothing(size)
        for row, slot in enumerate(slots.tolist() if has_masks else ()):
            for mask in filter(None, (masks.get(slot), self._always.get(slot))):
                banned[row] |= np.frombuffer(mask, np.uint8)
        for row in np.flatnonzero(cannot_stop).tolist():
            for token in self._stop_ids[slots[row]]:
                banned[row, token // 8] |= 0x80 >> token % 8
        return banned

    def errors(self, banned: np.ndarray) -> dict[int, str]:
        """By row. The sampler would otherwise pick a banned token there."""
        is_stuck = ~(self._real & ~banned).any(axis=1)
        return dict.fromkeys(np.flatnonzero(is_stuck).tolist(), NOTHING_LEFT)
