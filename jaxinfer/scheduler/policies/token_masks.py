"""Rows whose sampling depends on their last token. Each is sent with the tokens that a grammar, a
thinking budget or its bad words ban next, and with its logits processors."""

import sys

from jaxinfer.scheduler.batch import LogitsProcessors
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import NO_SLOT, Sequence


class TokenMasks(Policy):
    def __init__(self) -> None:
        self._constrained: set[Sequence] = set()  # Most steps have none, and then cost nothing.

    def on_admit(self, sequence: Sequence) -> None:
        if sequence.first_masked_position < sys.maxsize:
            self._constrained.add(sequence)

    def on_finish(self, sequence: Sequence) -> None:
        self._constrained.discard(sequence)

    def must_wait_for_previous_step(self, running: list[Sequence]) -> bool:
        """A mask follows from the last sampled token."""
        return any(
            sequence.slot != NO_SLOT
            and sequence.has_token_in_flight
            and sequence.num_computed_tokens + 1 >= sequence.first_masked_position
            for sequence in self._constrained
        )

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        batch = scheduled.batch
        for sequence in scheduled.sequences if self._constrained else ():
            if sequence.token_mask is not None:
                batch.masks[sequence.slot] = sequence.token_mask
            if functions := sequence.params.logits_processors:
                batch.processors[sequence.slot] = LogitsProcessors(functions, sequence.history())
