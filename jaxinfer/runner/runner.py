"""Launches batches on one mesh, without waiting for them."""

import functools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Protocol

import jax
from jax.sharding import Mesh

from jaxinfer.config import EngineConfig
from jaxinfer.config.engine import LogprobsMode
from jaxinfer.model.decoder import head_of
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.runner import model_step, page_copies, step_inputs
from jaxinfer.runner.arrays import bytes_per_device, zeros
from jaxinfer.runner.cuts import Cutter
from jaxinfer.runner.extras.hidden_states import PendingStates
from jaxinfer.runner.extras.in_step import ExtraInputs
from jaxinfer.runner.extras.step_extras import StepExtras
from jaxinfer.runner.launched import LaunchedStep
from jaxinfer.runner.model_step import NO_EXTRA_OUTPUTS, ExtraOutputs, StepOutputs, StepState
from jaxinfer.runner.programs import Call, Compiler
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.sampler import Heads, Sampler
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slot_table import PendingUpdates, apply_updates, table_shape
from jaxinfer.runner.step_inputs import PLAIN, Bucket, Drafts, StepInputs, StepShape, Variant
from jaxinfer.scheduler.batch import Batch
from jaxinfer.scheduler.pages import PoolName
from jaxinfer.sparse.plan import SparsePlan
from pallas_kernels import Backend

# Changes to the slot table that a step has no room for, as after a long prefix hit, go before it,
# this many at a time.
EXTRA_UPDATES = 8192
# The kernel interpreter has one state for the whole process, so its steps take turns.
_INTERPRETER_LOCK = threading.Lock()


class StepObserver(Protocol):
    """Sees inside a runner's steps, as `jaxinfer verify` does."""

    extra_outputs: ExtraOutputs

    def on_step(self, inputs: StepInputs, outputs: StepOutputs) -> None: ...


