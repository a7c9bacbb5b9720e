"""Turns the `sparse_attention` settings into a pattern and a budget for every head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinfer.config.sparse import SparseAttention, budgets_of
from jaxinfer.model.cache import Pool
from jaxinfer.model.decoder import DecoderOutputs
from jaxinfer.model.paged import PagedContext
from jaxinfer.model.sharding import PADDING, HeadCounts, head_layout
from jaxinfer.model.spec import ModelSpec
from jaxinfer.sparse import patterns
from jaxinfer.sparse.attention import Measures, Method, Sparse, SparseContext
from jaxinfer.sparse.contexts import context_buckets
from jaxinfer.sparse.flexprefill import FlexPrefill
from jaxinfer.sparse.head_file import read_budgets
from jaxinfer.sparse.segment import read_segment
from jaxinfer.sparse.selector import (
    Budget,
    ByBudget,
    ForEveryHead,
    Kind,
    LayerHeads,
    Selector,
    select,
)
from jaxinfer.utils.errors import first_line
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import BLOCK, AttentionOptions, Span, for_cpu, pages_shape

# This budget selects nothing, so a head with it attends only its own blocks. It goes to heads that
# pad a device, and stands in where the pattern takes no budget.
EMPTY_BUDGET = Budget(Kind.A_SHAPE, 0, 0)
# Sparse prefill is faster only once a prompt is long enough to repay the selection, and is several
# times as long as its heads' budgets. The GPU's figure is not measured.
MIN_TOKENS_ON_CPU = 2048
MIN_TOKENS_ON_GPU = 32768
TOKENS_PER_BUDGETED_KEY = 4


@dataclass(frozen=True)
class SparsePlan:
    """How a model attends in a sparse step: one method, and a budget for every head."""

    method: Method
    budgets: list[list[Budget]]  # By layer and query head.

    def default_min_tokens(self, on_cpu: bool) -> int:
        """Returns the prompt length from which sparse prefill is expected to beat dense."""
        mean_keys = fmean(
            first * BLOCK if kind == Kind.BLOCK_SPARSE else first + second
            for kind, first, second in chain.from_iterable(self.budgets)
        )
        by_budget = min(round(TOKENS_PER_BUDGETED_KEY * mean_keys), 2**30 - 1)
        return max(MIN_TOKENS_ON_CPU if on_cpu else MIN_TOKENS_ON_GPU, by_budget)

    def keeping_index(self) -> "SparsePlan":
        """Returns a plan whose measures also hold each layer's `SparseIndex`."""
        assert isinstance(self.method, Sparse)
        return replace(self, method=replace(self.method, keeps_index=True))

    def forward(
        self,
        run_decoder: Callable[..., DecoderOutputs],
        spec: ModelSpec,
        mesh: Mesh,
        contexts: Mapping[Pool, PagedContext],
        caches: tuple[Any, ...],
    ) -> tuple[DecoderOutputs, Measures]:
        """Calls `run_decoder(contexts, caches)` with sparse attention in every layer.

        The measures are [layers, heads].
        """
        # The heads are in the order in which the devices hold them, with padding.
        head_ids = head_layout(head_counts(spec), mesh.shape).queries.ravel()
        (context_length,) = next(iter(contexts.values())).context_lengths
        layer_heads = [
            LayerHeads(
                jnp.full(len(head_ids), layer, jnp.int32),
                jnp.array(np.maximum(head_ids, 0)),
                jnp.array(
                    [EMPTY_BUDGET if head == PADDING else budgets[head] for head in head_ids]
                ),
                jnp.full(len(head_ids), context_length),
            )
            for layer, budgets in enumerate(self.budgets)
        ]
        sparse = {pool: SparseContext(paged, self.method) for pool, paged in contexts.items()}
        result = run_decoder(sparse, tuple(zip(caches, layer_heads, strict=True)))
        caches, by_layer = zip(*result.caches, strict=True)
        real_heads = np.flatnonzero(head_ids != PADDING)
        measures = jax.tree.map(lambda *layers: jnp.stack(layers)[:, real_heads], *by_layer)
        return result._replace(caches=caches), measures


def head_counts(spec: ModelSpec) -> HeadCounts:
    """Returns the head counts, which all layers must share, so that budgets form a table."""
    caches = spec.paged_caches
    obstacles = {
        "recurrent layers": spec.recurrent_caches,
        "a latent cache": any(cache.value_size for cache in caches),
        "layers that share keys and values": any(cache.owner is not None for cache in caches),
    }
    if found := [name for name, is_present in obstacles.items() if is_present]:
        raise ValueError(f"sparse_attention is not supported for a model with {found[0]}")
    if len({(cache.heads, cache.head_size) for cache in caches}) > 1:
        raise ValueError("sparse_attention needs a model with the same heads in every layer")
    return caches[0].heads


def make_plan(settings: SparseAttention, spec: ModelSpec) -> SparsePlan:
    num_layers = len(spec.layers)
    num_heads = head_counts(spec).num_heads
    values = settings.model_dump()
    budget_by_pattern = {
        "vertical_slash": Budget(Kind.VERTICAL_SLASH, values["vertical"], values["slash"]),
        "a_shape": Budget(Kind.A_SHAPE, values["sinks"], values["local"]),
        "tri_shape": Budget(Kind.A_SHAPE, values["sinks"], values["local"]),
        "block_sparse": Budget(Kind.BLOCK_SPARSE, values["blocks"]),
    }
    budget = budget_by_pattern.get(str(settings.pattern), EMPTY_BUDGET)
    budgets = [[budget] * num_heads] * num_layers
    if settings.config:
        budgets = read_budgets(Path(settings.config).expanduser(), num_layers, num_heads)

    selector: Selector = ByBudget.for_any_of(list(chain.from_iterable(budgets)))
    options = {name: values[name] for name in budgets_of(settings.pattern)}
    if settings.pattern == "xattention":
        selector = ForEveryHead(partial(patterns.xattention, **options))
    elif settings.pattern == "tri_shape":
        selector = ForEveryHead(partial(patterns.tri_shape, **options))
    elif settings.pattern == "flexprefill":
        selector = FlexPrefill(**options)
    elif pattern := settings.custom_pattern():
        selector = ForEveryHead(pattern)
    return SparsePlan(Sparse(selector, settings.measure_mass), budgets)


def check_custom_pattern(
    pattern: Callable[..., Any],
    spec: ModelSpec,
    segment_sizes: list[int],
    page_size: int,
    max_pages: int,
) -> None:
    """Traces a user's pattern for each segment size, so that mistakes show before weights load."""
    head_size = spec.paged_caches[0].head_size

    def trace(size: int, context_length: int) -> Any:
        queries = jnp.zeros((size, 1, head_size), spec.dtype)
        pages = jnp.zeros(pages_shape(1, 1, page_size, head_size), spec.dtype)
        zeros = jnp.zeros(cdiv(context_length, page_size), jnp.int32)
        segment = read_segment(queries, pages, zeros, Span(zeros[0], zeros[0]), None)
        heads = LayerHeads(zeros[:1], zeros[:1], jnp.array([EMPTY_BUDGET]))
        return select(ForEveryHead(pattern), segment, heads, AttentionOptions(head_size**-0.5))

    for size, context_length in product(
        segment_sizes, context_buckets(max_pages * page_size, for_cpu())
    ):
        try:
            jax.eval_shape(partial(trace, size, context_length))
        except Exception as error:
            raise ValueError(
                f"sparse_attention: the pattern failed on {size} queries: {first_line(error)}"
            ) from error
