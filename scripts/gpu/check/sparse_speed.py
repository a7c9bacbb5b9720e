"""Times one layer of Llama-3.1-8B's sparse prefill, with its index, against dense cuDNN.

Random weights have no structure to find, so queries and keys are one vector plus noise, under RoPE.
Attention then falls with distance, unevenly, as in trained heads. The time follows the density.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.timing import time_in_turns
from jaxinfer.model.rope import Rope, rotate, rotation_at
from jaxinfer.sparse.attention import Measures, Sparse
from jaxinfer.sparse.contexts import context_buckets
from jaxinfer.sparse.selector import Budget, ByBudget, Kind, LayerHeads
from pallas_kernels import Span
from scripts.gpu.check import Rows
from scripts.gpu.check.attention_speed import contiguous_heads, library_attention
from scripts.gpu.check.batches import Heads, kernel_backend
from scripts.gpu.check.profiles import profile

BUDGET = Budget(Kind.VERTICAL_SLASH, 512, 2048)  # MInference uses this for the model.


def measure(toy: bool) -> Rows:
    heads = Heads(1, 1, 64) if toy else Heads()
    segment = 128 if toy else 8192
    lengths = [128] if toy else [16384, 32768, 131072]
    for length in lengths:
        run = whole_prompt(heads, length, segment, toy)
        # These calls take milliseconds on large arrays, so each can be a launch of its own.
        cudnn = jax.jit(partial(library_attention, toy=toy))
        times = time_in_turns(
            {"ours": run, "cudnn": partial(cudnn, *contiguous_heads(heads, length))}
        )
        pairs = sum(float(measures.pairs.mean()) for _, measures in run())
        yield {
            "name": f"vertical-slash {BUDGET[1:]}, {length}",
            "goal": "sparse" if length == lengths[-1] else None,
            "density": pairs / (length * (length + 1) / 2),
            "ms": 1e3 * times["ours"],
            "times_cudnn": times["cudnn"] / times["ours"],
            "profile": profile(run),
        }


def whole_prompt(heads: Heads, length: int, segment: int, toy: bool) -> Callable[[], list]:
    """Return a function that attends a prompt of `length` tokens, one segment at a time."""
    num_heads = heads.group * heads.kv_heads
    rope = Rope(tuple(500_000 ** -np.linspace(0, 1, heads.size // 2, endpoint=False)))

    @jax.jit
    def make_inputs() -> tuple[list[jax.Array], jax.Array]:
        def normal(seed: int, *shape: int) -> jax.Array:
            return jax.random.normal(jax.random.key(seed), (*shape, heads.size))

        rotation = rotation_at(rope, jnp.arange(length))
        shared = normal(0, heads.kv_heads)
        queries = rotate(
            shared.repeat(heads.group, axis=0) + normal(1, length, num_heads), rotation
        )
        keys = rotate(shared + normal(2, length, heads.kv_heads), rotation)
        pages = jnp.stack([keys, normal(3, length, heads.kv_heads)], axis=2).astype(heads.dtype)
        pages = pages.reshape(-1, heads.page_size, *pages.shape[1:]).transpose(0, 2, 3, 1, 4)
        return jnp.split(queries.astype(heads.dtype), length // segment), pages

    @jax.jit
    def attend(
        queries: jax.Array, table: jax.Array, end: jax.Array, pages: jax.Array
    ) -> tuple[jax.Array, Measures]:
        layer = LayerHeads(
            jnp.zeros(num_heads, int), jnp.arange(num_heads), jnp.array([BUDGET] * num_heads)
        )
        span = Span(end - segment, end)
        method = Sparse(ByBudget.for_any_of([BUDGET]))
        return method(layer, queries, pages, table, span, heads.options, kernel_backend(toy))

    segments, pages = make_inputs()
    steps = []
    for queries, end in zip(segments, range(segment, length + 1, segment), strict=True):
        # As in the engine, a step gets the pages of its context bucket.
        context = next(size for size in context_buckets(length, on_cpu=toy) if size >= end)
        steps.append((queries, jnp.arange(context // heads.page_size), jnp.int32(end)))
    return lambda: [attend(*step, pages) for step in steps]
