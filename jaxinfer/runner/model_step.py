"""The compiled prefill, decode and sparse steps: a batch's tokens through the decoder.

A step reads one packed array from the host and the slot table. It writes keys and values into the
KV cache, and leaves the hidden states for the sampler.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.model import decoder
from jaxinfer.model.cache import STATE_POOL, PagedCacheSpec, Pool
from jaxinfer.model.decoder import LayerOutput
from jaxinfer.model.paged import PagedContext
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec, TokenInputs
from jaxinfer.model.states import StateContext
from jaxinfer.model.weights import Weights
from jaxinfer.runner.extras.in_step import ExtraInputs, Inspector, States, apply_adapters
from jaxinfer.runner.programs import Compiler, Program, named
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.runner.slot_table import (
    SlotTable,
    apply_updates,
    read_context_lengths,
    read_extended_rope,
    read_num_dropped,
    read_page_tables,
    table_shape,
)
from jaxinfer.runner.step_inputs import Bucket, StepInputs, unpack
from jaxinfer.scheduler.batch import ON_DEVICE
from jaxinfer.scheduler.pages import CompressedPool, PoolName
from jaxinfer.sparse.attention import Measures
from jaxinfer.sparse.plan import SparsePlan
from pallas_kernels import Backend

NO_PAGE = 2**30  # It is past the end of any pool.


class StepState(NamedTuple):
    """It is donated to every step, and so is updated in place."""

    caches: tuple[Any, ...]  # One for each layer.
    # It has one shape for every bucket, so that the sampler compiles apart from the step.
    hidden: Float[Array, "largest_step hidden"]
    slot_table: SlotTable


class ExtraOutputs(NamedTuple):
    """What a step is to return beyond the usual. Each choice compiles a program of its own, so an
    engine that asks for nothing pays nothing."""

    of_layers: tuple[LayerOutput, ...] = ()
    sparse_index: bool = False  # The keys that sparse attention selected, in its `Measures`.


NO_EXTRA_OUTPUTS = ExtraOutputs()


class StepOutputs(NamedTuple):
    finite: Bool[Array, " rows"]
    measures: Measures | None  # A sparse step has these, by layer and head.
    of_layers: dict[str, Array]  # Each `LayerOutput` by its name, stacked by layer.
    states: States | None  # The hidden states that the rows asked for.


class _StepSettings(NamedTuple):
    spec: ModelSpec
    mesh: Mesh
    backend: Backend
    bucket: Bucket
    page_size: int
    sparse: SparsePlan | None
    batch_invariant: bool
    layer_outputs: tuple[LayerOutput, ...]


class _Tokens(NamedTuple):
    """Where each of a step's tokens belongs."""

    is_real: Bool[Array, " tokens"]  # The rest is padding.
    row: Int[Array, " tokens"]
    position: Int[Array, " tokens"]


def describe_state(
    spec: ModelSpec,
    mesh: Mesh,
    shapes: StepShapes,
    pages_by_pool: Mapping[PoolName, int],
    num_states: int = 0,
) -> StepState:
    """A state with `ShapeDtypeStruct`s in place of its arrays."""
    replicated = partial(jax.ShapeDtypeStruct, sharding=sharding(mesh))
    caches = tuple(
        cache.describe(pages_by_pool[cache.pool], shapes.page_size, shapes.max_sequences, mesh)
        if isinstance(cache, PagedCacheSpec)
        else cache.describe(num_states, mesh)
        for cache in spec.caches
    )
    hidden = replicated((shapes.largest_step, spec.hidden_size), "float32")
    slot_table = replicated(table_shape(shapes, len(spec.pools)), "int32")
    return StepState(caches, hidden, slot_table)  # type: ignore[arg-type]


def state_shardings(spec: ModelSpec, mesh: Mesh, shapes: StepShapes) -> StepState:
    state = describe_state(spec, mesh, shapes, dict.fromkeys(spec.pools, 1), 1)
    return jax.tree.map(lambda array: array.sharding, state)


