"""When `kv_compression` cuts a sequence's cache back, and how many tokens each layer keeps.

Both follow from positions alone. A sequence is therefore cut in the same way in any batch, and
again after a preemption.
"""

import sys
from dataclasses import dataclass
from functools import cached_property

from jaxinfer.config.kv_cache import KVCompression
from jaxinfer.scheduler.pages import CompressedPool

NEVER = sys.maxsize


@dataclass(frozen=True)
class CutPlan:
    budget: int
    window: int  # A cut scores the keys by so many of the latest queries.
    every: int | None
    beta: float | None  # PyramidKV's
    num_layers: int  # Those with full attention. The others keep their sliding window.

    @classmethod
    def from_settings(cls, settings: KVCompression, num_layers: int) -> "CutPlan":
        return cls(settings.budget, settings.window or 0, settings.every, settings.beta, num_layers)

    @cached_property
    def pools(self) -> list[CompressedPool]:
        """A pyramid has one for each layer, and any other method has one in all."""
        return [CompressedPool(*numbered) for numbered in enumerate(self.budgets_at(NEVER))]

    @cached_property
    def most_kept(self) -> int:
        """By any layer, at any position."""
        return round(2 * self.budget - self.budget / self.beta) if self.beta else self.budget

    def budgets_at(self, position: int) -> list[int]:
        """For each pool. A pyramid's fall linearly, and their mean is the budget."""
        if not self.beta or self.num_layers == 1:
            return [self.budget]
        last = self.budget / self.beta
        first = 2 * self.budget - last
        if first >= position - self.window:
            first = position - self.window
            last = 2 * self.budget - first
        if not first >= last >= self.window:  # As in kvpress, every layer then gets the same.
            return [self.budget] * self.num_layers
        step = (first - last) / (self.num_layers - 1)
        return [round(first - layer * step) for layer in range(self.num_layers)]

    def next_cut(self, context_length: int, prompt_length: int, position: int) -> int:
        """The number of computed tokens at the first cut that comes after so many."""
        position = max(position, self.budget)
        if context_length > position:
            return context_length
        if not self.every:
            return NEVER
        num_periods = max(0, position - prompt_length) // self.every + 1
        return prompt_length + num_periods * self.every
