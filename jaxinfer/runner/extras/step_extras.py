"""The host's side: what each slot's sequence asks for, and a batch's extra inputs."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxinfer.config import EngineConfig
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.runner.arrays import upload
from jaxinfer.runner.extras.adapter_slots import AdapterSlots, AdapterSource
from jaxinfer.runner.extras.hidden_states import PendingStates, Span, state_indices, wanted_spans
from jaxinfer.runner.extras.in_step import AdapterInputs, ExtraInputs, InspectionInputs, States
from jaxinfer.runner.programs import Call, Compiler, named
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.step_inputs import PLAIN, Bucket, Drafts, Variant
from jaxinfer.scheduler.batch import Batch, Extras, NewSequence
from jaxinfer.scheduler.policies.extras_room import ExtrasLimits

# A step returns this much of hidden states, unless one layer of its largest size takes more.
HIDDEN_STATE_BYTES = 64 << 20
_NONE = Extras()


def extras_limits(config: EngineConfig, spec: ModelSpec, shapes: StepShapes) -> ExtrasLimits:
    num_layers = len(spec.layers)
    tokens_per_decode = 1 + shapes.draft_tokens
    # On a GPU the KV cache takes all that is left, so each whole table must be set aside now.
    with_embeddings = config.max_loras_with_embeddings or (config.max_loras if shapes.on_cpu else 1)
    return ExtrasLimits(
        adapters=config.max_loras,
        adapters_with_embeddings=min(with_embeddings, config.max_loras),
        steering_vectors=max(shapes.max_sequences, num_layers),
        hidden_states=max(
            min(HIDDEN_STATE_BYTES // (4 * spec.hidden_size), num_layers * shapes.largest_step),
            shapes.largest_step,
            2 * num_layers * tokens_per_decode,
        ),
        tokens_per_decode=tokens_per_decode,
    )


class StepExtras:
    def __init__(
        self,
        compiler: Compiler,
        spec: ModelSpec,
        limits: ExtrasLimits,
        adapters: AdapterSource | None,
        outputs_first: bool,
    ) -> None:
        self._spec = spec
        self._limits = limits
        self._is_deterministic = compiler.deterministic
        self._vectors_like: Any = jax.ShapeDtypeStruct(
            (limits.steering_vectors, spec.hidden_size), "float32", sharding=sharding(compiler.mesh)
        )
        self._adapters = adapters and AdapterSlots(
            compiler,
            spec,
            adapters,
            limits.adapters,
            limits.adapters_with_embeddings,
            outputs_first,
        )
        self._first_rows = compiler.program_family(
            lambda num_rows, count: named("first_states", _first_rows, count)
        )
        self.release()

    def release(self) -> None:
        """Forgets every sequence, and frees the devices' memory until it is next needed."""
        self._by_slot: dict[int, Extras] = {}
        self._vectors: Array | None = None
        self._vector_indices: dict[bytes, int] = {}
        if self._adapters:
            self._adapters.release()

    @property
    def device_bytes(self) -> int:
        """The most that it may hold. Two steps' hidden states can be alive at once."""
        num_rows = self._limits.steering_vectors + 2 * self._limits.hidden_states
        adapter_bytes = self._adapters.device_bytes if self._adapters else 0
        return adapter_bytes + 4 * self._spec.hidden_size * num_rows

    @property
    def warm_variants(self) -> list[Variant]:
        """Those that `warmup` compiles. Steering and hidden states are too rare to double it."""
        return [PLAIN, self._variant(has_adapters=True)] if self._adapters else [PLAIN]

    def add_sequence(self, new: NewSequence) -> None:
        if new.extras:
            self._by_slot[new.slot] = new.extras
        else:
            self._by_slot.pop(new.slot, None)

    def variant_for(self, batch: Batch) -> Variant:
        if not self._by_slot:
            return PLAIN
        rows = set(self._of_rows(batch))
        return self._variant(
            has_adapters=any(extras.adapter for extras in rows),
            is_inspected=any(extras.steering or extras.hidden_layers for extras in rows),
        )

    def has_plain_rows(self, batch: Batch) -> bool:
        """Whether any row computes the base model, and so shares pages with plain steps."""
        return any(not (extras.adapter or extras.steering) for extras in self._of_rows(batch))

    def inputs(
        self, bucket: Bucket, weights: Weights, batch: Batch, spans: list[Span]
    ) -> ExtraInputs:
        """It first puts the batch's adapters and vectors on the devices."""
        rows = self._of_rows(batch)
        if self._adapters:
            self._adapters.load(extras.adapter for extras in rows if extras.adapter)
        return self._inputs(bucket, weights, rows, spans)

    def padding(self, bucket: Bucket, weights: Weights) -> ExtraInputs:
        """It is enough to compile a step, and allocates nothing."""
        return self._inputs(bucket, weights, [], [], abstract=True)

    def probe_inputs(self, bucket: Bucket, weights: Weights, positions: list[int]) -> ExtraInputs:
        """Every row has one made-up adapter, from slots in turn, and one made-up vector. A token
        keeps the state of a layer that its position decides. `prepare_probe` comes first."""
        num_layers = len(self._spec.layers)
        vector = np.linspace(-0.1, 0.1, self._spec.hidden_size, dtype=np.float32).tobytes()
        rows = [Extras(steering=((0, vector), (num_layers - 1, vector)))] * bucket.rows
        spans = [
            Span(range(index, index + 1), (position % num_layers,), index)
            for index, position in enumerate(positions)
        ]
        inputs = self._inputs(bucket, weights, rows, spans)
        if self._adapters and inputs.adapters:
            slots = np.asarray(inputs.adapters.slots)
            slots[0] = (np.arange(bucket.rows) + positions[0]) % self._adapters.num_slots
        return inputs

    def prepare_probe(self) -> None:
        if self._adapters:
            self._adapters.fill_at_random()

    def spans(self, batch: Batch, drafts: Drafts | None) -> list[Span]:
        return wanted_spans(batch, self._limits.tokens_per_decode if drafts else 1, self._by_slot)

    def read_states(self, spans: list[Span], states: States) -> PendingStates:
        """Starts the transfer of the rows that hold states, in one of a few sizes."""
        count = 1 << (spans[-1].end - 1).bit_length()
        if count < len(states):
            states = self._first_rows(len(states), count)(states)
        states.copy_to_host_async()
        return PendingStates(spans, states)

    def own_heads(self, batch: Batch) -> dict[int, Array]:
        """By slot, the LM heads that the batch's adapters have."""
        if not (self._adapters and self._by_slot):
            return {}
        digests = zip(_slots_of(batch), (own.adapter for own in self._of_rows(batch)), strict=True)
        heads = {slot: self._adapters.head_of(digest) for slot, digest in digests if digest}
        return {slot: head for slot, head in heads.items() if head is not None}

    def calls(self) -> Iterator[Call]:
        if self._adapters:
            yield self._adapters.loading_call()

    def _variant(self, has_adapters: bool, is_inspected: bool = False) -> Variant:
        if self._is_deterministic and (has_adapters or is_inspected):
            # With one program, a request's rounding cannot depend on what the others ask for.
            return Variant(self._adapters is not None, True)
        return Variant(has_adapters, is_inspected)

    def _of_rows(self, batch: Batch) -> list[Extras]:
        return [self._by_slot.get(slot, _NONE) for slot in _slots_of(batch)]

    def _inputs(
        self,
        bucket: Bucket,
        weights: Weights,
        rows: list[Extras],
        spans: list[Span],
        abstract: bool = False,
    ) -> ExtraInputs:
        rows = rows + [_NONE] * (bucket.rows - len(rows))
        adapters = None
        if bucket.variant.has_adapters:
            assert self._adapters
            slots = np.array([self._adapters.places_of(own.adapter) for own in rows], np.int32)
            tables = self._adapters.describe_tables if abstract else self._adapters.tables
            adapters = AdapterInputs(tables(weights.embedding), slots.T.copy())
        inspection = None
        if bucket.variant.is_inspected:
            wanted = [vector for own in rows for _, vector in own.steering]
            vectors = self._vectors_like if abstract else self._load_vectors(wanted)
            inspection = self._inspection(bucket, vectors, rows, spans)
        return ExtraInputs(adapters, inspection)

    def _inspection(
        self, bucket: Bucket, vectors: Array, rows: list[Extras], spans: list[Span]
    ) -> InspectionInputs:
        num_layers = len(self._spec.layers)
        vector_indices = np.full((num_layers, bucket.rows), vectors.shape[0], np.int32)
        for row, extras in enumerate(rows):
            for layer, vector in extras.steering:
                vector_indices[layer, row] = self._vector_indices[vector]
        num_states = min(bucket.tokens * num_layers, self._limits.hidden_states)
        indices = state_indices(spans, num_layers, bucket.tokens, num_states)
        return InspectionInputs(vectors, vector_indices, indices, num_states)

    def _load_vectors(self, wanted: list[bytes]) -> Array:
        """The table is sent again only when a batch has a vector that it lacks."""
        if self._vectors is None or not self._vector_indices.keys() >= set(wanted):
            self._vector_indices = {vector: n for n, vector in enumerate(dict.fromkeys(wanted))}
            table = np.zeros(self._vectors_like.shape, np.float32)
            for vector, index in self._vector_indices.items():
                table[index] = np.frombuffer(vector, np.float32)
            self._vectors = upload(table, self._vectors_like.sharding)
        return self._vectors


def _slots_of(batch: Batch) -> list[int]:
    return batch.decodes.slots + [chunk.slot for chunk in batch.chunks]


def _first_rows(count: int, states: States) -> States:
    return states[:count]