def step_program(
    compiler: Compiler,
    spec: ModelSpec,
    shapes: StepShapes,
    backend: Backend,
    bucket: Bucket,
    sparse: SparsePlan | None = None,
    extra: ExtraOutputs = NO_EXTRA_OUTPUTS,
) -> Program:
    """(weights, state, last_tokens, packed inputs, extra inputs or None) -> (state, StepOutputs)"""
    mesh = compiler.mesh
    plan = sparse if bucket.kind == "sparse" else None
    if plan and extra.sparse_index:
        plan = plan.keeping_index()
    is_thin = bucket.kind == "decode" and backend == "xla"
    spec = replace(spec, reorders_sums=is_thin and compiler.may_reorder_sums)
    settings = _StepSettings(
        spec, mesh, backend, bucket, shapes.page_size, plan, compiler.deterministic, extra.of_layers
    )
    return compiler.program(
        named(f"{bucket.kind}_step", _step, settings),
        donate=(1,),
        outputs=(state_shardings(spec, mesh, shapes), sharding(mesh)),
        has_loops=backend == "xla" or bool(spec.decode_budget),
        reorders_sums=spec.reorders_sums,
    )


def _step(
    settings: _StepSettings,
    weights: Weights,
    state: StepState,
    last_tokens: Array,
    packed: Array,
    extras: ExtraInputs | None = None,
) -> tuple[StepState, StepOutputs]:
    spec = settings.spec
    with jax.named_scope("inputs"):
        inputs = unpack(packed, settings.bucket)
        slot_table = apply_updates(state.slot_table, inputs.updates)
        tokens = _locate_tokens(inputs)
        token_inputs = _token_inputs(inputs, tokens, slot_table, last_tokens)
        # Only an MTP head reads these, and XLA drops them for any other model.
        token_inputs = token_inputs._replace(previous_hidden=state.hidden[: settings.bucket.tokens])
        contexts = _paged_contexts(settings, inputs, tokens, slot_table)
        if settings.bucket.has_states:
            contexts[STATE_POOL] = _state_context(settings, inputs, tokens)
        if extras and extras.adapters:
            weights, token_inputs = apply_adapters(
                extras.adapters, weights, token_inputs, tokens.row
            )
        inspector = None
        if extras and extras.inspection:
            inspector = Inspector(extras.inspection, tokens.row)

    run_decoder = partial(
        decoder.forward,
        spec,
        settings.mesh,
        weights,
        token_inputs,
        layer_outputs=settings.layer_outputs,
        hooks=[inspector] if inspector else [],
    )
    measures = None
    if settings.sparse:
        result, measures = settings.sparse.forward(
            run_decoder, spec, settings.mesh, contexts, state.caches
        )
    else:
        result = run_decoder(contexts, state.caches)

    with jax.named_scope("outputs"):
        is_broken = tokens.is_real & ~jnp.isfinite(result.hidden).all(axis=1)
        # This compares and does not scatter, since XLA sorts to make a scatter deterministic.
        is_in_row = tokens.row == jnp.arange(settings.bucket.rows)[:, None]
        finite = ~(is_broken & is_in_row).any(axis=1)
        # This scatters, because XLA runs the copy into a large slice outside the CUDA graph.
        index = jnp.arange(settings.bucket.tokens)
        hidden = state.hidden.at[index].set(result.hidden, unique_indices=True)
    of_layers = {name: jnp.stack(values) for name, values in result.layer_outputs.items()}
    outputs = StepOutputs(finite, measures, of_layers, inspector.states if inspector else None)
    return StepState(result.caches, hidden, slot_table), outputs


def _locate_tokens(inputs: StepInputs) -> _Tokens:
    query_starts = jnp.asarray(inputs.query_starts)
    index = jnp.arange(len(inputs.token_ids))
    is_real = index < query_starts[-1]
    row = (index[:, None] >= query_starts[1:-1]).sum(axis=1)
    position = inputs.lengths[row] - (query_starts[row + 1] - index)
    return _Tokens(is_real, row, jnp.where(is_real, position, 0))


