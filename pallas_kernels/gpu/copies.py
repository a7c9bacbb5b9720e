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


def copy_barriers(num_copies: int, num_barriers: int = 1) -> Any:
    """Return the scratch type of barriers that each await `num_copies`, or None without TMA."""
    return (
        plgpu.Barrier(num_arrivals=num_copies, num_barriers=num_barriers)
        if current_gpu().has_tma
        else None
    )


def copyable_columns(shape: tuple[int, ...], widest: int) -> int:
    """Return the width of a buffer's tiles of 8 rows. cp.async needs as many for each warp."""
    *_, rows, columns = shape
    width = widest
    while not current_gpu().has_tma and (rows // 8) * (columns // width) % 4:
        width //= 2
    return width


def barrier_at(barriers: Ref | None, index: Array | int) -> Ref | None:
    return None if barriers is None else barriers.at[index]


def start_copy(source: Ref, target: Ref, barrier: Ref | None) -> None:
    if barrier is None:
        plgpu.copy_gmem_to_smem(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
    else:
        plgpu.copy_gmem_to_smem(source, target, barrier)


def await_copies(
    barrier: Ref | None, num_pending: int = 0, all_started: Array | None = None
) -> None:
    """Wait for the copies that were started on `barrier`.

    cp.async has no barriers, and can only count: it waits for all but the newest `num_pending`
    copies if `all_started` is true, and otherwise for every copy.
    """
    if barrier is not None:
        plgpu.barrier_wait(barrier)
    elif all_started is None:
        plgpu.wait_gmem_to_smem(0)
    else:
        lax.cond(
            all_started,
            lambda: plgpu.wait_gmem_to_smem(num_pending),
            lambda: plgpu.wait_gmem_to_smem(0),
        )


def fence() -> None:
    """Order plain loads and stores before TMA's. Mosaic itself syncs the warps before a copy."""
    if current_gpu().has_tma:
        plgpu.commit_smem()


def store_unoptimized(target: Ref, value: Array) -> None:
    """Store even part of a cache line, which a plain store refuses from JAX 0.12 on."""
    if jax.__version_info__ < (0, 12):
        target[...] = value
    else:
        plgpu.store(target, value, optimized=False)
