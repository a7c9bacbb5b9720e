"""Gives sequences their pages, in one pool for each kind of window."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from jaxinfer.scheduler.batch import Tally
from jaxinfer.scheduler.pages import PagePool
from jaxinfer.scheduler.sequence import PageTable, Sequence


def pages_for_window(window: int, page_size: int) -> int:
    """The most pages that one query's window can touch."""
    return -(-(window - 1) // page_size) + 1


class _Refusal(NamedTuple):
    """A sequence cannot fit before the pool's `supply` has risen to this."""

    pool: PagePool
    supply: int


class KVCache:
    def __init__(
        self, pages_by_window: Mapping[int | None, int], page_size: int, segment: int | None = None
    ) -> None:
        self.pools = [PagePool(size, window) for window, size in pages_by_window.items()]
        self.page_size = page_size
        self._indivisible = segment or 1  # the most tokens that must be computed together
        self._tallies: dict[int | None, Tally] = {}  # by the first pool's page that ends a segment
        self._refusals: WeakKeyDictionary[Sequence, _Refusal] = WeakKeyDictionary()
        # Where in a page a token must end for `commit` to publish or free one.
        windows = filter(None, pages_by_window)
        self.eventful_offsets = {0} | {(window - 1) % page_size for window in windows}

    @property
    def longest_sequence(self) -> int | None:
        """The most tokens that a lone sequence can compute, or None if it can slide for ever."""
        limits = [
            pool.size * self.page_size
            for pool in self.pools
            if pool.window is None
            or pool.size < pages_for_window(pool.window + self._indivisible - 1, self.page_size)
        ]
        return min(limits, default=None)

    @property
    def pages_in_use(self) -> int:
        return sum(pool.size - pool.free_count for pool in self.pools)

    def admit(self, sequence: Sequence) -> bool:
        """Gives the sequence its cached prefix, if the rest of its tokens would fit too."""
        # Looking a long prompt up takes milliseconds, so it is not repeated while it must fail.
        last = self._refusals.get(sequence)
        if last and last.pool.supply < last.supply:
            return False
        self._refusals.pop(sequence, None)
        hit = self._cached_pages(sequence)
        missing = self._pages(len(sequence.tokens)) - hit
        tables = []
        for pool in self.pools:
            first = self._first_visible(pool, hit * self.page_size)
            found = [pool.find(content) or 0 for content in sequence.page_hashes[first:hit]]
            needed = missing
            if pool.window is not None:
                needed = min(missing, pages_for_window(pool.window, self.page_size) - len(found))
            shortfall = needed + sum(not pool.holders[page] for page in found) - pool.free_count
            if shortfall > 0:
                self._refusals[sequence] = _Refusal(pool, pool.supply + shortfall)
                return False
            tables.append(PageTable([0] * first + found, first))

        sequence.tables = tables
        sequence.computed = sequence.committed = hit * self.page_size
        for pool, table in self._tables(sequence):
            for page in table.held():
                pool.share(page)
        if sequence.next_segment:
            last_page = self.pools[0].find(sequence.page_hashes[hit - 1]) if hit else None
            sequence.tally = self._tallies.get(last_page, Tally())
        return True

    def has_room_for(self, token_counts: list[int]) -> bool:
        """Whether sequences could compute so many more tokens each, with no prefix hit."""
        return all(
            sum(self._pages(min(count, pool.window or count)) + 1 for count in token_counts)
            <= pool.free_count
            for pool in self.pools
        )

    def reserve(self, sequence: Sequence, wanted: int) -> int:
        """Finds room for as many of the next `wanted` tokens as possible, and says how many.

        A segment gets all of its room or none.
        """
        room = min(len(table.pages) + pool.free_count for pool, table in self._tables(sequence))
        end = min(sequence.computed + wanted, room * self.page_size)
        if end < sequence.computed + sequence.next_segment:
            return 0
        for pool, table in self._tables(sequence):
            table.pages += [pool.allocate() for _ in range(self._pages(end) - len(table.pages))]
        return end - sequence.computed

    def commit(self, sequence: Sequence, end: int) -> None:
        """Publishes the pages that are now full, and frees those now behind the window."""
        filled = range(sequence.committed // self.page_size, end // self.page_size)
        sequence.committed = end
        self._hash_pages(sequence, filled.stop)
        if sequence.segment and end <= sequence.prompt_length and end % sequence.segment == 0:
            self._tallies[sequence.tables[0].pages[filled[-1]]] = sequence.tally
        for pool, table in self._tables(sequence):
            for index in filled:
                pool.publish(table.pages[index], sequence.page_hashes[index])
            while table.first_held < self._first_visible(pool, end):
                pool.release(table.pages[table.first_held])
                table.first_held += 1

    def release(self, sequence: Sequence) -> None:
        for pool, table in self._tables(sequence):
            for page in reversed(table.held()):  # so that a prefix outlives what follows it
                pool.release(page)
        sequence.tables = []

    def forget_prefixes(self) -> None:
        for pool in self.pools:
            pool.forget_all()

    def _cached_pages(self, sequence: Sequence) -> int:
        """The longest run of pages that every pool can resume from."""
        if sequence.scores_prompt:  # cached tokens have no logits
            return 0
        # At least the last token is computed, and into a page of the sequence's own.
        most = (len(sequence.tokens) - 1) // self.page_size
        for pool in self.pools:
            if pool.window is None:
                most = self._pages_before_a_miss(pool, sequence, most)
        self._hash_pages(sequence, most)
        usable = [
            not sequence.segment or end % sequence.segment == 0 or end >= sequence.prompt_length
            for end in range(0, (most + 1) * self.page_size, self.page_size)
        ]
        for pool in self.pools:
            last_miss = -1
            for count in range(1, most + 1):
                if pool.find(sequence.page_hashes[count - 1]) is None:
                    last_miss = count - 1
                first = self._first_visible(pool, count * self.page_size)
                usable[count] &= last_miss < first
        return max(count for count in range(most + 1) if usable[count])

    def _pages_before_a_miss(self, pool: PagePool, sequence: Sequence, most: int) -> int:
        """Hashes no further than that, so that a new prompt costs little however long it is."""
        hashes = sequence.page_hashes
        for count in range(most):
            if count == len(hashes):
                self._hash_pages(sequence, count + 1)
            if pool.find(hashes[count]) is None:
                return count
        return most

    def _hash_pages(self, sequence: Sequence, count: int) -> None:
        hashes = sequence.page_hashes
        for start in range(len(hashes) * self.page_size, count * self.page_size, self.page_size):
            before = hashes[-1] if hashes else sequence.cache_salt + bytes([sequence.extended_rope])
            if sequence.segment and start < sequence.prompt_length and not start % sequence.segment:
                # Selection sees the whole segment, so each of its pages depends on all of it.
                end = min(start + sequence.segment, sequence.prompt_length)
                segment = array("i", sequence.tokens[start:end]).tobytes()
                before = hashlib.sha256(b"sparse" + before + segment).digest()
            tokens = array("i", sequence.tokens[start : start + self.page_size])
            hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())

    def _first_visible(self, pool: PagePool, position: int) -> int:
        return 0 if pool.window is None else max(0, position - pool.window + 1) // self.page_size

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _tables(self, sequence: Sequence) -> Iterator[tuple[PagePool, PageTable]]:
        return zip(self.pools, sequence.tables, strict=True)
