"""The attention kernel: a thread block attends tiles of queries to runs of key blocks.

An `AttentionJob` supplies the queries and keys, so prefill, decode and sparse attention share it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.architecture import current_gpu
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.layouts import Ref
from pallas_kernels.gpu.mma_attention import MmaBlock
from pallas_kernels.gpu.stages import with_fp8_as
from pallas_kernels.gpu.tuning import Schedule
from pallas_kernels.gpu.wgmma_attention import WgmmaBlock
from pallas_kernels.gpu.wide_wgmma_attention import WideWgmmaBlock
from pallas_kernels.options import AttentionOptions, Backend
from pallas_kernels.paged_attention.pages import is_fp8


def attend(
    for_each_job: Callable[..., None],
    arguments: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    grid: dict[str, int],
    *,
    pages: Array,
    schedule: Schedule,
    options: AttentionOptions,
    backend: Backend,
) -> Sequence[Array]:
    """Launch the attention kernel, and return its outputs.

    Inside the kernel, `for_each_job(run, *refs)` must call `run` on each job of the running team
    (see `Schedule`). It gets a ref for each argument and each output. The last grid axis runs
    fastest.
    """
    dtype = outputs[0].dtype
    wgmma_class = WideWgmmaBlock if pages.shape[4] > 128 else WgmmaBlock
    block_class = wgmma_class if current_gpu().has_wgmma else MmaBlock

    def kernel(*refs: Ref) -> None:
        *arrays, shared = refs
        block_class.run_all(
            lambda run: for_each_job(run, *arrays), shared, schedule, options, is_fp8(pages)
        )

    num_warpgroups = schedule.teams * (schedule.consumers + 1)
    threads = {"num_threads": num_warpgroups, "thread_name": "warpgroup"}
    return launch(
        kernel,
        with_fp8_as(dtype, arguments),
        interpret=backend == "interpret",
        out_type=tuple(outputs),
        scratch_types=[block_class.scratch(schedule, with_fp8_as(dtype, pages), options)],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name="attention",
        # No reduction crosses warps. Without that scratch, two blocks fit an Ada's multiprocessor.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        **(threads if schedule.producer else {}),
    )
