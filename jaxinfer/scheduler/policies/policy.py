"""The hooks through which a feature takes part in scheduling."""

from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import Sequence


class Policy:
    """By default a hook does nothing."""

    def holds_back(self, sequence: Sequence) -> bool:
        """Whether the policy keeps a new sequence, to queue it later."""
        return False

    def may_admit(self, sequence: Sequence) -> bool:
        """Whether the sequence may run beside those that have a slot. A lone one always may."""
        return True

    def on_admit(self, sequence: Sequence) -> None:
        """The sequence has a slot and its cached prefix, at first or after a preemption."""

    def on_finish(self, sequence: Sequence) -> None:
        """The sequence has ended, whether or not it ever ran."""

    def must_wait_for_previous_step(self, running: list[Sequence]) -> bool:
        """Whether the next batch depends on tokens that have not reached the host.

        All sequences then wait, or the batch would split in two that take turns.
        """
        return False

    def claim_step(self, running: list[Sequence], is_idle: bool) -> tuple[Sequence, int] | None:
        """A sequence that is to have the next step to itself, and its number of tokens.

        It is asked before anything else is scheduled, and again with `is_idle` if nothing was.
        """
        return None

    def stays_out_of_shared_step(self, sequence: Sequence) -> bool:
        """Whether the sequence's next tokens must wait for a step that the policy claims."""
        return False

    def holds_up_admission(self, running: list[Sequence]) -> bool:
        """Whether the waiting sequences are to stay in their queues for now."""
        return False

    def limit_chunk(self, sequence: Sequence, wanted: int) -> int:
        """How many of the sequence's next `wanted` tokens one step may compute: at least one."""
        return wanted

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        """Adds what the feature needs to a batch whose rows are settled."""