class Runner:
    """Owns the weights, the KV cache and the compiled programs of one replica."""

    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        weights: Weights,
        mesh: Mesh,
        shapes: StepShapes,
        backend: Backend,
        real_ids: Iterable[int],
        sparse: SparsePlan | None,
        compiler: Compiler | None = None,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        self.config = config
        self.spec = spec
        self.weights = weights
        self.mesh = mesh
        self.shapes = shapes
        self.backend = backend
        self.proposer: Proposer | None = None
        self.extras: StepExtras | None = None  # A proposer's runner has none.
        self.compiler = compiler or Compiler(mesh, not config.enforce_eager, config.deterministic)
        self.sampler = Sampler(self.compiler, spec, shapes, real_ids, logprobs_mode)
        self._updates = PendingUpdates(shapes, len(spec.pools))
        self._apply_updates = self.compiler.program(apply_updates, donate=(0,))
        self._copy_pages = page_copies.copy_program(self.compiler, spec, shapes)
        self._step = functools.cache(
            functools.partial(
                model_step.step_program, self.compiler, spec, shapes, backend, sparse=sparse
            )
        )
        self._cutter = None
        if config.kv_compression:
            self._cutter = Cutter(self.compiler, spec, shapes, config.kv_compression)
        self.observer: StepObserver | None = None
        self.weight_bytes = bytes_per_device(weights)

    @property
    def bytes_without_pool(self) -> int:
        """On each device, without the pool."""
        counts_and_biases = 2 * self.shapes.max_sequences * 4 * self.spec.vocab_size
        slot_table = 4 * math.prod(table_shape(self.shapes, len(self.spec.pools)))
        helpers = sum(part.device_bytes for part in (self.proposer, self.extras) if part)
        per_slot = sum(cache.bytes_per_slot(self.mesh.shape) for cache in self.spec.paged_caches)
        recent_queries = self.shapes.max_sequences * per_slot
        return self.weight_bytes + counts_and_biases + slot_table + helpers + recent_queries

    def allocate(self, pages_by_pool: Mapping[PoolName, int], num_states: int = 0) -> None:
        self._empty_state = model_step.describe_state(
            self.spec, self.mesh, self.shapes, pages_by_pool, num_states
        )
        self.state: StepState = zeros(self._empty_state)
        if self.proposer:
            self.proposer.allocate(pages_by_pool[self.spec.widest_window])

    def set_weights(self, weights: Weights) -> None:
        """They have the shapes and shardings of the last, so nothing is compiled again."""
        self.weights = weights

    def launch(self, batch: Batch) -> LaunchedStep:
        """Runs the model and the sampler on a batch, with the proposer's drafts if it has any."""
        if not self.proposer:
            return self.launch_with(batch)
        self.proposer.on_batch(batch)
        drafts = self._propose(self.proposer, batch)
        step = self.launch_with(batch, drafts)
        self.proposer.observe(batch, self.state.hidden, drafts)
        return step

    def launch_with(self, batch: Batch, drafts: Drafts | None = None) -> LaunchedStep:
        """With drafts, every row is a decode and has room for a full set."""
        step = self.sample(batch, drafts, self.compute(batch, drafts))
        if batch.cuts and self._cutter:
            self.state = self._cutter.run(self.state, batch.cuts)
            self._updates.add_cuts(batch.cuts)
        return step

    def sample(self, batch: Batch, drafts: Drafts | None, outputs: StepOutputs) -> LaunchedStep:
        """Samples and scores from the hidden states that `compute` has just left."""
        heads = Heads(head_of(self.weights), self.extras.own_heads(batch) if self.extras else {})
        sampled = self.sampler.sample(heads, self.state, batch, drafts, self._sampled_rows_for)
        targets = self.sampler.score(heads, self.state.hidden, batch)
        states = self._read_states(batch, drafts, outputs)
        outputs = outputs._replace(states=None)  # They must not all be sent to the host.
        return LaunchedStep(self.spec, batch, drafts, outputs, sampled, targets, states)

    def compute(self, batch: Batch, drafts: Drafts | None = None) -> StepOutputs:
        """Runs the model, and samples nothing."""
        self.update_slots(batch)
        if batch.page_copies:
            for packed in page_copies.pack_copies(batch.page_copies, len(self.spec.pools)):
                self._run_page_copies(packed)
        bucket = step_inputs.bucket_for(self.shapes, batch, drafts)
        return self._run_model(self._with_variant(bucket, batch), batch, drafts)

    def update_slots(self, batch: Batch) -> None:
        """Takes the batch's new sequences and pages, which go to the device with the next step."""
        self._updates.add(batch)
        for new in batch.new_sequences:
            self.sampler.add_sequence(new)
            if self.extras:
                self.extras.add_sequence(new)

    def calls(self) -> Iterator[Call]:
        """Every program that it can run, with arguments that hold only padding."""
        nothing = PendingUpdates(self.shapes, len(self.spec.pools))
        for bucket in self._warm_buckets():
            yield self._padding_call(bucket, self.state)
        yield self._apply_updates, (self.state.slot_table, nothing.take(EXTRA_UPDATES))
        yield self._copy_pages, (self.state.caches, page_copies.no_copies(len(self.spec.pools)))
        yield from self.sampler.calls(head_of(self.weights), self.state)
        if self._cutter:
            yield from self._cutter.calls(self.state)
        if self.extras:
            yield from self.extras.calls()
        if self.proposer:
            yield from self.proposer.calls(self.state.hidden)

    def largest_calls(self, state: StepState) -> Iterator[Call]:
        """The programs among which is the one with the most temporaries."""
        shapes = self.shapes
        buckets = [step_inputs.prefill_bucket(shapes, shapes.max_tokens)]
        if shapes.segment:
            buckets.append(step_inputs.sparse_bucket(shapes, shapes.segment, shapes.max_length))
        # Adapters only add to a step's temporaries.
        variant = self._warm_variants[-1]
        for bucket in buckets:
            yield self._padding_call(bucket._replace(variant=variant), state)
        if self._cutter:
            yield next(self._cutter.calls(state))

    def warm_up(self) -> None:
        """Runs the programs on padding, as a GPU loads each and builds its graph on first use."""
        for bucket in self._warm_buckets():
            self._run_model(bucket, Batch())
        self._run_page_copies(page_copies.no_copies(len(self.spec.pools)))
        self.sampler.warm_up(head_of(self.weights), self.state)
        if self.proposer:
            self.proposer.warm_up(self.state.hidden)

    def release(self) -> None:
        """Frees all but the weights. `reset` must come before the next step."""
        for array in jax.tree.leaves(self.state):
            array.delete()  # A traceback may still refer to the old pool.
        self._updates.clear()
        for part in (self.sampler, self.extras, self.proposer):
            if part:
                part.release()

    def reset(self) -> None:
        """Replaces every donated array, since an interrupted step may have taken them along."""
        self.release()
        self.state = zeros(self._empty_state)
        self.sampler.reset()
        if self.proposer:
            self.proposer.reset()

    @property
    def _warm_variants(self) -> list[Variant]:
        return self.extras.warm_variants if self.extras else [PLAIN]

    def _warm_buckets(self) -> Iterator[Bucket]:
        for variant in self._warm_variants:
            yield from step_inputs.every_bucket(self.shapes, variant)

    def _read_states(
        self, batch: Batch, drafts: Drafts | None, outputs: StepOutputs
    ) -> PendingStates | None:
        if not self.extras or outputs.states is None:
            return None
        spans = self.extras.spans(batch, drafts)
        return self.extras.read_states(spans, outputs.states) if spans else None

    def _propose(self, proposer: Proposer, batch: Batch) -> Drafts | None:
        if not batch.draft_rows or not self._can_check_drafts(batch):
            return None
        slots = [batch.decodes.slots[row] for row in batch.draft_rows]
        positions = [batch.decodes.positions[row] for row in batch.draft_rows]
        proposed = proposer.propose(slots, positions, self.shapes.draft_tokens)
        by_slot = dict(zip(slots, proposed, strict=True))
        return [by_slot.get(slot, []) for slot in batch.decodes.slots] if any(proposed) else None

    def _can_check_drafts(self, batch: Batch) -> bool:
        """Only a decode step keeps a state after each draft."""
        if not self.shapes.has_states:
            return True
        bucket = step_inputs.decode_bucket(
            self.shapes, len(batch.decodes), self.shapes.draft_tokens
        )
        return self._shape_for(self._with_variant(bucket, batch)).bucket.kind == "decode"

    def _with_variant(self, bucket: Bucket, batch: Batch) -> Bucket:
        return bucket._replace(variant=self.extras.variant_for(batch)) if self.extras else bucket

    def _run_page_copies(self, packed: page_copies.PackedCopies) -> None:
        self.state = self.state._replace(caches=self._copy_pages(self.state.caches, packed))

    def _shape_for(self, bucket: Bucket) -> StepShape:
        return StepShape(bucket)

    def _sampled_rows_for(self, count: int) -> int:
        return self.shapes.sampled_rows_for(count)

    def _run_model(self, bucket: Bucket, batch: Batch, drafts: Drafts | None = None) -> StepOutputs:
        shape = self._shape_for(bucket)
        capacity = step_inputs.update_capacity(self.shapes, shape.bucket, len(self.spec.pools))
        while len(self._updates) > capacity:
            table = self._apply_updates(self.state.slot_table, self._updates.take(EXTRA_UPDATES))
            self.state = self.state._replace(slot_table=table)
        updates = self._updates.take(capacity)
        inputs = step_inputs.make_inputs(batch, drafts, self.shapes.draft_tokens, shape, updates)
        extras = None
        if self.extras and bucket.variant != PLAIN:
            spans = self.extras.spans(batch, drafts)
            extras = self.extras.inputs(shape.bucket, self.weights, batch, spans)
        if not self.observer:
            return self._run_step(shape.bucket, inputs, extras)
        outputs = self._run_step(shape.bucket, inputs, extras, self.observer.extra_outputs)
        self.observer.on_step(inputs, outputs)
        return outputs

    def _run_step(
        self,
        bucket: Bucket,
        inputs: StepInputs,
        extras: ExtraInputs | None,
        observed: ExtraOutputs = NO_EXTRA_OUTPUTS,
    ) -> StepOutputs:
        step = self._step(bucket, extra=observed)
        packed = step_inputs.pack(inputs)
        interpreted = self.backend == "interpret"
        with _INTERPRETER_LOCK if interpreted else nullcontext():
            self.state, outputs = step(
                self.weights, self.state, self.sampler.last_tokens, packed, extras
            )
            if interpreted:
                jax.block_until_ready(self.state)
        return outputs

    def _padding_call(self, bucket: Bucket, state: StepState) -> Call:
        packed = step_inputs.packed_padding(self.shapes, bucket, len(self.spec.pools))
        extras = None
        if self.extras and bucket.variant != PLAIN:
            extras = self.extras.padding(bucket, self.weights)
        arguments = self.weights, state, self.sampler.last_tokens, packed, extras
        return self._step(bucket, extra=NO_EXTRA_OUTPUTS), arguments
