"""Asynchronous copies into shared memory: by TMA with a barrier, or before Hopper by cp.async.

Mosaic's cp.async reads wrong addresses, without an error, unless the target is swizzled and the
source is indexed by single numbers on its leading axes only.
"""

from typing import Any

import jax
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.layouts import Ref


def copy_barriers(copies: int, count: int = 1) -> Any:
    """Scratch for `count` barriers that each wait for so many copies. cp.async has none."""
    return plgpu.Barrier(num_arrivals=copies, num_barriers=count) if current_gpu().has_tma else None


def barrier_at(barriers: Ref | None, index: Array | int) -> Ref | None:
    return None if barriers is None else barriers.at[index]


def start_copy(source: Ref, target: Ref, barrier: Ref | None) -> None:
    if barrier is None:
        plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
    else:
        plgpu.copy_gmem_to_smem(source, target, barrier)


def await_copies(barrier: Ref | None, later: int = 0, all_started: Array | None = None) -> None:
    """cp.async can only count: it leaves `later` copies running, provided that `all_started`."""
    if barrier is not None:
        plgpu.barrier_wait(barrier)
    elif all_started is None:
        plgpu.wait_gmem_to_smem(0)
    else:
        lax.cond(
            all_started, lambda: plgpu.wait_gmem_to_smem(later), lambda: plgpu.wait_gmem_to_smem(0)
        )


def fence() -> None:
    """Orders plain loads and stores before TMA's. Mosaic has the warps meet before any copy."""
    if current_gpu().has_tma:
        plgpu.commit_smem()


def store_anywhere(target: Ref, value: Array) -> None:
    """From JAX 0.12, a plain store refuses to write part of a cache line."""
    if jax.__version_info__ < (0, 12):
        target[...] = value
    else:
        plgpu.store(target, value, optimized=False)
