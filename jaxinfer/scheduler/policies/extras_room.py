"""A step has room for only so many adapters, steering vectors and hidden states."""

from typing import NamedTuple

from jaxinfer.scheduler.policies.policy import Policy
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.sequence import NO_SLOT, Sequence


class ExtrasLimits(NamedTuple):
    adapters: int
    adapters_with_embeddings: int
    steering_vectors: int
    # One layer's output for one token is a state. Half are for decodes, and half for prompts.
    hidden_states: int
    tokens_per_decode: int


class ExtrasRoom(Policy):
    """All sequences that have a slot fit together, so the runner has room for any batch of them."""

    def __init__(self, limits: ExtrasLimits) -> None:
        self._limits = limits
        self._admitted: set[Sequence] = set()
        self._prompt_states_left = limits.hidden_states // 2

    def may_admit(self, sequence: Sequence) -> bool:
        if not sequence.extras:
            return True
        self._admitted = {other for other in self._admitted if other.slot != NO_SLOT}
        every = [other.extras for other in (sequence, *self._admitted) if other.extras]
        distinct = set(every)
        limits = self._limits
        adapters = {extras.adapter for extras in distinct if extras.adapter}
        with_embeddings = {extras.adapter for extras in distinct if extras.has_embeddings}
        vectors = {vector for extras in distinct for _, vector in extras.steering}
        states = limits.tokens_per_decode * sum(len(extras.hidden_layers) for extras in every)
        return (
            len(adapters) <= limits.adapters
            and len(with_embeddings) <= limits.adapters_with_embeddings
            and len(vectors) <= limits.steering_vectors
            and states <= limits.hidden_states // 2
        )

    def on_admit(self, sequence: Sequence) -> None:
        if sequence.extras:
            self._admitted.add(sequence)

    def on_finish(self, sequence: Sequence) -> None:
        self._admitted.discard(sequence)

    def limit_chunk(self, sequence: Sequence, wanted: int) -> int:
        if not (sequence.needs_prompt_states and sequence.extras):
            return wanted
        num_layers = len(sequence.extras.hidden_layers)
        count = min(wanted, self._prompt_states_left // num_layers)
        self._prompt_states_left -= count * num_layers
        return max(1, count)  # One token fits into the room that is kept for its decodes.

    def extend_batch(self, scheduled: ScheduledBatch, running: list[Sequence]) -> None:
        self._prompt_states_left = self._limits.hidden_states // 2
