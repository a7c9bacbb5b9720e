"""The prefill, decode and sparse steps: a plan's chunks through the decoder, into the KV pool."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.decoder import forward
from jaxinfer.model.paged import PAGE_AXES, PagedContext
from jaxinfer.model.primitives import sketch
from jaxinfer.model.sharding import head_layout, sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.runner.devices import on_cpu
from jaxinfer.runner.programs import Compiler, Program
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.plan import ON_DEVICE
from jaxinfer.sparse.attention import Measures
from jaxinfer.sparse.plan import SparsePlan
from pallas_kernels import Backend, pages_shape

HostOrDevice = np.ndarray | Array


class StepInputs(NamedTuple):
    tokens: HostOrDevice  # [tokens]
    rows: HostOrDevice  # [tokens] each token's row; past the last for padding
    slots: HostOrDevice  # [rows]
    lengths: HostOrDevice  # [rows] with this step's tokens; 0 for padding
    decoding: HostOrDevice  # [rows]
    query_starts: HostOrDevice  # [rows + 1]
    page_tables: HostOrDevice  # [pools, rows, max_pages]


class StepState(NamedTuple):
    """Donated to every step, and so updated in place."""

    pages: tuple[Array, ...]  # for each layer
    hidden: Array  # [max_tokens, width] one shape for every bucket, so the sampler compiles apart


class StepOutputs(NamedTuple):
    finite: Array  # [rows]
    measures: Measures | None  # of a sparse step, by layer and head
    sketches: Array | None = None  # [layers, tokens, size] of the layers' outputs, if traced


StepKind = Literal["prefill", "decode", "sparse"]


class Bucket(NamedTuple):
    kind: StepKind
    tokens: int
    rows: int


def prefill_bucket(shapes: StepShapes, tokens: int) -> Bucket:
    size = shapes.tokens_for(tokens)
    return Bucket("prefill", size, shapes.only_size or min(size, shapes.max_sequences))


def decode_bucket(shapes: StepShapes, sequences: int, drafts: int = 0) -> Bucket:
    if shapes.only_size:
        return prefill_bucket(shapes, sequences)
    rows = shapes.rows_for(sequences)
    return Bucket("decode", rows * (1 + drafts), rows)


def sparse_bucket(shapes: StepShapes, tokens: int) -> Bucket:
    return Bucket("sparse", shapes.segment_for(tokens), 1)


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
    return StepState(pages, describe((shapes.largest_step, spec.width), "float32"))


def step_program(
    compiler: Compiler,
    spec: ModelSpec,
    backend: Backend,
    kind: StepKind,
    sparse: SparsePlan | None = None,
    traced: bool = False,
) -> Program:
    """(weights, state, last_tokens, inputs) -> (state, StepOutputs)."""
    mesh = compiler.mesh
    outputs = StepState(sharding(mesh, *PAGE_AXES), sharding(mesh)), sharding(mesh)  # type: ignore[arg-type]
    plan = sparse if kind == "sparse" else None
    plan = plan.keeping_index() if plan and traced else plan
    step = partial(
        _step, spec, mesh, backend, kind == "decode", plan, compiler.deterministic, traced
    )
    step.__name__ = f"{kind}_step"  # type: ignore[attr-defined]
    return compiler.program(step, donate=(1,), outputs=outputs)


def _step(
    spec: ModelSpec,
    mesh: Mesh,
    backend: Backend,
    decode: bool,
    sparse: SparsePlan | None,
    invariant: bool,
    traced: bool,
    weights: Weights,
    state: StepState,
    last_tokens: Array,
    inputs: StepInputs,
) -> tuple[StepState, StepOutputs]:
    tokens, rows, slots, lengths, decoding, query_starts, page_tables = map(jnp.asarray, inputs)
    real = rows < len(lengths)
    row = jnp.minimum(rows, len(lengths) - 1)
    from_end = query_starts[row + 1] - jnp.arange(len(tokens))
    positions = jnp.where(real, lengths[row] - from_end, 0)
    tokens = jnp.where(tokens == ON_DEVICE, last_tokens[slots[row]], tokens)

    column, offsets = jnp.divmod(positions, state.pages[0].shape[3])
    nowhere = max(len(pages) for pages in state.pages)
    contexts = {
        window: PagedContext(
            page_table=table,
            lengths=lengths,
            query_starts=None if decode else query_starts,
            decoding=decoding,
            write_to=jnp.where(real, table[row, column], nowhere),
            offsets=offsets,
            mesh=mesh,
            backend=backend,
            invariant=invariant,
        )
        for window, table in zip(spec.windows, page_tables, strict=True)
    }
    sketches: list[Array] = []
    run = partial(forward, spec, mesh, weights, tokens, positions)
    if traced:
        run = partial(run, watch=lambda output: sketches.append(sketch(output)))
    measures = None
    if sparse:
        hidden, pages, measures = sparse.forward(run, spec, mesh, contexts, state.pages)
    else:
        hidden, pages = run(contexts, state.pages)
    broken = ~jnp.isfinite(hidden).all(axis=1)
    finite = jnp.zeros_like(lengths).at[rows].add(broken, mode="drop") == 0
    # A scatter, because XLA runs the copy into a large slice outside the CUDA graph.
    kept = state.hidden.at[jnp.arange(len(hidden))].set(hidden, unique_indices=True)
    state = StepState(pages, kept)
    return state, StepOutputs(finite, measures, jnp.stack(sketches) if traced else None)
