"""What a runner asks of whatever makes its drafts."""

from collections.abc import Iterator
from typing import Any

from jaxtyping import Array, Float

from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import Batch


class Proposer:
    """A draft can only cost time: no token is kept unless the target samples it too."""

    def on_batch(self, batch: Batch) -> None:
        """Takes each batch before its step, for its new sequences, pages and tokens."""

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        """Up to `count` tokens to follow each slot's last, which is at the given position.

        Their pages have room for that many.
        """
        raise NotImplementedError

    def observe(
        self, batch: Batch, hidden: Float[Array, "rows hidden"], drafts: Drafts | None
    ) -> None:
        """Follows each step. In `hidden`, a decode's row is followed by those of its drafts."""

    def allocate(self, pages: int) -> None:
        """Takes the size of the target's widest pool, and allocates its own arrays."""

    def release(self) -> None:
        """Frees its KV cache, while the engine sleeps."""

    def reset(self) -> None:
        """Replaces its arrays after that, or after a step has failed."""

    def calls(self, hidden: Float[Array, "rows hidden"]) -> Iterator[Any]:
        """Its programs and their arguments, for compiling ahead of time."""
        return iter(())

    def warm_up(self, hidden: Float[Array, "rows hidden"]) -> None:
        """Runs those programs on padding."""

    @property
    def device_bytes(self) -> int:
        """On the fullest device, without pages."""
        return 0
