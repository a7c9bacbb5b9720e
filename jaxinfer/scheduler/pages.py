"""Who holds each page of one pool, and which pages can be found again by their content."""

from collections import OrderedDict


class PagePool:
    """A free page keeps its content, and stays findable, until it is handed out again."""

    def __init__(self, size: int, window: int | None) -> None:
        self.size = size
        self.window = window
        self.holders = [0] * size
        self.num_claimed = 0  # times that a page was published, or taken back from the free ones
        self._free = OrderedDict.fromkeys(range(size))  # first to be reused first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._free)

    @property
    def supply(self) -> int:
        """Rises by one with each page that could bring a waiting sequence nearer to fitting: a
        free one, or one with known content that another sequence holds and it might share."""
        return len(self._free) + self.num_claimed

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        self._forget(page)
        self.holders[page] = 1
        return page

    def share(self, page: int) -> None:
        if not self.holders[page]:
            del self._free[page]
            self.num_claimed += 1
        self.holders[page] += 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._hash_by_page)

    def find(self, content_hash: bytes) -> int | None:
        return self._page_by_hash.get(content_hash)

    def publish(self, page: int, content_hash: bytes) -> None:
        """Makes a full page findable. It replaces a twin, which might be evicted sooner."""
        if (twin := self.find(content_hash)) is not None:
            self._forget(twin)
        self._page_by_hash[content_hash] = page
        self._hash_by_page[page] = content_hash
        self.num_claimed += 1

    def forget_all(self) -> None:
        self._page_by_hash.clear()
        self._hash_by_page.clear()

    def _forget(self, page: int) -> None:
        if (content_hash := self._hash_by_page.pop(page, None)) is not None:
            del self._page_by_hash[content_hash]
