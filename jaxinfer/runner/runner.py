"""Launches batches on one mesh, without waiting for them."""

import functools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.sources import WeightSources, tensors_by_name
from jaxinfer.config import EngineConfig
from jaxinfer.model.decoder import head_of
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights, has_outputs_first
from jaxinfer.runner import model_step, page_copies, step_inputs
from jaxinfer.runner.devices import gpu_memory
from jaxinfer.runner.launched import LaunchedStep
from jaxinfer.runner.model_step import NO_EXTRA_OUTPUTS, ExtraOutputs, StepOutputs, StepState
from jaxinfer.runner.pool_size import PoolSizer, gpu_budget
from jaxinfer.runner.programs import Call, Compiler, bytes_per_device, zeros
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.sampler import Sampler
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slot_table import PendingUpdates, apply_updates, table_shape
from jaxinfer.runner.step_inputs import Bucket, Drafts, StepInputs, StepShape
from jaxinfer.scheduler.batch import Batch
from jaxinfer.sparse.plan import SparsePlan
from pallas_kernels import Backend

# Arrays of logits that the sampling stages of two overlapping steps can hold at once.
LOGIT_COPIES = 8
# For the allocator's fragmentation and the libraries' workspaces.
GPU_HEADROOM = 512 << 20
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
    ) -> None:
        self.config = config
        self.spec = spec
        self.weights = weights
        self.mesh = mesh
        self.shapes = shapes
        self.backend = backend
        self.proposer: Proposer | None = None
        self.compiler = compiler or Compiler(mesh, not config.enforce_eager, config.deterministic)
        self.sampler = Sampler(self.compiler, spec, shapes, real_ids)
        self._updates = PendingUpdates(shapes, len(spec.windows))
        self._apply_updates = self.compiler.program(apply_updates, donate=(0,))
        self._copy_pages = page_copies.copy_program(self.compiler, spec, shapes)
        self._step = functools.cache(
            functools.partial(
                model_step.step_program, self.compiler, spec, shapes, backend, sparse=sparse
            )
        )
        self.observer: StepObserver | None = None
        self.weights_are_whole = True
        self.weight_bytes = bytes_per_device(weights)

    @property
    def bytes_without_pool(self) -> int:
        """On each device, without the pool."""
        counts_and_biases = 2 * self.shapes.max_sequences * 4 * self.spec.vocab_size
        slot_table = 4 * math.prod(table_shape(self.shapes, len(self.spec.windows)))
        helper = self.proposer.device_bytes if self.proposer else 0
        return self.weight_bytes + counts_and_biases + slot_table + helper

    def pool_budget(self) -> int:
        """The bytes that each device can spare for the KV pool."""
        memory = gpu_memory(self.mesh)
        if memory is None:
            return PoolSizer(self.spec, self.shapes, self.mesh.shape).cpu_budget()
        row_bytes = 4 * self.spec.vocab_size
        logit_rows = max(self.shapes.sampling_buckets[-1], self.shapes.scored_rows)
        working = self._largest_step_bytes() + LOGIT_COPIES * logit_rows * row_bytes + GPU_HEADROOM
        return gpu_budget(
            memory, self.config.gpu_memory_utilization, self.bytes_without_pool, working
        )

    def allocate(self, pages_by_window: Mapping[int | None, int], num_states: int = 0) -> None:
        self._empty_state = model_step.describe_state(
            self.spec, self.mesh, self.shapes, pages_by_window, num_states
        )
        self.state: StepState = zeros(self._empty_state)
        if self.proposer:
            self.proposer.allocate(pages_by_window[self.spec.widest_window])

    def replace_weights(self, sources: WeightSources) -> None:
        """One array at a time, since the pool leaves no room for a second copy of the model."""
        arrays, structure = jax.tree.flatten(self.weights)
        tensors = tensors_by_name(self.spec, has_outputs_first(self.weights))
        for index, (name, tensor) in enumerate(tensors.items()):
            old = arrays[index]
            arrays[index] = sources.place(name, tensor, self.mesh)
            old.delete()
        self.weights = jax.tree.unflatten(structure, arrays)
        self.weights_are_whole = True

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
        return self.sample(batch, drafts, self.compute(batch, drafts))

    def sample(self, batch: Batch, drafts: Drafts | None, outputs: StepOutputs) -> LaunchedStep:
        """Samples and scores from the hidden states that `compute` has just left."""
        head = head_of(self.weights)
        sampled = self.sampler.sample(head, self.state, batch, drafts, self._sampled_rows_for)
        targets = self.sampler.score(head, self.state.hidden, batch)
        return LaunchedStep(self.spec, batch, drafts, outputs, sampled, targets)

    def compute(self, batch: Batch, drafts: Drafts | None = None) -> StepOutputs:
        """Runs the model, and samples nothing."""
        self.update_slots(batch)
        if batch.page_copies:
            for packed in page_copies.pack_copies(batch.page_copies, len(self.spec.windows)):
                self._run_page_copies(packed)
        return self._run_model(step_inputs.bucket_for(self.shapes, batch, drafts), batch, drafts)

    def update_slots(self, batch: Batch) -> None:
        """Takes the batch's new sequences and pages, which go to the device with the next step."""
        self._updates.add(batch)
        for new in batch.new_sequences:
            self.sampler.add_sequence(new)

    def calls(self) -> Iterator[Call]:
        """Every program that it can run, with arguments that hold only padding."""
        nothing = PendingUpdates(self.shapes, len(self.spec.windows))
        for bucket in step_inputs.every_bucket(self.shapes):
            yield self._padding_call(bucket, self.state)
        yield self._apply_updates, (self.state.slot_table, nothing.take(EXTRA_UPDATES))
        yield self._copy_pages, (self.state.caches, page_copies.no_copies(len(self.spec.windows)))
        yield from self.sampler.calls(head_of(self.weights), self.state)
        if self.proposer:
            yield from self.proposer.calls(self.state.hidden)

    def warm_up(self) -> None:
        """Runs the programs on padding, as a GPU loads each and builds its graph on first use."""
        for bucket in step_inputs.every_bucket(self.shapes):
            self._run_model(bucket, Batch())
        self._run_page_copies(page_copies.no_copies(len(self.spec.windows)))
        self.sampler.warm_up(head_of(self.weights), self.state)
        if self.proposer:
            self.proposer.warm_up(self.state.hidden)

    def reset(self) -> None:
        """Replaces every donated array, since an interrupted step may have taken them along."""
        for array in jax.tree.leaves(self.state):
            array.delete()  # A traceback may still refer to the old pool.
        self.state = zeros(self._empty_state)
        self._updates.clear()
        self.sampler.reset()
        if self.proposer:
            self.proposer.reset()

    def _propose(self, proposer: Proposer, batch: Batch) -> Drafts | None:
        if not batch.draft_rows or not self._can_check_drafts(len(batch.decodes)):
            return None
        slots = [batch.decodes.slots[row] for row in batch.draft_rows]
        positions = [batch.decodes.positions[row] for row in batch.draft_rows]
        proposed = proposer.propose(slots, positions, self.shapes.draft_tokens)
        by_slot = dict(zip(slots, proposed, strict=True))
        return [by_slot.get(slot, []) for slot in batch.decodes.slots] if any(proposed) else None

    def _can_check_drafts(self, num_rows: int) -> bool:
        """Only a decode step keeps a state after each draft."""
        if not self.shapes.has_states:
            return True
        bucket = step_inputs.decode_bucket(self.shapes, num_rows, self.shapes.draft_tokens)
        return self._shape_for(bucket).bucket.kind == "decode"

    def _run_page_copies(self, packed: page_copies.PackedCopies) -> None:
        self.state = self.state._replace(caches=self._copy_pages(self.state.caches, packed))

    def _shape_for(self, bucket: Bucket) -> StepShape:
        return StepShape(bucket)

    def _sampled_rows_for(self, count: int) -> int:
        return self.shapes.sampled_rows_for(count)

    def _run_model(self, bucket: Bucket, batch: Batch, drafts: Drafts | None = None) -> StepOutputs:
        if not self.weights_are_whole:
            raise RuntimeError("update_weights was interrupted; call it again")
        shape = self._shape_for(bucket)
        capacity = step_inputs.update_capacity(self.shapes, shape.bucket, len(self.spec.windows))
        while len(self._updates) > capacity:
            table = self._apply_updates(self.state.slot_table, self._updates.take(EXTRA_UPDATES))
            self.state = self.state._replace(slot_table=table)
        updates = self._updates.take(capacity)
        inputs = step_inputs.make_inputs(batch, drafts, self.shapes.draft_tokens, shape, updates)
        if not self.observer:
            return self._run_step(shape.bucket, inputs)
        outputs = self._run_step(shape.bucket, inputs, self.observer.extra_outputs)
        self.observer.on_step(inputs, outputs)
        return outputs

    def _run_step(
        self, bucket: Bucket, inputs: StepInputs, extra: ExtraOutputs = NO_EXTRA_OUTPUTS
    ) -> StepOutputs:
        step = self._step(bucket, extra=extra)
        interpreted = self.backend == "interpret"
        with _INTERPRETER_LOCK if interpreted else nullcontext():
            self.state, outputs = step(
                self.weights, self.state, self.sampler.last_tokens, step_inputs.pack(inputs)
            )
            if interpreted:
                jax.block_until_ready(self.state)
        return outputs

    def _padding_call(self, bucket: Bucket, state: StepState) -> Call:
        packed = step_inputs.packed_padding(self.shapes, bucket, len(self.spec.windows))
        arguments = self.weights, state, self.sampler.last_tokens, packed
        return self._step(bucket, extra=NO_EXTRA_OUTPUTS), arguments

    def _largest_step_bytes(self) -> int:
        """Compiles the largest steps over a token pool, to read off their temporaries."""
        shapes = self.shapes
        pages = dict.fromkeys(self.spec.windows, 2)
        state = model_step.describe_state(self.spec, self.mesh, shapes, pages, num_states=2)
        buckets = [step_inputs.prefill_bucket(shapes, shapes.max_tokens)]
        if shapes.segment:
            buckets.append(step_inputs.sparse_bucket(shapes, shapes.segment, shapes.max_length))

        def temporaries(bucket: Bucket) -> int:
            program, arguments = self._padding_call(bucket, state)
            analysis: Any = program.lower(*arguments).compile().memory_analysis()
            return analysis.temp_size_in_bytes

        return max(map(temporaries, buckets)) + state.hidden.size * state.hidden.dtype.itemsize
