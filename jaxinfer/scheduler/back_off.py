"""Whether drafts are worth checking for a sequence, by how its last ones fared."""

from dataclasses import dataclass

WORTHWHILE = 0.75  # accepted tokens in a step, on average
MEMORY = 0.7  # the weight of earlier steps in that average
FIRST_PAUSE, LONGEST_PAUSE = 2, 64  # steps


@dataclass
class BackOff:
    """Pauses double while drafts stay poor, so that trying again costs less and less."""

    pause: int = 0
    _average: float = 2 * WORTHWHILE
    _next_pause: int = FIRST_PAUSE

    def record(self, drafted: int, accepted: int) -> None:
        """Takes each step of output."""
        if not drafted:
            self.pause = max(0, self.pause - 1)
            return
        self._average = MEMORY * self._average + (1 - MEMORY) * accepted
        if self._average >= WORTHWHILE or accepted == drafted:
            self._next_pause = FIRST_PAUSE
        else:
            self.pause, self._next_pause = (
                self._next_pause,
                min(2 * self._next_pause, LONGEST_PAUSE),
            )
