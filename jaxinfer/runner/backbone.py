"""The prefill, decode and sparse steps: a batch's tokens through the decoder, into the KV pool."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.decoder import forward
from jaxinfer.model.paged import PAGE_AXES, PagedContext
from jaxinfer.model.primitives import sketch
from jaxinfer.model.sharding import head_layout, sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.runner.devices import on_cpu
from jaxinfer.runner.programs import Compiler, Program, named
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slot_table import (
    SlotTable,
    apply_updates,
    read_extended_rope,
    read_page_tables,
    table_shape,
)
from jaxinfer.runner.step_inputs import Bucket, unpack
from jaxinfer.scheduler.batch import ON_DEVICE
from jaxinfer.sparse.attention import Measures
from jaxinfer.sparse.plan import SparsePlan
from pallas_kernels import Backend, pages_shape


class StepState(NamedTuple):
    """Donated to every step, and so updated in place."""

    pages: tuple[Array, ...]  # for each layer
    hidden: Array  # [max_tokens, width] one shape for every bucket, so the sampler compiles apart
    slot_table: SlotTable


class StepOutputs(NamedTuple):
    finite: Array  # [rows]
    measures: Measures | None  # of a sparse step, by layer and head
    sketches: Array | None = None  # [layers, tokens, size] of the layers' outputs, if traced


def describe_state(
    spec: ModelSpec, mesh: Mesh, shapes: StepShapes, pages_by_window: Mapping[int | None, int]
) -> StepState:
    stored = spec.dtype
    if stored != "float32" and on_cpu(mesh) and jax.__version_info__ < (0, 11):
        stored = "uint16"  # this XLA would convert the whole pool to float32 and back, every step
    kv_heads = head_layout(spec, mesh.size).kv.size

    def describe(shape: tuple[int, ...], dtype: str, *axes: str) -> Array:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, *axes))  # type: ignore[return-value]

    pages = tuple(
        describe(
            pages_shape(pages_by_window[layer.window], kv_heads, shapes.page_size, spec.head_size),
            stored,
            *PAGE_AXES,
        )
        for layer in spec.layers
    )
    hidden = describe((shapes.largest_step, spec.width), "float32")
    return StepState(pages, hidden, describe(table_shape(shapes, len(spec.windows)), "int32"))


def step_program(
    compiler: Compiler,
    spec: ModelSpec,
    backend: Backend,
    bucket: Bucket,
    sparse: SparsePlan | None = None,
    traced: bool = False,
) -> Program:
    """(weights, state, last_tokens, packed inputs) -> (state, StepOutputs)."""
    mesh, replicated = compiler.mesh, sharding(compiler.mesh)
    state = StepState(sharding(mesh, *PAGE_AXES), replicated, replicated)  # type: ignore[arg-type]
    plan = sparse if bucket.kind == "sparse" else None
    plan = plan.keeping_index() if plan and traced else plan
    settings = spec, mesh, backend, bucket, plan, compiler.deterministic, traced
    step = named(f"{bucket.kind}_step", _step, *settings)
    return compiler.program(
        step, donate=(1,), outputs=(state, replicated), has_loops=backend == "xla"
    )


def _step(
    spec: ModelSpec,
    mesh: Mesh,
    backend: Backend,
    bucket: Bucket,
    sparse: SparsePlan | None,
    invariant: bool,
    traced: bool,
    weights: Weights,
    state: StepState,
    last_tokens: Array,
    packed: Array,
) -> tuple[StepState, StepOutputs]:
    with jax.named_scope("inputs"):
        inputs = unpack(packed, bucket)
        tokens, slots, lengths, query_starts, num_decodes, updates = map(jnp.asarray, inputs)
        slot_table = apply_updates(state.slot_table, updates)
        page_tables = read_page_tables(slot_table, slots, len(spec.windows))[:, :, : bucket.pages]

        index = jnp.arange(bucket.tokens)
        is_real = index < query_starts[-1]
        row = (index[:, None] >= query_starts[1:-1]).sum(axis=1)
        positions = jnp.where(is_real, lengths[row] - (query_starts[row + 1] - index), 0)
        tokens = jnp.where(tokens == ON_DEVICE, last_tokens[slots[row]], tokens)
        extended_rope = read_extended_rope(slot_table, slots[row])

        column, offsets = jnp.divmod(positions, state.pages[0].shape[3])
        nowhere = max(len(pages) for pages in state.pages)
        contexts = {
            window: PagedContext(
                page_table=table,
                lengths=lengths,
                query_starts=None if bucket.kind == "decode" else query_starts,
                decoding=(jnp.arange(bucket.rows) < num_decodes) & (jnp.diff(query_starts) == 1),
                write_to=jnp.where(is_real, table[row, column], nowhere),
                offsets=offsets,
                mesh=mesh,
                backend=backend,
                invariant=invariant,
            )
            for window, table in zip(spec.windows, page_tables, strict=True)
        }
    sketches: list[Array] = []
    run = partial(forward, spec, mesh, weights, tokens, positions, extended_rope=extended_rope)
    if traced:
        run = partial(run, watch=lambda output: sketches.append(sketch(output)))
    measures = None
    if sparse:
        hidden, pages, measures = sparse.forward(run, spec, mesh, contexts, state.pages)
    else:
        hidden, pages = run(contexts, state.pages)
    with jax.named_scope("outputs"):
        is_broken = is_real & ~jnp.isfinite(hidden).all(axis=1)
        # Compared and not scattered, since XLA sorts to make a scatter deterministic.
        finite = ~(is_broken & (row == jnp.arange(bucket.rows)[:, None])).any(axis=1)
        # A scatter, because XLA runs the copy into a large slice outside the CUDA graph.
        kept = state.hidden.at[index].set(hidden, unique_indices=True)
    outputs = StepOutputs(finite, measures, jnp.stack(sketches) if traced else None)
    return StepState(pages, kept, slot_table), outputs
