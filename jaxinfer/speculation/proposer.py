"""What a runner asks of whatever makes its drafts."""

from jaxtyping import Array, Float

from jaxinfer.scheduler.plan import Chunk


class Proposer:
    """A draft can only cost time: no token is kept unless the target samples it too."""

    def hear(self, chunk: Chunk) -> None:
        """Takes each chunk before its step, for its `news`."""

    def propose(self, chunks: list[Chunk], count: int) -> list[list[int]]:
        """Up to `count` tokens to follow each chunk. Their pages have room for that many."""
        raise NotImplementedError

    def observe(self, chunks: list[Chunk], hidden: Float[Array, "rows width"], extra: int) -> None:
        """Follows each step. In `hidden`, a chunk's rows are followed by `extra` for its drafts."""

    def allocate(self, pages: int) -> None:
        """Takes the size of the target's widest pool, and starts afresh."""

    def warm_up(self, hidden: Float[Array, "rows width"]) -> None:
        pass

    @property
    def device_bytes(self) -> int:
        """On the fullest device, without pages."""
        return 0
