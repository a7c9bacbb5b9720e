"""The cache of an engine with `kv_compression`, whose sequences give pages back as they go.

A cut follows the step that reaches its position. The device packs each KV head's choice of tokens
into the start of a new page table, and later tokens are appended there. Since every head of a
pool keeps equally many, the host needs to know only how many were dropped.

Pages from before a sequence's first cut are ordinary ones, and serve the prefix cache. Nothing
after it is ever published.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxinfer.scheduler.batch import Cut
from jaxinfer.scheduler.cut_plan import CutPlan
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.pages import CompressedPool, PoolName
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.prefix_cache import resumable_pages
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import PageTable, Sequence


@dataclass(slots=True)
class _ComingCut:
    position: int
    set_aside: dict[int, list[int]]  # By pool, the free pages that it will write to.


class CompressedCache(KVCache, Policy):
    def __init__(
        self,
        pages_by_pool: Mapping[PoolName, int],
        page_size: int,
        segment_size: int | None,
        plan: CutPlan,
    ) -> None:
        super().__init__(pages_by_pool, page_size, segment_size)
        self._plan = plan
        # From a pool's number to its place in the plan's budgets.
        self._compressed = {
            number: name.index
            for number, name in enumerate(pages_by_pool)
            if isinstance(name, CompressedPool)
        }
        self._coming: dict[Sequence, _ComingCut] = {}
        # The tables from before the first cut. They are held until their last step is committed.
        self._uncut: dict[Sequence, list[PageTable]] = {}
        if plan.every:  # A first cut may then come at any token of the output.
            self.eventful_offsets = set(range(page_size))

    @property
    def longest_sequence(self) -> int | None:
        """A sequence that outgrows the budget also needs the pages that its first cut writes."""
        smallest = min(self.pools[number].size for number in self._compressed)
        with_a_cut = (smallest - self._pages_after_cut(self._plan.most_kept)) * self.page_size
        return min(super().longest_sequence or 0, max(with_a_cut, self._plan.budget))

    def longest_after(self, context_length: int, prompt_length: int) -> int | None:
        """What cuts drop makes room for more of the output."""
        plan = self._plan
        longest = self.longest_sequence or 0
        if not all(self._can_slide(pool) for pool in self.pools if pool.window):
            return longest
        if plan.every:  # It holds at most its prompt or its budget, and the tokens until a cut.
            return None if max(prompt_length, plan.most_kept) + plan.every <= longest else longest
        if context_length <= plan.budget:
            return longest
        budgets = plan.budgets_at(context_length)
        return context_length + min(
            self.pools[number].size * self.page_size - budgets[index]
            for number, index in self._compressed.items()
        )

    def policies(self) -> list[Policy]:
        return [self]

    def can_fork(self, parent: Sequence) -> bool:
        """A step in flight may have a cut, after which the committed tokens are gone."""
        next_cut = self._next_cut(parent, parent.num_committed_tokens)
        return super().can_fork(parent) and next_cut > parent.num_computed_tokens

    def reserve(self, sequence: Sequence, wanted: int) -> int:
        count = super().reserve(sequence, wanted)
        start = sequence.num_computed_tokens
        end = start + count
        if end == self._next_cut(sequence, start) and not self._set_pages_aside(sequence, end):
            return 0 if sequence.next_segment_length else count - 1
        return count

    def reserved_until(self, sequence: Sequence) -> int:
        last_before_cut = self._next_cut(sequence, sequence.num_computed_tokens) - 1
        return min(super().reserved_until(sequence), last_before_cut)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._release_uncut(sequence)
        if coming := self._coming.pop(sequence, None):
            for number, pages in coming.set_aside.items():
                self._release_pages(number, pages)

    def limit_chunk(self, sequence: Sequence, wanted: int) -> int:
        start = sequence.num_computed_tokens
        return min(wanted, self._next_cut(sequence, start) - start)

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        """Adds the cuts. What they free can be written by a later step only."""
        for sequence, coming in list(self._coming.items()):
            if sequence.num_computed_tokens == coming.position:
                scheduled.batch.cuts += self._cut(sequence, self._coming.pop(sequence))

    def _cut(self, sequence: Sequence, coming: _ComingCut) -> list[Cut]:
        position = coming.position
        is_first = position == self._next_cut(sequence, 0)
        if is_first:
            self._uncut[sequence] = list(sequence.page_tables)
        cuts = []
        for number, num_kept in self._num_kept(sequence, position).items():
            old = sequence.page_tables[number]
            reused = self._reusable_pages(sequence, number, position)
            available = reused + coming.set_aside[number]
            pages = available[: self._pages_after_cut(num_kept)]
            self._release_pages(number, available[len(pages) :])
            if not is_first:
                self._release_pages(number, sorted(set(old.pages).difference(reused)))
            sequence.page_tables[number] = PageTable(
                list(pages), num_sent=len(pages), num_dropped=position - num_kept
            )
            length = position - old.num_dropped
            cuts.append(Cut(sequence.slot, number, position, length, num_kept, pages))
        sequence.reserved_until = self.reserved_until(sequence)
        return cuts

    def _set_pages_aside(self, sequence: Sequence, position: int) -> bool:
        """Finds all of the pages that a cut needs, or none."""
        coming = self._coming.get(sequence)
        coming = coming or _ComingCut(position, {number: [] for number in self._compressed})
        missing = {
            number: self._pages_after_cut(num_kept)
            - len(self._reusable_pages(sequence, number, position))
            - len(coming.set_aside[number])
            for number, num_kept in self._num_kept(sequence, position).items()
        }
        if any(count > self.pools[number].num_free for number, count in missing.items()):
            return False
        for number, count in missing.items():
            coming.set_aside[number] += [self.pools[number].allocate() for _ in range(count)]
        self._coming[sequence] = coming
        return True

    def _reusable_pages(self, sequence: Sequence, number: int, position: int) -> list[int]:
        """A cut reads all that it keeps before it writes, so it may overwrite its own pages."""
        if position == self._next_cut(sequence, 0):
            return []
        return list(filter(self.pools[number].is_exclusive, sequence.page_tables[number].pages))

    def _num_kept(self, sequence: Sequence, position: int) -> dict[int, int]:
        """By pool."""
        budgets = self._plan.budgets_at(position)
        return {
            number: min(budgets[index], position - sequence.page_tables[number].num_dropped)
            for number, index in self._compressed.items()
        }

    def _pages_after_cut(self, num_kept: int) -> int:
        """The next token has room too, or it might preempt for pages that are about to be free."""
        return self._num_pages(num_kept + 1)

    def _publish(self, sequence: Sequence, tables: list[PageTable], end: int) -> None:
        first_cut = self._next_cut(sequence, 0)
        if end <= first_cut:
            super()._publish(sequence, self._uncut.get(sequence, tables), end)
        if end == first_cut:
            self._release_uncut(sequence)

    def _num_cached_pages(self, sequence: Sequence) -> int:
        """The first cut needs its window's queries, which the cache does not hold."""
        most = (self._next_cut(sequence, 0) - max(1, self._plan.window)) // self.page_size
        return max(n for n in resumable_pages(sequence, self.pools, self.page_size) if n <= most)

    def _pages_to_catch_up(self, sequence: Sequence, number: int) -> int:
        length = len(sequence.token_ids)
        first_cut = self._next_cut(sequence, 0)
        if number not in self._compressed or length < first_cut:
            return super()._pages_to_catch_up(sequence, number)
        num_kept = self._plan.budgets_at(first_cut)[self._compressed[number]]
        at_first_cut = self._num_pages(first_cut) + self._pages_after_cut(num_kept)
        most_between_cuts = min(length, self._next_cut(sequence, first_cut)) - first_cut
        return max(at_first_cut, self._num_pages(num_kept + most_between_cuts))

    def _next_cut(self, sequence: Sequence, position: int) -> int:
        return self._plan.next_cut(sequence.context_length, sequence.prompt_length, position)

    def _release_uncut(self, sequence: Sequence) -> None:
        if tables := self._uncut.pop(sequence, None):
            for number in self._compressed:
                self._release_pages(number, tables[number].pages)
