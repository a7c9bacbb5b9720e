"""Whether drafts are worth checking for a sequence, by how its last ones fared."""

from dataclasses import dataclass

WORTHWHILE = 0.75  # Accepted tokens in a step, on average.
MEMORY = 0.7  # The weight of earlier steps in that average.
FIRST_PAUSE = 2  # In steps.
LONGEST_PAUSE = 64


@dataclass
class BackOff:
    """Pauses double while drafts stay poor, so that trying again costs less and less."""

    pause: int = 0
    _average: float = 2 * WORTHWHILE
    _next_pause: int = FIRST_PAUSE

    def record(self, num_drafts: int, num_accepted: int) -> None:
        """It is called for each decode step, with or without drafts."""
        if not num_drafts:
            self.pause = max(0, self.pause - 1)
            return
        self._average = MEMORY * self._average + (1 - MEMORY) * num_accepted
        if self._average >= WORTHWHILE or num_accepted == num_drafts:
            self._next_pause = FIRST_PAUSE
        else:
            self.pause = self._next_pause
            self._next_pause = min(2 * self._next_pause, LONGEST_PAUSE)
