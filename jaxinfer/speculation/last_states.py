"""The target's latest hidden states for each slot, from which a proposer starts its drafts."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.model.sharding import sharding
from jaxinfer.runner.arrays import bytes_per_device, zeros
from jaxinfer.runner.programs import Call, Compiler
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import Batch


class LastHiddenStates:
    """A slot has a state for its last token and one for each draft, since it is not yet known how
    many drafts will be accepted. They stay on the target's devices."""

    def __init__(self, hidden_size: int, shapes: StepShapes, compiler: Compiler) -> None:
        self._shapes = shapes
        shape = (shapes.max_sequences, 1 + shapes.draft_tokens, hidden_size)
        self._description = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(compiler.mesh))
        self._first_positions: dict[int, int] = {}  # The position of each slot's first state.
        self._store = compiler.program(_store_states, donate=(0,))
        self._gather = compiler.program_family(lambda num_rows: _gather_states)

    @property
    def device_bytes(self) -> int:
        return bytes_per_device(self._description)

    def reset(self) -> None:
        self._states = zeros(self._description)

    def store(self, batch: Batch, hidden: Array, drafts: Drafts | None) -> None:
        decodes = batch.decodes
        chunks = batch.chunks
        num_drafts = self._shapes.draft_tokens if drafts else 0
        num_slots = self._shapes.max_sequences
        slots = decodes.slots + [chunk.slot for chunk in chunks]
        row_counts = [1 + num_drafts] * len(decodes) + [len(chunk.token_ids) for chunk in chunks]
        # A step with chunks has no drafts, so this is a decode's first row or a chunk's last.
        first_rows = padded(np.cumsum(row_counts) - num_drafts - 1, num_slots)
        padded_slots = padded(slots, num_slots, filler=num_slots)
        self._states = self._store(self._states, hidden, padded_slots, first_rows)
        positions = decodes.positions + [chunk.end - 1 for chunk in chunks]
        self._first_positions.update(zip(slots, positions, strict=True))

    def before(self, slots: list[int], positions: list[int], num_rows: int) -> Array:
        """The states from which the tokens at these positions were sampled, and then padding."""
        num_accepted = [
            position - 1 - self._first_positions[slot]
            for slot, position in zip(slots, positions, strict=True)
        ]
        gather = self._gather(num_rows)
        return gather(self._states, padded(slots, num_rows), padded(num_accepted, num_rows))

    def calls(self, hidden: Array) -> Iterator[Call]:
        every_slot = padded([], self._shapes.max_sequences)
        yield self._store, (self._states, hidden, every_slot, every_slot)
        for num_rows in self._shapes.drafting_buckets:
            rows = padded([], num_rows)
            yield self._gather(num_rows), (self._states, rows, rows)


def _store_states(states: Array, hidden: Array, slots: Array, first_rows: Array) -> Array:
    """Copies consecutive rows of `hidden` into each slot. A slot past the last is padding."""
    rows = first_rows[:, None] + np.arange(states.shape[1], dtype=np.int32)
    return states.at[slots].set(hidden[rows], mode="drop")


def _gather_states(states: Array, slots: Array, num_accepted: Array) -> Array:
    return states[slots, num_accepted]
