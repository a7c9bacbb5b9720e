"""How many tokens a step takes. A step is padded to a bucket, and padding costs as tokens do."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

# Beside decodes the next step runs anyway, so tokens that are put off cost only their wait.
_DISCOUNT_BESIDE_DECODES = 8


@dataclass(frozen=True)
class StepSize:
    buckets: Sequence[int]  # They ascend, and the last is the token budget.
    step_cost: int = 0  # One more step, however small, takes as long as so many tokens.

    @property
    def budget(self) -> int:
        return self.buckets[-1]

    def trim(self, num_tokens: int, num_decodes: int) -> int:
        """Cuts a step back to the bucket below it, if that saves more than it costs."""
        index = bisect.bisect_left(self.buckets, num_tokens)
        if index == 0:
            return num_tokens
        below, above = self.buckets[index - 1 : index + 1]
        # A prompt that got only the few tokens that the decodes leave would take many steps.
        keeps_half = below - num_decodes >= num_tokens - below
        cost = self.step_cost // _DISCOUNT_BESIDE_DECODES if num_decodes else self.step_cost
        return below if keeps_half and above - num_tokens > cost else num_tokens
