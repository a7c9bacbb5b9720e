"""Random paged input for the attention operations, and their float64 reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import AttentionOptions, pages_shape
from pallas_kernels.utils import cdiv
from tests.support.gpus import FORMS, checked_as

TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
BACKENDS = ["xla", *FORMS]


@dataclasses.dataclass
class Case:
    """The head sizes, page size and options of one attention test."""

    group: int = 4
    kv_heads: int = 1
    head_size: int = 64
    page_size: int = 64
    window: int | None = None
    soft_cap: float | None = None
    dtype: str = "bfloat16"

    @property
    def options(self):
        return AttentionOptions(self.head_size**-0.5, self.window, self.soft_cap)


def make_batch(case, lengths, sizes, seed=0):
    """Returns queries, pages, page table and the expected output."""
    rng = np.random.default_rng(seed)
    dtype = jnp.dtype(case.dtype)
    heads = case.group * case.kv_heads
    width = cdiv(max(lengths), case.page_size)
    table = rng.permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)
    shape = pages_shape(table.size, case.kv_heads, case.page_size, case.head_size)
    pages = np.full(shape, np.nan, dtype)
    queries = []
    expected = []
    for row, (length, size) in enumerate(zip(lengths, sizes, strict=True)):
        q = (2 * rng.standard_normal((size, heads, case.head_size))).astype(dtype)
        kv = rng.standard_normal((length, case.kv_heads, 2, case.head_size)).astype(dtype)
        for key in range(max(0, length - size - (case.window or length) + 1), length):
            pages[table[row, key // case.page_size], :, :, key % case.page_size] = kv[key]
        queries.append(q)
        expected.append(plain_attention(case, q.astype(np.float64), kv.astype(np.float64)))
    return np.concatenate(queries), pages, table, np.concatenate(expected)


def plain_attention(case, queries, kv):
    output = np.zeros_like(queries)
    kv = kv.repeat(case.group, axis=1)
    for row, query in enumerate(queries):
        end = len(kv) - len(queries) + row + 1
        seen = kv[max(0, end - (case.window or end)) : end]
        scores = np.einsum("hd,khd->hk", query, seen[:, :, 0]) / np.sqrt(case.head_size)
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        output[row] = np.einsum("hk,khd->hd", weights / weights.sum(1)[:, None], seen[:, :, 1])
    return output


def run(version, function, *arguments):
    """Call `function(backend, *arguments)` under `jit`, as this version of the operation."""
    with checked_as(version) as backend:
        output = jax.jit(lambda *arrays: function(backend, *arrays))(*arguments)
        return np.asarray(output).astype(np.float64)


def unpaged(pages, table, length):
    """[kv_heads, K or V, length, head_size] in float64, with zero for NaN."""
    return np.nan_to_num(np.concatenate(np.float64(pages[table]), axis=2)[:, :, :length])
