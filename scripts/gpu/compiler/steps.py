"""Compiles a model's whole step for a described GPU, and reads its launches and copies."""

import dataclasses
import functools
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.adapters.targets import find_targets
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.dummy import dummy_sources
from jaxinfer.checkpoint.sources import build_weights
from jaxinfer.config import EngineConfig
from jaxinfer.model.sharding import MODEL_AXIS, describe_spread, sharding, tensor_parallel
from jaxinfer.runner import model_step, step_inputs
from jaxinfer.runner.arrays import bytes_per_device
from jaxinfer.runner.extras.adapter_slots import AdapterSource
from jaxinfer.runner.extras.step_extras import StepExtras, extras_limits
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.programs import Compiler
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.step_inputs import PLAIN, Variant
from jaxinfer.sparse.plan import make_plan
from pallas_kernels import Backend
from scripts.gpu.compiler.gpus import CARDS, Card, described

Shape = tuple[int, ...]
_INSTRUCTION = re.compile(
    r" *(ROOT )?%(?P<name>\S+) = bf16\[(?P<shape>[\d,]+)\]\S* (?P<kind>[\w-]+)\((?P<from>[^)]*)"
)


class Step(NamedTuple):
    """A compiled step, with the shapes that its KV cache and weights have on one device."""

    compiled: Any
    pool: list[Shape]  # There is one shape for each layer.
    weights: set[Shape]
    thunks: str  # This is XLA's dump of what it launches, in order.
    pool_bytes: int

    def copied_pools(self) -> list[str]:
        """Returns the copies of a layer's pages or states, in any dtype and even inside a loop."""
        shapes = "|".join(",".join(map(str, shape)) for shape in set(self.pool))
        copy = rf"%(\S+) = \w+\[(?:{shapes})\]\S* (?:copy|transpose)\("
        return re.findall(copy, self.compiled.as_text())

    def launches(self) -> list[str]:
        return re.findall(r"^ *\d+: k(?!CommandBuffer).*", self.thunks, re.MULTILINE)

    def kernel_launches(self) -> list[int]:
        """Returns the indices of the Mosaic kernels in `launches()`."""
        return [n for n, line in enumerate(self.launches()) if re.search(r": kCustomCall\b", line)]

    def launches_per_layer(self) -> float:
        """Counts from the second layer's write to the KV cache to the last one's.

        The first layer also makes the attention plan, which all layers share.
        """
        writes = [
            name
            for name, rest in self._instructions()
            if " fusion(" in rest and "kv_write/scatter" in rest
        ]
        places = [
            index
            for index, line in enumerate(self.launches())
            if any(f"profile_annotation={name}," in line for name in writes)
        ]
        return (places[-1] - places[1]) / (len(places) - 2)

    def packed_weight_readers(self) -> list[str]:
        """Returns the instructions of XLA's own that read packed weights, and so copy them."""
        instructions = self._instructions()
        packed = {name for name, rest in instructions if re.match(r"u16\S* parameter\(", rest)}
        readers = []
        for name, rest in instructions:
            if not packed & set(re.findall(r"%([\w.-]+)", rest)) or "mosaic_gpu" in rest:
                continue
            if " bitcast(" in rest:
                packed.add(name)
            else:
                readers.append(name)
        return readers

    def _instructions(self) -> list[tuple[str, str]]:
        """Returns the name and the rest of each instruction in the entry computation."""
        entry = self.compiled.as_text().partition("\nENTRY")[2]
        return re.findall(r"^ *(?:ROOT )?%(\S+) = (.*)", entry, re.MULTILINE)

    def collectives(self) -> list[str]:
        """Returns the collectives that run. The HLO also keeps some that nothing calls."""
        kinds = r": k(AllReduce|AllGather|AllToAll|ReduceScatter|CollectivePermute)"
        return re.findall(kinds, self.thunks)

    def outside_graphs(self) -> int:
        """Counts the launches that are in no CUDA graph."""
        return sum(not line.startswith(" ") for line in self.launches())

    def graphs(self) -> int:
        return self.thunks.count("kCommandBuffer")

    def moved_arrays(self) -> list[str]:
        """Returns the launches that copy a whole weight matrix or a layer's KV cache.

        Writing to the cache in place does not count.
        """
        sizes = {math.prod(shape) for shape in [*self.weights, *self.pool] if len(shape) > 1}
        derived: dict[str, int] = {}  # Such arrays and their views, each with its size.
        moved = []
        for line in self.compiled.as_text().partition("\nENTRY")[2].splitlines():
            match = _INSTRUCTION.match(line)
            if not match or (size := math.prod(map(int, match["shape"].split(",")))) not in sizes:
                continue
            operands = re.findall(r"%([\w.-]+)", match["from"])
            if match["kind"] == "parameter" or size in map(derived.get, operands):
                derived[match["name"]] = size
                writes_array = match["kind"] in ("fusion", "copy", "transpose")
                if writes_array and "scatter" not in match["name"]:
                    moved.append(match["name"])
        return moved


