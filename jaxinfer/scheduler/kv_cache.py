"""The host's side of the paged KV cache: which pages each sequence holds.

Each pool has page numbers of its own. The keys and values themselves are on the device.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jaxinfer.scheduler.batch import PageCopy
from jaxinfer.scheduler.pages import PagePool, PoolName, window_of
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.prefix_cache import hash_pages, resumable_pages
from jaxinfer.scheduler.sequence import PageTable, Sequence
from jaxinfer.utils.rounding import cdiv


def pages_for_window(window: int, page_size: int) -> int:
    """The most pages that one query's window can touch."""
    return cdiv(window - 1, page_size) + 1


class _Refusal(NamedTuple):
    """A sequence cannot fit before the pool's `supply` has risen to this."""

    pool: PagePool
    supply: int


class KVCache:
    def __init__(
        self,
        pages_by_pool: Mapping[PoolName, int],
        page_size: int,
        segment_size: int | None = None,
    ) -> None:
        self.pools = [PagePool(size, window_of(name)) for name, size in pages_by_pool.items()]
        self.page_size = page_size
        self._indivisible = segment_size or 1  # The most tokens that must be computed together.
        self._refusals: WeakKeyDictionary[Sequence, _Refusal] = WeakKeyDictionary()
        # Where in a page a token must end for `commit` to publish or free one.
        windows = [pool.window for pool in self.pools if pool.window]
        self.eventful_offsets = {0} | {(window - 1) % page_size for window in windows}

    @property
    def longest_sequence(self) -> int | None:
        """The most tokens that a lone sequence can compute, or None if it can slide for ever."""
        limits = [pool.size * self.page_size for pool in self.pools if not self._can_slide(pool)]
        return min(limits, default=None)

    def longest_after(self, context_length: int, prompt_length: int) -> int | None:
        """Like `longest_sequence`, for a sequence whose prompt fits."""
        return self.longest_sequence

    @property
    def pages_in_use(self) -> int:
        return sum(pool.size - pool.num_free for pool in self.pools)

    def policies(self) -> list[Policy]:
        """What this kind of cache needs to add to each step. They run after all others."""
        return []

    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence what is computed already, if the rest of its tokens would fit too."""
        if sequence.page_tables:
            return self._admit_fork(sequence)
        return self._admit_with_cached_prefix(sequence)

    def can_fork(self, parent: Sequence) -> bool:
        return bool(parent.page_tables)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """The child shares every page with a committed token of the parent's.

        The parent may go on writing to the last, since it only appends. The child gets a copy of
        that page when it is admitted.
        """
        num_tokens = parent.num_committed_tokens
        child.page_tables = [
            PageTable(
                table.pages[: self._num_pages(num_tokens - table.num_dropped)],
                table.first_held,
                num_dropped=table.num_dropped,
            )
            for table in parent.page_tables
        ]
        child.page_hashes = parent.page_hashes[: num_tokens // self.page_size]
        self._share_pages(child, num_tokens)

    def take_page_copies(self, sequence: Sequence) -> list[PageCopy]:
        """What the device must copy before a fork's first step."""
        copies = []
        for number, (pool, table) in enumerate(self._tables(sequence)):
            if table.copy_source is not None:
                copies.append(PageCopy(number, table.copy_source, table.pages[-1]))
                pool.release(table.copy_source)
                table.copy_source = None
        return copies

    def has_room_for(self, token_counts: list[int]) -> bool:
        """Whether sequences could compute so many more tokens each, with no prefix hit."""
        return all(
            sum(self._num_pages(min(count, pool.window or count)) + 1 for count in token_counts)
            <= pool.num_free
            for pool in self.pools
        )

    def reserve(self, sequence: Sequence, wanted: int) -> int:
        """Finds room for as many of the next `wanted` tokens as possible, and says how many.

        A sparse segment gets all of its room or none.
        """
        start = sequence.num_computed_tokens
        room = min(
            (len(table.pages) + pool.num_free) * self.page_size + table.num_dropped
            for pool, table in self._tables(sequence)
        )
        end = min(start + wanted, room)
        if end < start + sequence.next_segment_length:
            return 0
        for pool, table in self._tables(sequence):
            num_pages = self._num_pages(end - table.num_dropped)
            table.pages += [pool.allocate() for _ in range(num_pages - len(table.pages))]
        return end - start

    def reserved_until(self, sequence: Sequence) -> int:
        """The position of the first token that needs another call of `reserve`."""
        return min(
            len(table.pages) * self.page_size + table.num_dropped for table in sequence.page_tables
        )

    def may_fit_drafts(self, count: int) -> bool:
        """If it is false, no step should wait for drafts that would then find no room."""
        return True

    def reserve_drafts(self, sequence: Sequence, count: int) -> bool:
        """Finds room for so many drafts after a decode that is scheduled."""
        return self.reserve(sequence, count) == count

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Follows the commits of the drafts that were right. Pages need nothing more."""

    def commit(self, sequence: Sequence, end: int) -> None:
        """Publishes the pages that are now full, and frees those now behind the window."""
        self._publish(sequence, sequence.page_tables, end)
        sequence.num_committed_tokens = end
        for pool, table in self._tables(sequence):
            while table.first_held < pool.first_visible(end, self.page_size):
                pool.release(table.pages[table.first_held])
                table.first_held += 1

    def release(self, sequence: Sequence) -> None:
        """The sequence has nothing computed afterwards."""
        for number, table in enumerate(sequence.page_tables):
            if table.copy_source is not None:
                self.pools[number].release(table.copy_source)
            self._release_pages(number, table.held())
        sequence.page_tables = []
        sequence.num_computed_tokens = 0
        sequence.num_committed_tokens = 0

    def last_cached_page(self, sequence: Sequence) -> int | None:
        """The page of the first pool that the prefix cache has for the last full committed one."""
        count = sequence.num_committed_tokens // self.page_size
        return self.pools[0].find(sequence.page_hashes[count - 1]) if count else None

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget_all()

    def _can_slide(self, pool: PagePool) -> bool:
        if pool.window is None:
            return False
        return pool.size >= pages_for_window(pool.window + self._indivisible - 1, self.page_size)

    def _publish(self, sequence: Sequence, tables: list[PageTable], end: int) -> None:
        filled = range(sequence.num_committed_tokens // self.page_size, end // self.page_size)
        hash_pages(sequence, filled.stop, self.page_size)
        for pool, table in zip(self.pools, tables, strict=True):
            for index in filled:
                pool.publish(table.pages[index], sequence.page_hashes[index])

    def _release_pages(self, number: int, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix then outlives what follows it.
            self.pools[number].release(page)

    def _admit_with_cached_prefix(self, sequence: Sequence) -> bool:
        # Looking a long prompt up takes milliseconds, so it is not repeated while it must fail.
        refusal = self._refusals.get(sequence)
        if refusal and refusal.pool.supply < refusal.supply:
            return False
        self._refusals.pop(sequence, None)
        num_cached = self._num_cached_pages(sequence)
        tables = []
        for number, pool in enumerate(self.pools):
            first = pool.first_visible(num_cached * self.page_size, self.page_size)
            found = [pool.find(content) or 0 for content in sequence.page_hashes[first:num_cached]]
            needed = self._pages_to_catch_up(sequence, number) - num_cached
            if pool.window is not None:
                needed = min(needed, pages_for_window(pool.window, self.page_size) - len(found))
            shortfall = needed + sum(not pool.ref_counts[page] for page in found) - pool.num_free
            if shortfall > 0:
                self._refusals[sequence] = _Refusal(pool, pool.supply + shortfall)
                return False
            tables.append(PageTable([0] * first + found, first))
        sequence.page_tables = tables
        self._share_pages(sequence, num_cached * self.page_size)
        return True

    def _num_cached_pages(self, sequence: Sequence) -> int:
        return resumable_pages(sequence, self.pools, self.page_size)[-1]

    def _pages_to_catch_up(self, sequence: Sequence, number: int) -> int:
        """The most that the sequence takes of this pool, until its known tokens are computed."""
        return self._num_pages(len(sequence.token_ids))

    def _admit_fork(self, sequence: Sequence) -> bool:
        """Finds a page in each pool for the fork's next token."""
        shared = []
        for pool, table in self._tables(sequence):
            begins_page = (sequence.num_computed_tokens - table.num_dropped) % self.page_size == 0
            # A page that nobody else can reach needs no copy, as when a beam has one successor.
            needs_copy = not (begins_page or pool.is_exclusive(table.pages[-1]))
            if (begins_page or needs_copy) and not pool.num_free:
                return False
            if needs_copy:
                shared.append((pool, table))
        for pool, table in shared:
            table.copy_source = table.pages[-1]
            table.pages[-1] = pool.allocate()
        return True

    def _share_pages(self, sequence: Sequence, num_tokens: int) -> None:
        """Counts the pages in the sequence's new tables as held, and their tokens as computed."""
        sequence.num_computed_tokens = num_tokens
        sequence.num_committed_tokens = num_tokens
        for pool, table in self._tables(sequence):
            for page in table.held():
                pool.share(page)

    def _num_pages(self, num_tokens: int) -> int:
        return cdiv(num_tokens, self.page_size)

    def _tables(self, sequence: Sequence) -> Iterator[tuple[PagePool, PageTable]]:
        return zip(self.pools, sequence.page_tables, strict=True)
