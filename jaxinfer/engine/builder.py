"""Puts a checkpoint on the devices: meshes, kernels, weights, runners and the KV pool."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.engine.backends import Backends, choose_backends
from jaxinfer.engine.cache_checks import check_cache_methods
from jaxinfer.engine.cluster.engines import Follower, Leader
from jaxinfer.engine.cluster.hosts import LEADER, Hosts
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.layout import Layout
from jaxinfer.model.sharding import on_cpu
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights, has_outputs_first
from jaxinfer.runner.devices import hosts_of, make_meshes
from jaxinfer.runner.extras.adapter_slots import AdapterSource
from jaxinfer.runner.extras.step_extras import StepExtras, extras_limits
from jaxinfer.runner.host_memory import require_host_memory
from jaxinfer.runner.invariance import InvariantRunner
from jaxinfer.runner.memory_budget import pool_budget
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.replica_copy import ReplicaLoader
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.pages import PoolName
from jaxinfer.sparse.plan import SparsePlan, check_custom_pattern
from jaxinfer.speculation.from_config import ProposerFactory
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


Runners = dict[int, Runner]  # Those on this host's devices, by the number of their replica.


class _PoolSizes(NamedTuple):
    pages_by_pool: dict[PoolName, int]
    num_states: int


@dataclass
class EngineBuilder:
    """On several hosts, each runs one of these, and they agree on every decision."""

    config: EngineConfig
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    sparse: SparsePlan | None
    proposer_factory: ProposerFactory | None
    hosts: Hosts | None
    adapters: AdapterSource | None

    def build(self) -> Engine:
        config = self.config
        devices = jax.devices() if self.hosts else jax.local_devices()
        self._meshes = make_meshes(devices, config.tensor_parallel_size, config.data_parallel_size)
        shapes = self._checked_shapes()
        choose = partial(choose_backends, config.attention_backend, shapes.page_size, self.hosts)
        self._backends = choose(self.checkpoint, bool(self.sparse), config.deterministic)
        self._draft_backends = Backends()
        draft = self.proposer_factory and self.proposer_factory.checkpoint
        if draft and self._backends != Backends():
            self._draft_backends = choose(draft, is_sparse=False, deterministic=False)
        if config.kv_cache_memory_bytes:  # A pool that is too small is refused before weights load.
            self._sizes_within(config.kv_cache_memory_bytes, shapes)

        models = self._load_replicas()
        runners, sizes = self._make_runners(models, shapes)
        if config.deterministic and (safer := self._safer_shapes(runners, shapes)):
            shapes = safer
            runners.clear()  # Their pools must be freed first.
            runners, sizes = self._make_runners(models, shapes)
        return self._make_engine(runners, shapes, sizes)

    def _safer_shapes(self, runners: Runners, shapes: StepShapes) -> StepShapes | None:
        """Returns smaller steps, if the probe finds that these cannot be deterministic."""
        invariant = [runner for runner in runners.values() if isinstance(runner, InvariantRunner)]

        def holds(check: Callable[[InvariantRunner], bool]) -> bool:
            return all(self._from_every_host(all(map(check, invariant))))

        if not holds(InvariantRunner.reference_holds):
            logger.warning(
                "a token's result depends on its row in a step, or the model gives NaN on every "
                "probe, so to stay deterministic each step takes one token, which is slow; another "
                "dtype, fewer devices or a newer JAX may avoid that, and deterministic=False does"
            )
            return shapes.with_only_size(1)
        if not holds(InvariantRunner.largest_step_holds):
            logger.warning(
                "a step of %d tokens rounds differently from one of %d, so to stay deterministic "
                "no step takes more than that, which slows long prompts",
                shapes.max_tokens,
                shapes.reference_tokens,
            )
            return shapes.within_reference()
        return None

    def _load_replicas(self) -> dict[int, tuple[ModelSpec, Weights]]:
        loader = ReplicaLoader(self._load)
        return {
            number: loader.load(mesh)
            for number, mesh in enumerate(self._meshes)
            if jax.process_index() in hosts_of(mesh)
        }

    def _load(self, mesh: Mesh) -> tuple[ModelSpec, Weights]:
        backend = self._backends.matmul
        # XLA on a CPU prefers its own layout, and has options that make it batch-invariant.
        is_plain_cpu = on_cpu(mesh) and backend == "xla"
        spec, weights = self.checkpoint.load(mesh, outputs_first=is_plain_cpu)
        batch_invariant = self.config.deterministic and not is_plain_cpu
        spec = dataclasses.replace(
            spec,
            matmul_backend=backend,
            delta_backend=self._backends.delta,
            batch_invariant=batch_invariant,
        )
        return spec, weights

    def _checked_shapes(self) -> StepShapes:
        """It also refuses a model that is too large for the host, and a faulty sparse pattern."""
        config = self.config
        spec = self.checkpoint.spec
        meshes = self._meshes
        shapes = StepShapes.from_config(config, spec.max_length, on_cpu(meshes[0])).for_model(spec)
        check_cache_methods(config, spec, shapes)
        if on_cpu(meshes[0]):
            pool_bytes = (config.kv_cache_memory_bytes or 0) * config.tensor_parallel_size
            copies = len(meshes) / jax.process_count() if self.hosts else len(meshes)
            require_host_memory(spec, bool(self.checkpoint.quantization), pool_bytes, copies)
        if self.proposer_factory:
            shapes = self.proposer_factory.extend_shapes(shapes, meshes)
        if pattern := config.sparse_attention and config.sparse_attention.custom_pattern():
            check_custom_pattern(
                pattern, spec, shapes.segment_buckets, shapes.page_size, shapes.max_pages
            )
        return shapes

    def _make_runners(
        self, models: dict[int, tuple[ModelSpec, Weights]], shapes: StepShapes
    ) -> tuple[Runners, _PoolSizes]:
        """The pool's size is known only once the weights and the proposers have their memory."""
        config = self.config
        vocab_size = self.checkpoint.spec.vocab_size
        real_ids = self.tokenizer.vocabulary.ids if self.tokenizer else range(vocab_size)
        runner_class = InvariantRunner if config.deterministic else Runner
        backend = self._backends.attention
        runners = {}
        for number, (spec, weights) in models.items():
            mesh = self._meshes[number]
            runner = runner_class(
                config, spec, weights, mesh, shapes, backend, real_ids, self.sparse,
                logprobs_mode=config.logprobs_mode,
            )  # fmt: skip
            limits = extras_limits(config, spec, shapes)
            runner.extras = StepExtras(
                runner.compiler, spec, limits, self.adapters, has_outputs_first(weights)
            )
            if self.proposer_factory:
                runner.proposer = self.proposer_factory.make(
                    runner, real_ids, self._draft_backends.attention, self._draft_backends.matmul
                )
            runners[number] = runner
        budget = config.kv_cache_memory_bytes
        if budget is None:
            budgets = self._from_every_host([pool_budget(runner) for runner in runners.values()])
            budget = min(chain.from_iterable(budgets))
        sizes = self._sizes_within(budget, shapes)
        for runner in runners.values():
            runner.allocate(*sizes)
        return runners, sizes

    def _make_engine(self, runners: Runners, shapes: StepShapes, sizes: _PoolSizes) -> Engine:
        most_here = max((runner.weight_bytes for runner in runners.values()), default=0)
        weight_bytes = max(self._from_every_host(most_here))
        # A runner's spec knows whether the weights turned out to have a head of their own.
        spec = runners[min(runners)].spec if runners else self.checkpoint.spec
        left_unquantized = self.checkpoint.left_unquantized
        if left_unquantized:
            logger.warning(
                "only the weights are quantized, though the checkpoint also asks for: %s; results "
                "can differ from those of an engine that quantizes these",
                ", ".join(left_unquantized),
            )
        layout = Layout(
            spec,
            shapes,
            self._backends.attention,
            self._meshes,
            sizes.pages_by_pool,
            weight_bytes,
            extras_limits(self.config, spec, shapes),
            left_unquantized,
            sizes.num_states,
        )
        if not self.hosts:
            return Engine(layout, runners)
        engine_class = Leader if self.hosts.index == LEADER else Follower
        return engine_class(layout, runners, self.hosts)

    def _sizes_within(self, budget: int, shapes: StepShapes) -> _PoolSizes:
        sizer = PoolSizer(self.checkpoint.spec, shapes, self._meshes[0].shape)
        return _PoolSizes(sizer.pages(budget), sizer.num_states(budget))

    def _from_every_host(self, value: Any) -> list[Any]:
        return self.hosts.gather(value) if self.hosts else [value]