def compile_step(
    config: EngineConfig,
    decode: bool,
    pool_bytes: int,
    *,
    card: Card = CARDS["h100"],
    backend: Backend = "mosaic",
    rows: int | None = None,
    drafts: int = 0,
    variant: Variant = PLAIN,
) -> Step:
    """Compiles a decode or prefill step without any weights. By default it is the largest."""
    checkpoint = Checkpoint(config)
    num_gpus = config.tensor_parallel_size
    spec = dataclasses.replace(
        checkpoint.spec,
        matmul_backend=backend,
        delta_backend=backend,
        batch_invariant=config.deterministic,
    )
    quantized = dummy_sources(spec, checkpoint.family, checkpoint.quantization)
    shapes = StepShapes.from_config(config, spec.max_length, on_cpu=False).for_model(spec)
    sizer = PoolSizer(spec, shapes, tensor_parallel(num_gpus))
    pages = sizer.pages(pool_bytes)
    assert min(pages.values()) >= shapes.max_pages
    bucket = step_inputs.prefill_bucket(shapes, rows or shapes.max_tokens)
    if decode:
        bucket = step_inputs.decode_bucket(shapes, rows or shapes.max_sequences, drafts)
    sparse = make_plan(config.sparse_attention, spec) if config.sparse_attention else None
    if sparse:
        bucket = step_inputs.sparse_bucket(shapes, shapes.segment, shapes.max_length)
    bucket = bucket._replace(variant=variant)

    with described(card, num_gpus) as devices, tempfile.TemporaryDirectory() as folder:
        mesh = Mesh(devices, (MODEL_AXIS,))

        def stacked(shard: Any) -> Any:
            shape = (num_gpus * shard.shape[0], *shard.shape[1:])
            return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=sharding(mesh, "shards"))

        first_alike: dict[Any, str] = {}

        @functools.cache
        def packed(name: str) -> Any:
            (shard,) = jax.eval_shape(lambda: quantized[name].shards(num_gpus, [0]))
            return jax.tree.map(stacked, shard).replace(mesh=mesh if num_gpus > 1 else None)

        def describe(name: str, tensor: Any) -> Any:
            if name in quantized:
                return packed(first_alike.setdefault((re.sub(r"\d+", "", name), tensor), name))
            dtype = tensor.dtype or spec.dtype
            return describe_spread(tensor.axes, tensor.shape, tensor.heads, dtype, mesh)

        weights = build_weights(spec, describe)
        state = model_step.describe_state(spec, mesh, shapes, pages, sizer.num_states(pool_bytes))
        compiler = Compiler(mesh, not config.enforce_eager, config.deterministic)
        compiler.options["xla_dump_to"] = folder
        extras = None
        if variant != PLAIN:
            targets = find_targets(spec, checkpoint.family)
            adapters = AdapterSource(targets, config.max_lora_rank or 16, {})
            limits = extras_limits(config, spec, shapes)
            extras = StepExtras(compiler, spec, limits, adapters, False).padding(bucket, weights)
        lowered = model_step.step_program(compiler, spec, shapes, backend, bucket, sparse).lower(
            weights,
            state,
            jax.ShapeDtypeStruct((shapes.max_sequences,), "int32", sharding=sharding(mesh)),
            step_inputs.packed_padding(shapes, bucket, len(pages)),
            extras,
        )
        compiled = lowered.compile()
        # The sequence "after_thunk_passes" sorts last, and is written only if they changed it.
        thunks = max(Path(folder).glob("*.thunk_sequence*.txt")).read_text()
    pool = _shards(jax.tree.leaves(state.caches))
    weight_shapes = set(_shards(jax.tree.leaves(weights)))
    return Step(compiled, pool, weight_shapes, thunks, bytes_per_device(state.caches))


def _shards(arrays: Sequence[Any]) -> list[Shape]:
    return [array.sharding.shard_shape(array.shape) for array in arrays]


class Measured(NamedTuple):
    """A compiled step, with the figures that the compiler report shows for it."""

    step: Step
    launches_per_layer: float
    temporary_bytes: int


def measure_llama_8b(card: Card, decode: bool, rows: int) -> Measured:
    pool_bytes = max(card.memory_gib * 9 // 10 - 20, 2) << 30
    config = EngineConfig(model="llama-3.1-8b", max_model_len=min(1 << 17, pool_bytes >> 17))
    step = compile_step(config, decode, pool_bytes, card=card, rows=rows)
    temporary_bytes = step.compiled.memory_analysis().temp_size_in_bytes
    return Measured(step, step.launches_per_layer(), temporary_bytes)
