"""Running Mosaic GPU kernels in JAX's interpreter, with patches for what it lacks."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_detecting_races = contextvars.ContextVar("detecting_races", default=False)
_delaying_wgmma = contextvars.ContextVar("delaying_wgmma", default=False)


def interpret_kernel(body: Callable[..., None], arguments: Sequence[Any], **options: Any) -> Any:
    """Run `plgpu.kernel(body, **options)` on a CPU."""
    _allow_several_devices()
    params = plgpu.InterpretGPUParams(detect_races=_detecting_races.get())
    with _missing_operations(), _inline_code(), _delayed_wgmma():
        return plgpu.kernel(body, interpret=params, **options)(*arguments)


@contextlib.contextmanager
def race_detection(delay_wgmma: bool = False) -> Iterator[None]:
    """Raise if a kernel that is traced, interpreted and awaited in this block has a data race.

    The interpreter finishes a `wgmma` as soon as it starts. With `delay_wgmma`, a `wgmma` runs only
    when it is waited for, which exposes an operand that is overwritten in the meantime.
    """
    # These are private, so they are imported where a change in JAX cannot break the GPU path.
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    races_token = _detecting_races.set(True)
    delay_token = _delaying_wgmma.set(delay_wgmma)
    try:
        yield
        if interpret_pallas_call.get_races().races_found:
            raise RuntimeError("the kernel has a data race")
    finally:
        _detecting_races.reset(races_token)
        _delaying_wgmma.reset(delay_token)
        # A failed kernel would otherwise fail the next one too.
        interpret_pallas_call.reset_gpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()


@functools.cache
def _allow_several_devices() -> None:
    """Turn off two interpreter methods that break when several devices share its state.

    The first device to finish a block would reset the others' registers and copies in mid-block,
    and the first to finish the kernel would report their live barriers as leaked.
    """
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    def on_one_device_only(method: Callable[[Any], None]) -> Callable[[Any], None]:
        def guarded(memory: Any) -> None:
            # The constructor makes the state by resetting it.
            if memory.num_devices == 1 or not hasattr(memory, "next_regs_id"):
                method(memory)

        return guarded

    for name in ("reset_per_cluster_state", "assert_no_barriers_allocated"):
        if method := getattr(GPUSharedMemory, name, None):
            setattr(GPUSharedMemory, name, on_one_device_only(method))


@contextlib.contextmanager
def _missing_operations() -> Iterator[None]:
    """Patch in the operations that the interpreter lacks.

    It has no `mma` or cp.async, cannot set an accumulator, and before JAX 0.12 cannot run a `wgmma`
    whose left operand is in registers.
    """
    from jax._src.pallas.mosaic_gpu import primitives

    wgmma = plgpu.wgmma
    copy = plgpu.copy_gmem_to_smem
    load = primitives.wgmma_accumulator_load
    initial_values: dict[int, tuple[Any, jax.Array]] = {}

    def set_initial_value(accumulator: Any, value: jax.Array) -> None:
        # Holding the accumulator keeps its id from being reused.
        initial_values[id(accumulator)] = accumulator, value

    def load_with_initial_value(accumulator: Any, **options: Any) -> jax.Array:
        _, initial_value = initial_values.get(id(accumulator), (None, 0))
        return initial_value + load(accumulator, **options)

    def from_registers(accumulator: Any, left: Any, right: Any) -> None:
        if isinstance(left, jax.Ref) or not isinstance(left, jax.Array):
            wgmma(accumulator, left, right)
            return
        result = jax.numpy.dot(left, right[...], preferred_element_type="float32")
        plgpu.commit_smem()  # a real wgmma reads through the same proxy as the next copy writes
        set_initial_value(accumulator, initial_values[id(accumulator)][1] + result)

    def mma(acc: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        return acc + jax.numpy.dot(left, right, preferred_element_type="float32")

    def copy_synchronously(source: Any, target: Any, barrier: Any = None, **_: Any) -> None:
        """Stand in for cp.async. This exposes an early refill; TMA exposes a missing wait."""
        if barrier is None:
            target[...] = source[...]
        else:
            copy(source, target, barrier)

    with (
        mock.patch.multiple(
            plgpu, mma=mma, copy_gmem_to_smem=copy_synchronously, wait_gmem_to_smem=lambda _: None
        ),
        mock.patch("pallas_kernels.gpu.mma.mma_from_registers", mma),
        mock.patch.object(primitives, "wgmma_accumulator_store", set_initial_value),
        mock.patch.object(primitives, "wgmma_accumulator_load", load_with_initial_value),
        mock.patch.object(
            plgpu, "wgmma", wgmma if jax.__version_info__ >= (0, 12) else from_registers
        ),
    ):
        yield


@contextlib.contextmanager
def _inline_code() -> Iterator[None]:
    """Replace the functions that use `inline_mgpu`, which cannot be interpreted, with Pallas."""

    def indices(shape: tuple[int, ...], axis: int, _: Any = None) -> jax.Array:
        return jax.lax.broadcasted_iota("int32", shape, axis)

    def gather(ref: Any, rows: jax.Array, columns: jax.Array, _: Any) -> jax.Array:
        return ref[...].at[rows, columns].get(mode="fill", wrap_negative_indices=False)

    def look_up(table: Any, index: jax.Array, _: Any) -> jax.Array:
        return table[...].at[index].get(mode="fill", wrap_negative_indices=False)

    def scatter(ref: Any, rows: jax.Array, columns: jax.Array, values: jax.Array, _: Any) -> None:
        # Rows are stored one at a time, so that race detection sees exactly what is written.
        @pl.loop(0, len(values))
        def store_row(row: jax.Array) -> None:
            @pl.when(rows[row, 0] >= 0)
            def store() -> None:
                ref[rows[row, 0], pl.ds(columns[row, 0], values.shape[1])] = values[row]

    def assemble(words: jax.Array, fields: Any, constant: int, dtype: Any) -> jax.Array:
        moved = (((words >> source) & ((1 << width) - 1)) << to for source, to, width in fields)
        return jax.lax.bitcast_convert_type(sum(moved, jax.numpy.uint16(constant)), dtype)

    def small_floats(
        words: jax.Array, shift: int, source: Any, dtype: Any, _: Any = None
    ) -> jax.Array:
        # The real one passes through subnormal numbers, which XLA on a CPU flushes to zero.
        unsigned = (words >> shift).astype(f"uint{jax.numpy.finfo(source).bits}")
        floats = jax.lax.bitcast_convert_type(unsigned, source).astype(dtype)
        return jax.numpy.nan_to_num(floats, nan=480)  # It reads FP8's NaN as one more number.

    with (
        mock.patch.multiple(
            "pallas_kernels.gpu.indexed",
            indices=indices,
            gather=gather,
            keep_branches_apart=lambda: None,
            look_up=look_up,
            scatter=scatter,
        ),
        mock.patch.multiple(
            "pallas_kernels.gpu.bit_fields", _assemble=assemble, small_floats=small_floats
        ),
        mock.patch("pallas_kernels.gpu.fma.multiply_add", lambda a, b, c, _: a * b + c),
    ):
        yield


@contextlib.contextmanager
def _delayed_wgmma() -> Iterator[None]:
    """If `race_detection` asks for it, run each `wgmma` only when its result is awaited."""
    from jax._src.pallas.mosaic_gpu import primitives

    wgmma = plgpu.wgmma
    load = primitives.wgmma_accumulator_load
    in_flight: list[tuple[Any, ...]] = []

    def wait_and_load(accumulator: Any, wait_n: int = 0) -> jax.Array:
        while len(in_flight) > wait_n:
            wgmma(*in_flight.pop(0))
        return load(accumulator)

    with contextlib.ExitStack() as stack:
        if _delaying_wgmma.get():
            stack.enter_context(mock.patch.object(plgpu, "wgmma", lambda *x: in_flight.append(x)))
            for module in (plgpu, primitives):
                stack.enter_context(
                    mock.patch.object(module, "wgmma_accumulator_load", wait_and_load)
                )
        yield
