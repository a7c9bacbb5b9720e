"""Speculative decoding: which steps check drafts, and taking in the accepted ones.

The runner's proposer makes the drafts, and the sampler decides which of them are accepted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxinfer.scheduler.batch import BatchResult, DraftResult
from jaxinfer.scheduler.counts import Counts
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.policies.back_off import BackOff
from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import Sequence

_NO_DRAFTS = DraftResult(num_drafts=0, accepted_rows=[])


class DraftLimits(NamedTuple):
    num_tokens: int  # For each sequence.
    max_sequences: int  # A larger batch gets no drafts.
    max_length: int  # Of a page table.


@dataclass(slots=True)
class _State:
    may_speculate: bool = True
    back_off: BackOff = field(default_factory=BackOff)
    drafts_in_flight: bool = False
    num_tokens_sent: int = 0  # To the proposer.


class Speculation(Policy):
    def __init__(self, limits: DraftLimits, cache: KVCache, counts: Counts) -> None:
        self._limits = limits
        self._cache = cache
        self._counts = counts
        self._states: dict[Sequence, _State] = {}

    def on_admit(self, sequence: Sequence) -> None:
        state = self._states.setdefault(sequence, _State())
        state.drafts_in_flight = False
        state.num_tokens_sent = 0

    def on_finish(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def must_wait_for_previous_step(self, running: list[Sequence]) -> bool:
        """Drafts follow from the last token, and accepted ones move the next position."""
        return any(
            self._states[sequence].drafts_in_flight
            or (sequence.has_token_in_flight and self._wants_drafts(sequence, running))
            for sequence in running
        )

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        self._send_new_token_ids(scheduled)
        if not scheduled.prefilling:
            self._make_room_for_drafts(scheduled, running)

    def commit_drafts(
        self, scheduled: ScheduledBatch, result: BatchResult
    ) -> Iterator[tuple[Sequence, int]]:
        """Follows the commit of the decodes. For each accepted draft, it appends the token that
        was sampled after it, and yields the sequence and that token's row.

        Tokens come one at a time, so that the caller can finish a sequence at any of them, and no
        page is published with a token past the end.
        """
        for number, sequence in enumerate(scheduled.decoding):
            if scheduled.is_stale_decode(number):
                continue
            state = self._states[sequence]
            num_drafts, accepted_rows = result.drafts[number] if result.drafts else _NO_DRAFTS
            num_accepted = 0
            for row in accepted_rows:
                self._append(sequence, result.sampled.token_ids[row])
                num_accepted += 1
                yield sequence, row
                if sequence.is_finished:
                    num_drafts = num_accepted  # The rest were neither right nor wrong.
                    break
            self._cache.accept_drafts(sequence, num_accepted)
            self._counts.drafted_tokens += num_drafts
            self._counts.accepted_tokens += num_accepted
            state.back_off.record(num_drafts, num_accepted)
            state.drafts_in_flight = False

    def disable_for(self, sequence: Sequence) -> None:
        """No step that holds the sequence has drafts again."""
        self._states[sequence].may_speculate = False

    def _append(self, sequence: Sequence, token: int) -> None:
        """The sequence's last token was also the draft, so the step has computed it."""
        sequence.num_computed_tokens += 1
        self._cache.commit(sequence, sequence.num_computed_tokens)
        sequence.token_ids.append(token)
        self._counts.computed_tokens += 1
        self._counts.generated_tokens += 1

    def _send_new_token_ids(self, scheduled: ScheduledBatch) -> None:
        for sequence in scheduled.sequences:
            state = self._states[sequence]
            new_token_ids = sequence.token_ids[state.num_tokens_sent :]
            scheduled.batch.new_token_ids[sequence.slot] = new_token_ids
            state.num_tokens_sent = len(sequence.token_ids)

    def _wants_drafts(self, sequence: Sequence, running: list[Sequence]) -> bool:
        if len(running) > self._limits.max_sequences:
            return False
        if not self._cache.may_fit_drafts(self._limits.num_tokens):
            return False
        has_use = sequence.num_computed_tokens + 1 < sequence.max_length
        is_paused = self._states[sequence].back_off.pause
        return has_use and self._may_have_drafts(sequence) and not is_paused

    def _may_have_drafts(self, sequence: Sequence) -> bool:
        """The masks for the drafts' positions would depend on the drafts."""
        last_position = sequence.num_computed_tokens + self._limits.num_tokens
        is_unmasked = last_position < sequence.first_masked_position
        return is_unmasked and self._states[sequence].may_speculate

    def _make_room_for_drafts(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        """A step has room for drafts in every row or in none, and never preempts to get it."""
        decoding = scheduled.decoding
        rows = [row for row, seq in enumerate(decoding) if self._wants_drafts(seq, running)]
        if not rows or not all(map(self._reserve, decoding)):
            return
        scheduled.batch.draft_rows = rows
        for sequence in decoding:
            scheduled.add_new_pages(sequence)
            self._states[sequence].drafts_in_flight = True

    def _reserve(self, sequence: Sequence) -> bool:
        num_tokens = self._limits.num_tokens
        limit = min(self._limits.max_length, sequence.rope_limit)
        host_knows_token = sequence.num_computed_tokens == len(sequence.token_ids)
        return (
            host_knows_token
            and self._may_have_drafts(sequence)
            and sequence.num_computed_tokens + num_tokens <= limit
            and self._cache.reserve_drafts(sequence, num_tokens)
        )
