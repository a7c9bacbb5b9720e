"""From the `sparse_attention` settings to every head's pattern."""

import math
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
from jaxtyping import Array

from jaxinfer.config.sparse import SparseAttention
from jaxinfer.model.decoder import DecoderOutputs
from jaxinfer.model.mixers.attention import attention_layers
from jaxinfer.model.paged import PagedContext
from jaxinfer.model.sharding import PADDING, HeadCounts, head_layout
from jaxinfer.model.spec import ModelSpec
from jaxinfer.sparse import patterns
from jaxinfer.sparse.attention import Measures, Method, Sparse, SparseContext
from jaxinfer.sparse.contexts import context_buckets
from jaxinfer.sparse.head_file import read_budgets
from jaxinfer.sparse.selector import (
    Budget,
    ByBudget,
    ForEveryHead,
    Kind,
    LayerHeads,
    Selector,
    read_segment,
    select,
)
from jaxinfer.utils.errors import first_line
from pallas_kernels import BLOCK, AttentionOptions, Span, for_cpu, pages_shape

# A head that only pads a device attends its own blocks and no more.
NOTHING = Budget(Kind.A_SHAPE, 0, 0)
# Sparse starts to win once a prompt outweighs selection, and is several times its heads' budgets.
# The GPU's figure is not measured.
LEAST_TOKENS_ON_CPU, LEAST_TOKENS_ON_GPU = 2048, 32768
TOKENS_PER_BUDGETED_KEY = 4


@dataclass(frozen=True)
class SparsePlan:
    method: Method
    budgets: list[list[Budget]]  # for each layer and query head

    def default_min_tokens(self, on_cpu: bool) -> int:
        keys = fmean(
            first * BLOCK if kind == Kind.BLOCK_SPARSE else first + second
            for kind, first, second in chain.from_iterable(self.budgets)
        )
        least = LEAST_TOKENS_ON_CPU if on_cpu else LEAST_TOKENS_ON_GPU
        return max(least, min(round(TOKENS_PER_BUDGETED_KEY * keys), 2**30 - 1))

    def keeping_index(self) -> "SparsePlan":
        assert isinstance(self.method, Sparse)
        return replace(self, method=replace(self.method, keeps_index=True))

    def forward(
        self,
        run_decoder: Callable[..., DecoderOutputs],
        spec: ModelSpec,
        mesh: Mesh,
        contexts: Mapping[int | None, PagedContext],
        caches: tuple[Array, ...],
    ) -> tuple[DecoderOutputs, Measures]:
        """Calls `run_decoder(contexts, caches)` with sparse attention in every layer.

        The measures are [layers, heads].
        """
        numbers = head_layout(head_counts(spec), mesh.shape).queries.ravel()
        heads = [
            LayerHeads(
                jnp.full(len(numbers), layer, jnp.int32),
                jnp.array(np.maximum(numbers, 0)),
                jnp.array([NOTHING if head == PADDING else budgets[head] for head in numbers]),
            )
            for layer, budgets in enumerate(self.budgets)
        ]
        sparse = {window: SparseContext(paged, self.method) for window, paged in contexts.items()}
        result = run_decoder(sparse, tuple(zip(caches, heads, strict=True)))
        caches, by_layer = zip(*result.caches, strict=True)
        real = np.flatnonzero(numbers != PADDING)
        measures = jax.tree.map(lambda *layers: jnp.stack(layers)[:, real], *by_layer)
        return result._replace(caches=caches), measures


def head_counts(spec: ModelSpec) -> HeadCounts:
    """Budgets and measures are tables by layer and head, so all layers must have the same."""
    layers = attention_layers(spec)
    if len(layers) < len(spec.layers) or len({layer.heads for layer in layers}) > 1:
        raise ValueError("sparse_attention needs a model with the same heads in every layer")
    return layers[0].heads


def make_plan(settings: SparseAttention, spec: ModelSpec) -> SparsePlan:
    num_layers = len(spec.layers)
    num_heads = head_counts(spec).num_heads
    given = settings.model_dump()
    everywhere = {
        "vertical_slash": Budget(Kind.VERTICAL_SLASH, given["vertical"], given["slash"]),
        "a_shape": Budget(Kind.A_SHAPE, given["sinks"], given["local"]),
        "block_sparse": Budget(Kind.BLOCK_SPARSE, given["blocks"]),
    }.get(str(settings.pattern), NOTHING)
    budgets = [[everywhere] * num_heads] * num_layers
    if settings.config:
        budgets = read_budgets(Path(settings.config).expanduser(), num_layers, num_heads)

    selector: Selector = ByBudget.for_any_of(list(chain.from_iterable(budgets)))
    if settings.pattern == "xattention":
        options = {name: given[name] for name in ("threshold", "stride")}
        selector = ForEveryHead(partial(patterns.xattention, **options))
    elif pattern := settings.custom_pattern():
        selector = ForEveryHead(pattern)
    return SparsePlan(Sparse(selector, settings.measure_mass), budgets)


def try_out(
    pattern: Callable[..., Any], spec: ModelSpec, sizes: list[int], page_size: int, max_pages: int
) -> None:
    """Traces a user's pattern at each size, so that its mistakes show before the weights load."""

    layer = attention_layers(spec)[0]

    def run(size: int, context: int) -> Any:
        queries = jnp.zeros((size, 1, layer.head_size), spec.dtype)
        pages = jnp.zeros(pages_shape(1, 1, page_size, layer.head_size), spec.dtype)
        zeros = jnp.zeros(math.ceil(context / page_size), jnp.int32)
        segment = read_segment(queries, pages, zeros, Span(zeros[0], zeros[0]), None)
        heads = LayerHeads(zeros[:1], zeros[:1], jnp.array([NOTHING]))
        return select(ForEveryHead(pattern), segment, heads, AttentionOptions(layer.score_scale))

    for size, context in product(sizes, context_buckets(max_pages * page_size, for_cpu())):
        try:
            jax.eval_shape(partial(run, size, context))
        except Exception as error:
            raise ValueError(
                f"sparse_attention: the pattern failed on {size} queries: {first_line(error)}"
            ) from error
