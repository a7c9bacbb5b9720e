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
from jaxinfer.speculation.mlp import Speculator, SpeculatorSpec, speculate


class MlpProposer(Proposer):
    def __init__(
        self,
        spec: SpeculatorSpec,
        weights: Speculator,
        shapes: StepShapes,
        target: Compiler,
        own: Compiler,
    ) -> None:
        self._weights, self._shapes, self._own_devices = weights, shapes, sharding(own.mesh)
        # For each slot, the state at its last token and at each draft: any may turn out the last.
        shape = (shapes.max_sequences, 1 + shapes.draft_tokens, spec.hidden_size)
        self._empty = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(target.mesh))
        self._first_positions: dict[int, int] = {}
        self._last_tokens: dict[int, int] = {}
        self._keep = target.program(_keep, donate=(0,))
        self._pick = target.program_family(lambda size: _pick)
        self._speculate = own.program_family(lambda size: drafting(spec, shapes.draft_tokens))

    def allocate(self, pages: int) -> None:
        self._states = zeros(self._empty)

    def on_batch(self, batch: Batch) -> None:
        self._last_tokens |= {slot: new[-1] for slot, new in batch.new_token_ids.items() if new}

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        rows = self._draft(slots, positions, self._shapes.rows_for(len(slots)))
        return [row[:count] for row in rows[: len(slots)]]

    def observe(self, batch: Batch, hidden: Array, num_drafts: int) -> None:
        decodes, chunks, size = batch.decodes, batch.chunks, self._shapes.max_sequences
        slots = decodes.slots + [chunk.slot for chunk in chunks]
        sizes = [1 + num_drafts] * len(decodes) + [len(chunk.token_ids) for chunk in chunks]
        last_rows = padded(np.cumsum(sizes) - num_drafts - 1, size)
        self._states = self._keep(self._states, hidden, padded(slots, size, size), last_rows)
        positions = decodes.positions + [chunk.end - 1 for chunk in chunks]
        self._first_positions.update(zip(slots, positions, strict=True))

    def calls(self, hidden: Array) -> Iterator[Call]:
        every_slot = padded([], self._shapes.max_sequences)
        yield self._keep, (self._states, hidden, every_slot, every_slot)
        for size in self._shapes.drafting_buckets:
            rows, shape = padded([], size), (size, self._empty.shape[2])
            states = jax.ShapeDtypeStruct(shape, "float32", sharding=self._own_devices)
            yield self._pick(size), (self._states, rows, rows)
            yield self._speculate(size), (self._weights, states, rows)

    def warm_up(self, hidden: Array) -> None:
        self.observe(Batch(), hidden, 0)
        for size in self._shapes.drafting_buckets:
            self._draft([], [], size)

    @property
    def device_bytes(self) -> int:
        return bytes_per_device((self._weights, self._empty))

    def _draft(self, slots: list[int], positions: list[int], size: int) -> list[list[int]]:
        accepted = [
            position - 1 - self._first_positions[slot]
            for slot, position in zip(slots, positions, strict=True)
        ]
        states = self._pick(size)(self._states, padded(slots, size), padded(accepted, size))
        states = jax.device_put(states, self._own_devices)
        tokens = padded([self._last_tokens[slot] for slot in slots], size)
        return np.asarray(self._speculate(size)(self._weights, states, tokens)).tolist()


def drafting(spec: SpeculatorSpec, count: int) -> Callable[[Speculator, Array, Array], Array]:
    """(weights, states, tokens) -> drafts"""

    def draft(weights: Speculator, states: Array, tokens: Array) -> Array:
        return speculate(spec, count, weights, states, tokens)[0]

    return draft


def _keep(states: Array, hidden: Array, slots: Array, first_rows: Array) -> Array:
    rows = first_rows[:, None] + np.arange(states.shape[1], dtype=np.int32)
    return states.at[slots].set(hidden[rows], mode="drop")


def _pick(states: Array, slots: Array, accepted: Array) -> Array:
    return states[slots, accepted]
