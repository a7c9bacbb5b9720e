"""Launches plans on one mesh, without waiting for them."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.sources import WeightSources, tensors_by_name
from jaxinfer.config import EngineConfig
from jaxinfer.model.decoder import head_of
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.runner import backbone
from jaxinfer.runner.devices import gpu_memory
from jaxinfer.runner.launched import LaunchedStep
from jaxinfer.runner.pool_size import PoolSizer, gpu_budget
from jaxinfer.runner.programs import Compiler, bytes_per_device, zeros
from jaxinfer.runner.sampler import Sampler
from jaxinfer.runner.sampling_rows import Row
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slots import Slots
from jaxinfer.scheduler.plan import Chunk, Plan
from jaxinfer.sparse.plan import SparsePlan
from jaxinfer.speculation.proposer import Proposer
from pallas_kernels import Backend

# Arrays of logits that the sampling stages of two overlapping steps can hold at once.
LOGIT_COPIES = 8
# For the allocator's fragmentation and the libraries' workspaces.
GPU_HEADROOM = 512 << 20
# The kernel interpreter has one state for the whole process, so its steps take turns.
_INTERPRETER_LOCK = threading.Lock()


class Runner:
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
        self.spec, self.weights, self.mesh = spec, weights, mesh
        self.shapes, self.backend = shapes, backend
        self.proposer: Proposer | None = None
        self.compiler = compiler or Compiler(mesh, not config.enforce_eager, config.deterministic)
        self._sampler = Sampler(self.compiler, spec, shapes, real_ids)
        self._slots = Slots(shapes, len(spec.windows))
        self._step = functools.cache(
            functools.partial(backbone.step_program, self.compiler, spec, backend, sparse=sparse)
        )
        # If set, steps are traced, and it gets each one's arrays.
        self.watcher: Callable[[backbone.StepInputs, backbone.StepOutputs], None] | None = None
        self._gpu_memory_utilization = config.gpu_memory_utilization
        self.weights_are_whole = True
        self.weight_bytes = bytes_per_device(weights)

    @property
    def own_bytes(self) -> int:
        """On each device, without the pool."""
        counts_and_biases = 2 * self.shapes.max_sequences * 4 * self.spec.vocab_size
        helper = self.proposer.device_bytes if self.proposer else 0
        return self.weight_bytes + counts_and_biases + helper

    def pool_budget(self) -> int:
        """The bytes that each device can spare for the KV pool."""
        memory = gpu_memory(self.mesh)
        if memory is None:
            return PoolSizer(self.spec, self.shapes, self.mesh.size).cpu_budget()
        row_bytes = 4 * self.spec.vocab_size
        logit_rows = max(self.shapes.sampling_buckets[-1], self.shapes.scored_rows)
        working = self._largest_step_bytes() + LOGIT_COPIES * logit_rows * row_bytes + GPU_HEADROOM
        return gpu_budget(memory, self._gpu_memory_utilization, self.own_bytes, working)

    def allocate(self, pages_by_window: Mapping[int | None, int]) -> None:
        self._empty_state = backbone.describe_state(
            self.spec, self.mesh, self.shapes, pages_by_window
        )
        self.state: backbone.StepState = zeros(self._empty_state)
        self._widest_pool = pages_by_window[self.spec.widest_window]
        if self.proposer:
            self.proposer.allocate(self._widest_pool)

    def replace_weights(self, sources: WeightSources) -> None:
        """One array at a time, since the pool leaves no room for a second copy of the model."""
        arrays, structure = jax.tree.flatten(self.weights)
        tensors = tensors_by_name(self.spec, self.weights.layers[0].attention.qkv.outputs_first)
        for index, (name, tensor) in enumerate(tensors.items()):
            old, arrays[index] = arrays[index], sources.place(name, tensor, self.mesh)
            old.delete()
        self.weights, self.weights_are_whole = jax.tree.unflatten(structure, arrays), True

    def launch(self, plan: Plan) -> LaunchedStep:
        repeats, chunks = plan
        if not self.proposer:
            return self.launch_with(chunks, repeats=repeats)
        assert not repeats, "a proposer must hear of every token"
        for chunk in chunks:
            self.proposer.hear(chunk)
        count, asking = self.shapes.draft_tokens, [chunk for chunk in chunks if chunk.wants_drafts]
        proposed = iter(self.proposer.propose(asking, count) if asking else ())
        drafts = [next(proposed) if chunk.wants_drafts else [] for chunk in chunks]
        step = self.launch_with(chunks, drafts if any(drafts) else None)
        self.proposer.observe(chunks, self.state.hidden, count if step.drafts else 0)
        return step

    def launch_with(
        self,
        chunks: list[Chunk],
        drafts: list[list[int]] | None = None,
        repeats: list[int] | None = None,
    ) -> LaunchedStep:
        """With drafts, every chunk is decoding and has room for a full set."""
        extra, repeats = self.shapes.draft_tokens if drafts else 0, repeats or []
        outputs = self._run_backbone(*self._with_bucket(len(repeats), chunks, drafts), repeats)

        rows: list[Row] = []
        scored_at: list[int] = []
        targets: list[int] = []
        first = len(repeats)
        for number, chunk in enumerate(chunks):
            scored_at += range(first, first + len(chunk.targets))
            targets += chunk.targets
            first += len(chunk.tokens)
            if chunk.history:
                self._sampler.load_history(chunk.slot, chunk.history, chunk.params)
            if chunk.draw:
                own = drafts[number] if drafts else []
                for ahead in range(1 + len(own)):
                    draw = chunk.draw.ahead(ahead, chunk.params.min_tokens) if ahead else chunk.draw
                    rows.append(Row(first - 1 + ahead, chunk.slot, chunk.params, draw, own[:ahead]))
            first += extra
        head, hidden = head_of(self.weights), self.state.hidden
        drawn = self._sampler.sample(head, hidden, repeats, rows) if repeats or rows else None
        with_top = any(chunk.params.prompt_logprobs for chunk in chunks if chunk.targets)
        scored = self._sampler.score(head, hidden, scored_at, targets, with_top)
        return LaunchedStep(
            self.spec, len(repeats), chunks, jax.copy_to_host_async(outputs), drawn, scored, drafts
        )

    def warm_up(self) -> None:
        """Runs every shape on padding alone, which leaves live sequences as they are."""
        shapes = self.shapes
        for size in shapes.token_buckets:
            self._run_backbone([], backbone.prefill_bucket(shapes, size))
        for size in shapes.row_buckets:
            self._run_backbone([], backbone.decode_bucket(shapes, size))
        for size in shapes.drafting_buckets:
            self._run_backbone([], backbone.decode_bucket(shapes, size, shapes.draft_tokens))
        if self.proposer:
            self.proposer.warm_up(self.state.hidden)
        for size in shapes.segment_buckets:
            self._run_backbone([], backbone.sparse_bucket(shapes, size))
        self._sampler.warm_up(head_of(self.weights), self.state.hidden)

    def reset(self) -> None:
        """Replaces every donated array, since an interrupted step may have taken them along."""
        for array in jax.tree.leaves(self.state):
            array.delete()  # a traceback may still refer to the old pool
        self.state = zeros(self._empty_state)
        self._sampler.reset()
        if self.proposer:
            self.proposer.allocate(self._widest_pool)

    def _with_bucket(
        self, repeats: int, chunks: list[Chunk], drafts: list[list[int]] | None
    ) -> tuple[list[Chunk], backbone.Bucket]:
        shapes, count = self.shapes, self.shapes.draft_tokens
        if drafts:
            # Short drafts are filled up with real tokens, since unwritten keys could hold NaN.
            longer = [
                dataclasses.replace(
                    chunk, tokens=chunk.tokens + (own + chunk.tokens * count)[:count]
                )
                for chunk, own in zip(chunks, drafts, strict=True)
            ]
            return longer, backbone.decode_bucket(shapes, len(chunks), count)
        if all(chunk.decoding for chunk in chunks):
            return chunks, backbone.decode_bucket(shapes, repeats + len(chunks))
        choose = backbone.sparse_bucket if chunks[0].sparse else backbone.prefill_bucket
        return chunks, choose(shapes, repeats + sum(len(chunk.tokens) for chunk in chunks))

    def _run_backbone(
        self, chunks: list[Chunk], bucket: backbone.Bucket, repeats: list[int] | None = None
    ) -> backbone.StepOutputs:
        if not self.weights_are_whole:
            raise RuntimeError("update_weights was interrupted; call it again")
        step, inputs = (
            self._step(bucket.kind, traced=bool(self.watcher)),
            self._slots.inputs(repeats or [], chunks, bucket),
        )
        interpreted = self.backend == "interpret"
        with _INTERPRETER_LOCK if interpreted else nullcontext():
            self.state, outputs = step(
                bucket, self.weights, self.state, self._sampler.last_tokens, inputs
            )
            if interpreted:
                jax.block_until_ready(self.state)
        if self.watcher:
            self.watcher(inputs, outputs)
        return outputs

    def _largest_step_bytes(self) -> int:
        """Compiles the largest steps over a token pool, to read off their temporaries."""
        pages = dict.fromkeys(self.spec.windows, 2)
        state = backbone.describe_state(self.spec, self.mesh, self.shapes, pages)
        buckets = [backbone.prefill_bucket(self.shapes, self.shapes.max_tokens)]
        if self.shapes.segment:
            buckets.append(backbone.sparse_bucket(self.shapes, self.shapes.segment))

        def temporaries(bucket: backbone.Bucket) -> int:
            inputs = self._slots.inputs([], [], bucket)
            arguments = self.weights, state, self._sampler.last_tokens, inputs
            analysis: Any = (
                self._step(bucket.kind, traced=False).compile(*arguments).memory_analysis()
            )
            return analysis.temp_size_in_bytes

        return max(map(temporaries, buckets)) + state.hidden.size * state.hidden.dtype.itemsize
