"""Drafts from an MLP speculator, which may run on fewer devices than the target."""

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.model.sharding import sharding
from jaxinfer.runner.programs import Compiler, Program, bytes_per_device, zeros
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.scheduler.plan import Chunk
from jaxinfer.speculation.mlp import Speculator, SpeculatorSpec, speculate
from jaxinfer.speculation.proposer import Proposer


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
        shape = (shapes.max_sequences, 1 + shapes.draft_tokens, spec.width)
        self._empty = jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(target.mesh))
        self._first_positions: dict[int, int] = {}
        self._keep = target.program(_keep, donate=(0,))
        self._pick = target.program(_pick)
        self._speculate = speculator_program(own, spec, shapes.draft_tokens)

    def allocate(self, pages: int) -> None:
        self._states = zeros(self._empty)

    def hear(self, chunk: Chunk) -> None:
        if chunk.news and not chunk.news.start:
            self._first_positions.pop(chunk.slot, None)

    def propose(self, chunks: list[Chunk], count: int) -> list[list[int]]:
        # A sequence that has resumed from the prefix cache has no state yet.
        ready = [chunk for chunk in chunks if chunk.slot in self._first_positions]
        rows = self._draft(ready, self._shapes.rows_for(len(chunks)))
        drafts = {chunk.slot: row[:count] for chunk, row in zip(ready, rows, strict=False)}
        return [drafts.get(chunk.slot, []) for chunk in chunks]

    def observe(self, chunks: list[Chunk], hidden: Array, extra: int) -> None:
        size = self._shapes.max_sequences
        last_rows = np.cumsum([len(chunk.tokens) + extra for chunk in chunks]) - extra - 1
        slots = padded([chunk.slot for chunk in chunks], size, filler=size)
        self._states = self._keep(None, self._states, hidden, slots, padded(last_rows, size))
        self._first_positions |= {chunk.slot: chunk.end - 1 for chunk in chunks}

    def warm_up(self, hidden: Array) -> None:
        self.observe([], hidden, 0)
        for size in self._shapes.drafting_buckets:
            self._draft([], size)

    @property
    def device_bytes(self) -> int:
        return bytes_per_device((self._weights, self._empty))

    def _draft(self, chunks: list[Chunk], size: int) -> list[list[int]]:
        slots = padded([chunk.slot for chunk in chunks], size)
        accepted = [chunk.start - 1 - self._first_positions[chunk.slot] for chunk in chunks]
        states = self._pick(size, self._states, slots, padded(accepted, size))
        states = jax.device_put(states, self._own_devices)
        tokens = padded([chunk.tokens[0] for chunk in chunks], size)
        return np.asarray(self._speculate(size, self._weights, states, tokens)).tolist()


def speculator_program(compiler: Compiler, spec: SpeculatorSpec, count: int) -> Program:
    """(weights, states, tokens) -> drafts"""

    def draft(weights: Speculator, states: Array, tokens: Array) -> Array:
        return speculate(spec, count, weights, states, tokens)[0]

    return compiler.program(draft)


def _keep(states: Array, hidden: Array, slots: Array, first_rows: Array) -> Array:
    rows = first_rows[:, None] + np.arange(states.shape[1], dtype=np.int32)
    return states.at[slots].set(hidden[rows], mode="drop")


def _pick(states: Array, slots: Array, accepted: Array) -> Array:
    return states[slots, accepted]
