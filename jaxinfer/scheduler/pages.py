"""The page allocator: reference counts for one pool, and its pages by the hash of their content."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass(frozen=True)
class CompressedPool:
    """Names the pool of the layers that evict down to one budget."""

    index: int  # Among such pools.
    budget: int  # After a long prompt.


# Layers that keep equally many tokens share their page numbers. A pool is named by its layers'
# window or budget, and by None if they keep every token.
PoolName = int | CompressedPool | None


def window_of(pool: PoolName) -> int | None:
    return pool if isinstance(pool, int) else None


class PagePool:
    """A free page keeps its content, and stays findable, until it is handed out again."""

    def __init__(self, size: int, window: int | None) -> None:
        self.size = size
        self.window = window
        self.ref_counts = [0] * size
        self.num_claimed = 0  # How often a page was published, or taken back from the free ones.
        self._free = OrderedDict.fromkeys(range(size))  # The first is the next to be reused.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def supply(self) -> int:
        """Rises by one with each page that could bring a waiting sequence nearer to fitting: a
        free one, or one with known content that another sequence holds and it might share."""
        return len(self._free) + self.num_claimed

    def first_visible(self, position: int, page_size: int) -> int:
        """The first page of a sequence that the query at this position can see."""
        return 0 if self.window is None else max(0, position - self.window + 1) // page_size

    def is_exclusive(self, page: int) -> bool:
        """Whether the page has one holder, and the prefix cache cannot give it to another."""
        return self.ref_counts[page] == 1 and page not in self._hash_by_page

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        self.forget(page)
        self.ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        if not self.ref_counts[page]:
            del self._free[page]
            self.num_claimed += 1
        self.ref_counts[page] += 1

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._hash_by_page)

    def find(self, content_hash: bytes) -> int | None:
        return self._page_by_hash.get(content_hash)

    def publish(self, page: int, content_hash: bytes) -> None:
        """Makes a full page findable. It replaces a twin, which might be evicted sooner."""
        if (twin := self.find(content_hash)) is not None:
            self.forget(twin)
        self._page_by_hash[content_hash] = page
        self._hash_by_page[page] = content_hash
        self.num_claimed += 1

    def forget_all(self) -> None:
        self._page_by_hash.clear()
        self._hash_by_page.clear()

    def forget(self, page: int) -> None:
        if (content_hash := self._hash_by_page.pop(page, None)) is not None:
            del self._page_by_hash[content_hash]
