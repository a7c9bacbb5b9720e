"""Copies the last page of a fork's parent, in a small program of its own.

Few steps begin a fork, so the others are spared the launches.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxinfer.model.cache import PagedCacheSpec
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.model_step import NO_PAGE, state_shardings
from jaxinfer.runner.programs import Compiler, Program, named
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.batch import PageCopy

COPIES_PER_CALL = 8  # In each pool. Padding is read too, so a call is kept small.

# For each pool, the sources and then the destinations.
PackedCopies = Int[np.ndarray | Array, "pools 2 copies"]


def copy_program(compiler: Compiler, spec: ModelSpec, shapes: StepShapes) -> Program:
    """(caches, packed copies) -> caches"""
    outputs = state_shardings(spec, compiler.mesh, shapes).caches
    return compiler.program(named("copy_pages", _copy_pages, spec), donate=(0,), outputs=outputs)


def no_copies(num_pools: int) -> np.ndarray:
    """Padding has distinct destinations past any pool's end, as the scatter is promised."""
    packed = np.zeros((num_pools, 2, COPIES_PER_CALL), np.int32)
    packed[:, 1] = NO_PAGE + np.arange(COPIES_PER_CALL)
    return packed


def pack_copies(copies: list[PageCopy], num_pools: int) -> Iterator[PackedCopies]:
    """The argument of each call. No page is both a source and a destination, so any order does."""
    by_pool = [[copy for copy in copies if copy.pool == pool] for pool in range(num_pools)]
    for start in range(0, max(map(len, by_pool)), COPIES_PER_CALL):
        packed = no_copies(num_pools)
        for pool_copies in by_pool:
            for place, copy in enumerate(pool_copies[start : start + COPIES_PER_CALL]):
                packed[copy.pool, :, place] = copy.source, copy.destination
        yield packed


def _copy_pages(spec: ModelSpec, caches: tuple[Any, ...], packed: PackedCopies) -> tuple[Any, ...]:
    by_pool = dict(zip(spec.pools, jnp.asarray(packed), strict=True))
    return tuple(
        cache.copy_pages(pages, *by_pool[cache.pool])
        if isinstance(cache, PagedCacheSpec) and cache.owner is None
        else pages
        for cache, pages in zip(spec.caches, caches, strict=True)
    )
