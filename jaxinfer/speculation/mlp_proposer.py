"""Drafts from an MLP speculator, which may run on fewer devices than the target."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.model.sharding import sharding
from jaxinfer.runner.programs import Call, Compiler, bytes_per_device, zeros
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.scheduler.batch import Batch
from jaxinfer.speculation.mlp import SpeculatorSpec, SpeculatorWeights, speculate


class MlpProposer(Proposer):
    """Keeps the target's last hidden states on its devices, and feeds them to the speculator."""

    def __init__(
        self,
        spec: SpeculatorSpec,
        weights: SpeculatorWeights,
        shapes: StepShapes,
        target_compiler: Compiler,
        draft_compiler: Compiler,
    ) -> None:
        self._weights = weights
        self._shapes = shapes
        self._draft_sharding = sharding(draft_compiler.mesh)
        # A slot has a state for its last token and one for each draft, since it is not yet known
        # how many drafts will be accepted.
        shape = (shapes.max_sequences, 1 + shapes.draft_tokens, spec.hidden_size)
        self._states_shape = jax.ShapeDtypeStruct(
            shape, "float32", sharding=sharding(target_compiler.mesh)
        )
        self._first_positions: dict[int, int] = {}  # The position of each slot's first state.
        self._last_token_ids: dict[int, int] = {}
        self._store = target_compiler.program(_store_states, donate=(0,))
        self._gather = target_compiler.program_family(lambda num_rows: _gather_states)
        self._speculate = draft_compiler.program_family(
            lambda num_rows: make_draft_function(spec, shapes.draft_tokens)
        )

    def allocate(self, pages: int) -> None:
        self.reset()

    def reset(self) -> None:
        self._states = zeros(self._states_shape)

    def on_batch(self, batch: Batch) -> None:
        for slot, token_ids in batch.new_token_ids.items():
            if token_ids:
                self._last_token_ids[slot] = token_ids[-1]

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        rows = self._draft(slots, positions, self._shapes.rows_for(len(slots)))
        return [row[:count] for row in rows[: len(slots)]]

    def observe(self, batch: Batch, hidden: Array, num_drafts: int) -> None:
        decodes = batch.decodes
        chunks = batch.chunks
        num_slots = self._shapes.max_sequences
        slots = decodes.slots + [chunk.slot for chunk in chunks]
        row_counts = [1 + num_drafts] * len(decodes) + [len(chunk.token_ids) for chunk in chunks]
        # A step with chunks has no drafts, so this is a decode's first row or a chunk's last.
        first_rows = padded(np.cumsum(row_counts) - num_drafts - 1, num_slots)
        padded_slots = padded(slots, num_slots, filler=num_slots)
        self._states = self._store(self._states, hidden, padded_slots, first_rows)
        positions = decodes.positions + [chunk.end - 1 for chunk in chunks]
        self._first_positions.update(zip(slots, positions, strict=True))

    def calls(self, hidden: Array) -> Iterator[Call]:
        every_slot = padded([], self._shapes.max_sequences)
        yield self._store, (self._states, hidden, every_slot, every_slot)
        for num_rows in self._shapes.drafting_buckets:
            rows = padded([], num_rows)
            shape = (num_rows, self._states_shape.shape[2])
            states = jax.ShapeDtypeStruct(shape, "float32", sharding=self._draft_sharding)
            yield self._gather(num_rows), (self._states, rows, rows)
            yield self._speculate(num_rows), (self._weights, states, rows)

    def warm_up(self, hidden: Array) -> None:
        self.observe(Batch(), hidden, 0)
        for num_rows in self._shapes.drafting_buckets:
            self._draft([], [], num_rows)

    @property
    def device_bytes(self) -> int:
        return bytes_per_device((self._weights, self._states_shape))

    def _draft(self, slots: list[int], positions: list[int], num_rows: int) -> list[list[int]]:
        """Returns `num_rows` rows of drafts, of which those past the slots are padding."""
        # The last token was sampled from the state one position before it.
        num_accepted = [
            position - 1 - self._first_positions[slot]
            for slot, position in zip(slots, positions, strict=True)
        ]
        gather = self._gather(num_rows)
        states = gather(self._states, padded(slots, num_rows), padded(num_accepted, num_rows))
        states = jax.device_put(states, self._draft_sharding)
        token_ids = padded([self._last_token_ids[slot] for slot in slots], num_rows)
        return np.asarray(self._speculate(num_rows)(self._weights, states, token_ids)).tolist()


def make_draft_function(
    spec: SpeculatorSpec, num_drafts: int
) -> Callable[[SpeculatorWeights, Array, Array], Array]:
    """Returns the function to compile: `speculate` for a fixed number of drafts, without logits."""

    def draft(weights: SpeculatorWeights, states: Array, token_ids: Array) -> Array:
        drafts, _ = speculate(spec, num_drafts, weights, states, token_ids)
        return drafts

    return draft


def _store_states(states: Array, hidden: Array, slots: Array, first_rows: Array) -> Array:
    """Copies consecutive rows of `hidden` into each slot. A slot past the last is padding."""
    rows = first_rows[:, None] + np.arange(states.shape[1], dtype=np.int32)
    return states.at[slots].set(hidden[rows], mode="drop")


def _gather_states(states: Array, slots: Array, num_accepted: Array) -> Array:
    return states[slots, num_accepted]