def _token_inputs(
    inputs: StepInputs, tokens: _Tokens, slot_table: SlotTable, last_tokens: Array
) -> TokenInputs:
    slots = jnp.asarray(inputs.slots)[tokens.row]
    return TokenInputs(
        token_ids=jnp.where(inputs.token_ids == ON_DEVICE, last_tokens[slots], inputs.token_ids),
        positions=tokens.position,
        extended_rope=read_extended_rope(slot_table, slots),
        is_real=tokens.is_real,
    )


def _paged_contexts(
    settings: _StepSettings,
    inputs: StepInputs,
    tokens: _Tokens,
    slot_table: SlotTable,
) -> dict[Pool, Any]:
    """One for each pool, with the rows' page tables and the place of each token's key."""
    bucket = settings.bucket
    pools = settings.spec.pools
    slots = jnp.asarray(inputs.slots)
    ends = jnp.asarray(inputs.lengths)
    query_starts = jnp.asarray(inputs.query_starts)
    is_one_token = jnp.diff(query_starts) == 1
    context_lengths = read_context_lengths(slot_table, slots)
    query_places = None
    if (plan := settings.spec.cut_plan) and plan.window:
        query_places = _query_places(plan.window, inputs, tokens, context_lengths)

    def context(pool: PoolName, table: Array, num_dropped: Array) -> PagedContext:
        # A token behind a window keeps its place in the page table, and an evicted one does not.
        lengths = ends
        cache_index = tokens.position
        if isinstance(pool, CompressedPool):
            lengths = jnp.maximum(ends - num_dropped, 0)
            cache_index = jnp.maximum(tokens.position - num_dropped[tokens.row], 0)
        column, offsets = jnp.divmod(cache_index, settings.page_size)
        return PagedContext(
            page_table=table[:, : bucket.pages],
            lengths=lengths,
            query_starts=None if bucket.kind == "decode" else query_starts,
            decoding=(jnp.arange(bucket.rows) < inputs.num_decodes) & is_one_token,
            write_page_ids=jnp.where(tokens.is_real, table[tokens.row, column], NO_PAGE),
            write_offsets=offsets,
            query_places=query_places,
            context_lengths=context_lengths,
            past_context=is_one_token & (ends > context_lengths),
            mesh=settings.mesh,
            backend=settings.backend,
            batch_invariant=settings.batch_invariant,
            reorders_sums=settings.spec.reorders_sums,
        )

    tables = read_page_tables(slot_table, slots, len(pools))
    dropped = read_num_dropped(slot_table, slots, len(pools))
    return dict(zip(pools, map(context, pools, tables, dropped), strict=True))


def _query_places(
    window: int, inputs: StepInputs, tokens: _Tokens, context_lengths: Array
) -> Int[Array, " tokens"]:
    """Each row's last `window` queries go to its slot's ring, by their positions."""
    is_recent = tokens.position >= jnp.asarray(inputs.lengths)[tokens.row] - window
    # The probe of a deterministic engine borrows slot 0, and must leave its ring alone.
    is_kept = tokens.is_real & is_recent & (context_lengths[tokens.row] > 0)
    places = jnp.asarray(inputs.slots)[tokens.row] * window + tokens.position % window
    return jnp.where(is_kept, places, NO_PAGE + jnp.arange(len(places)))


def _state_context(settings: _StepSettings, inputs: StepInputs, tokens: _Tokens) -> StateContext:
    states = jnp.asarray(inputs.states)
    return StateContext(
        sources=states[:, 0],
        destinations=states[:, 1:],
        query_starts=jnp.asarray(inputs.query_starts),
        row_of_token=tokens.row,
        is_decode=settings.bucket.kind == "decode",
        mesh=settings.mesh,
        backend=settings.spec.delta_backend,
        batch_invariant=settings.batch_invariant,
    )
