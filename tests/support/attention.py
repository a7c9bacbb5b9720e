"""Random paged input for the attention operations, and their float64 reference."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from pallas_kernels import AttentionOptions, pages_shape
from pallas_kernels.utils import cdiv
from tests.support.gpus import FORMS, checked_as

TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
FP8 = ml_dtypes.float8_e4m3fn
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
    has_sinks: bool = False
    value_size: int | None = None
    is_fp8: bool = False
    reorders_sums: bool = False

    @property
    def options(self):
        scale = self.head_size**-0.5
        others = {"value_size": self.value_size, "reorders_sums": self.reorders_sums}
        return AttentionOptions(scale, self.window, self.soft_cap, **others)

    @property
    def sinks(self):
        """They range from a negligible share of a long row's softmax to most of it."""
        sinks = np.linspace(9, -2, self.group * self.kv_heads, dtype=np.float32)
        return sinks if self.has_sinks else None


SINKS = Case(group=8, kv_heads=2, window=128, has_sinks=True)
HEAD_512 = Case(group=4, kv_heads=2, head_size=512)
LATENT = Case(group=20, head_size=576, value_size=512)


def make_batch(case, lengths, sizes, seed=0):
    """Returns queries, pages, page table and the expected output."""
    rng = np.random.default_rng(seed)
    dtype = jnp.dtype(case.dtype)
    heads = case.group * case.kv_heads
    width = cdiv(max(lengths), case.page_size)
    table = rng.permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)
    has_values = case.value_size is None
    shape = pages_shape(table.size, case.kv_heads, case.page_size, case.head_size, has_values)
    pages = np.full(shape, np.nan, dtype)
    queries = []
    expected = []
    for row, (length, size) in enumerate(zip(lengths, sizes, strict=True)):
        q = (2 * rng.standard_normal((size, heads, case.head_size))).astype(dtype)
        kv = rng.standard_normal((length, case.kv_heads, shape[2], case.head_size)).astype(dtype)
        if case.is_fp8:
            kv = kv.astype(FP8).astype(dtype)
        for key in range(max(0, length - size - (case.window or length) + 1), length):
            pages[table[row, key // case.page_size], :, :, key % case.page_size] = kv[key]
        queries.append(q)
        expected.append(plain_attention(case, q.astype(np.float64), kv.astype(np.float64)))
    if case.is_fp8:
        pages = np.ascontiguousarray(np.moveaxis(pages.astype(FP8), 2, -1)).view(np.int16)
        pages = np.moveaxis(pages, -1, 2)
    return np.concatenate(queries), pages, table, np.concatenate(expected)


def plain_attention(case, queries, kv):
    output = np.zeros_like(queries[..., : case.value_size])
    kv = kv.repeat(case.group, axis=1)
    for row, query in enumerate(queries):
        end = len(kv) - len(queries) + row + 1
        seen = kv[max(0, end - (case.window or end)) : end]
        scores = np.einsum("hd,khd->hk", query, seen[:, :, 0]) / np.sqrt(case.head_size)
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        values = seen[:, :, -1, : case.value_size]
        output[row] = np.einsum("hk,khd->hd", softmax(scores, case.sinks), values)
    return output


def softmax(scores, sinks):
    """The probabilities of [heads, keys] scores, where a head's sink takes its share."""
    logits = scores if sinks is None else np.column_stack([scores, sinks])
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights[:, : scores.shape[1]] / weights.sum(axis=1, keepdims=True)


def run(version, function, *arguments, compiler_options=None):
    """Call `function(backend, *arguments)` under `jit`, as this version of the operation."""
    with checked_as(version) as backend:
        call = jax.jit(lambda *own: function(backend, *own), compiler_options=compiler_options)
        output = call(*arguments)
        return np.asarray(output).astype(np.float64)


def unpaged(pages, table, length):
    """[kv_heads, K or V, length, head_size] in float64, with zero for NaN."""
    if pages.dtype == np.int16:
        pages = np.moveaxis(np.ascontiguousarray(pages[:, :, 0, ..., None]).view(FP8), -1, 2)
    return np.nan_to_num(np.concatenate(np.float64(pages[table]), axis=2)[:, :, :length])
