"""Drafts from an MLP speculator, which may run on fewer devices than the target."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.model.sharding import sharding
from jaxinfer.runner.arrays import bytes_per_device
from jaxinfer.runner.programs import Call, Compiler
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.shapes import StepShapes, padded
from jaxinfer.runner.step_inputs import Drafts
from jaxinfer.scheduler.batch import Batch
from jaxinfer.speculation.last_states import LastHiddenStates
from jaxinfer.speculation.mlp import SpeculatorSpec, SpeculatorWeights, speculate


class MlpProposer(Proposer):
    """Feeds the target's last hidden states to the speculator."""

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
        self._hidden_size = spec.hidden_size
        self._states = LastHiddenStates(spec.hidden_size, shapes, target_compiler)
        self._last_token_ids: dict[int, int] = {}
        self._speculate = draft_compiler.program_family(
            lambda num_rows: make_draft_function(spec, shapes.draft_tokens)
        )

    def allocate(self, pages: int) -> None:
        self.reset()

    def reset(self) -> None:
        self._states.reset()

    def on_batch(self, batch: Batch) -> None:
        for slot, token_ids in batch.new_token_ids.items():
            if token_ids:
                self._last_token_ids[slot] = token_ids[-1]

    def propose(self, slots: list[int], positions: list[int], count: int) -> list[list[int]]:
        rows = self._draft(slots, positions, self._shapes.rows_for(len(slots)))
        return [row[:count] for row in rows[: len(slots)]]

    def observe(self, batch: Batch, hidden: Array, drafts: Drafts | None) -> None:
        self._states.store(batch, hidden, drafts)

    def calls(self, hidden: Array) -> Iterator[Call]:
        yield from self._states.calls(hidden)
        for num_rows in self._shapes.drafting_buckets:
            shape = (num_rows, self._hidden_size)
            states = jax.ShapeDtypeStruct(shape, "float32", sharding=self._draft_sharding)
            yield self._speculate(num_rows), (self._weights, states, padded([], num_rows))

    def warm_up(self, hidden: Array) -> None:
        self.observe(Batch(), hidden, None)
        for num_rows in self._shapes.drafting_buckets:
            self._draft([], [], num_rows)

    @property
    def device_bytes(self) -> int:
        return bytes_per_device(self._weights) + self._states.device_bytes

    def _draft(self, slots: list[int], positions: list[int], num_rows: int) -> list[list[int]]:
        """Returns `num_rows` rows of drafts, of which those past the slots are padding."""
        states = self._states.before(slots, positions, num_rows)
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
