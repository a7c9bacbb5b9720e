"""How many tokens a step takes. A step is padded to a bucket, and padding costs as tokens do."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

# Beside decodes the next step runs anyway, so tokens that are put off cost only their wait.
_DISCOUNT_BESIDE_DECODES = 8


@dataclass(frozen=True)
class StepSize:
    buckets: Sequence[int]  # ascending; the last is the token budget
    step_cost: int = 0  # of one more step, however small, in tokens

    @property
    def budget(self) -> int:
        return self.buckets[-1]

    def trim(self, num_tokens: int, num_decodes: int) -> int:
        """Cuts a step back to the bucket below it, if that saves more than it costs."""
        above = bisect.bisect_left(self.buckets, num_tokens)
        if above == 0 or self.buckets[above - 1] <= num_decodes:
            return num_tokens
        padding = self.buckets[above] - num_tokens
        cost = self.step_cost // _DISCOUNT_BESIDE_DECODES if num_decodes else self.step_cost
        return self.buckets[above - 1] if padding > cost else num_tokens
