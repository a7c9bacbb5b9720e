"""Runs Mosaic GPU kernels in JAX's interpreter, with patches for what that lacks."""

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
_products_are_late = contextvars.ContextVar("products_are_late", default=False)


def interpret_kernel(body: Callable[..., None], arguments: Sequence[Any], **options: Any) -> Any:
    _allow_several_devices()
    params = plgpu.InterpretGPUParams(detect_races=_detecting_races.get())
    with _missing_operations(), _inline_code(), _late_products():
        return plgpu.kernel(body, interpret=params, **options)(*arguments)


@contextlib.contextmanager
def race_detection(late_products: bool = False) -> Iterator[None]:
    """Raises if a kernel that is traced, interpreted and awaited in this block has a data race.

    The interpreter ends a `wgmma` as soon as it starts. With `late_products` it runs only when it
    is waited for, which shows an operand that is overwritten meanwhile.
    """
    # Private, so imported only where a change in JAX cannot break the kernels on a GPU.
    from jax._src import dispatch
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call

    token, lateness = _detecting_races.set(True), _products_are_late.set(late_products)
    try:
        yield
        if interpret_pallas_call.get_races().races_found:
            raise RuntimeError("the kernel has a data race")
    finally:
        _detecting_races.reset(token)
        _products_are_late.reset(lateness)
        # A failed kernel would otherwise fail the next one too.
        interpret_pallas_call.reset_gpu_interpret_mode_state()
        dispatch.runtime_tokens.clear()


@functools.cache
def _allow_several_devices() -> None:
    """All devices share the interpreter's state, and these methods act on the whole of it.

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
    """The interpreter has no `mma` or cp.async, cannot set an accumulator, and before JAX 0.12
    cannot multiply from registers."""
    from jax._src.pallas.mosaic_gpu import primitives

    wgmma, copy, load = plgpu.wgmma, plgpu.copy_gmem_to_smem, primitives.wgmma_accumulator_load
    starts: dict[int, tuple[Any, jax.Array]] = {}

    def start_from(accumulator: Any, value: jax.Array) -> None:
        starts[id(accumulator)] = accumulator, value  # holding it keeps its id from being reused

    def load_with_start(accumulator: Any, **options: Any) -> jax.Array:
        _, start = starts.get(id(accumulator), (None, 0))
        return start + load(accumulator, **options)

    def from_registers(accumulator: Any, left: Any, right: Any) -> None:
        if isinstance(left, jax.Ref) or not isinstance(left, jax.Array):
            wgmma(accumulator, left, right)
            return
        product = jax.numpy.dot(left, right[...], preferred_element_type="float32")
        plgpu.commit_smem()  # a real wgmma reads through the same proxy as the next copy writes
        start_from(accumulator, starts[id(accumulator)][1] + product)

    def mma(total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        return total + jax.numpy.dot(left, right, preferred_element_type="float32")

    def copy_at_once(source: Any, target: Any, barrier: Any = None, **_: Any) -> None:
        """This shows a refill that comes too early. A missing wait shows on the TMA path."""
        if barrier is None:
            target[...] = source[...]
        else:
            copy(source, target, barrier)

    with (
        mock.patch.multiple(
            plgpu, mma=mma, copy_gmem_to_smem=copy_at_once, wait_gmem_to_smem=lambda _: None
        ),
        mock.patch("pallas_kernels.gpu.mma.mma_from_registers", mma),
        mock.patch.object(primitives, "wgmma_accumulator_store", start_from),
        mock.patch.object(primitives, "wgmma_accumulator_load", load_with_start),
        mock.patch.object(
            plgpu, "wgmma", wgmma if jax.__version_info__ >= (0, 12) else from_registers
        ),
    ):
        yield


@contextlib.contextmanager
def _inline_code() -> Iterator[None]:
    """The interpreter cannot run `inline_mgpu`, so these do the same in plain Pallas."""

    def indices(shape: tuple[int, ...], axis: int, _: Any = None) -> jax.Array:
        return jax.lax.broadcasted_iota("int32", shape, axis)

    def gather(ref: Any, rows: jax.Array, columns: jax.Array, _: Any) -> jax.Array:
        return ref[...].at[rows, columns].get(mode="fill", wrap_negative_indices=False)

    def scatter(ref: Any, rows: jax.Array, columns: jax.Array, values: jax.Array, _: Any) -> None:
        # A row at a time, so that race detection sees exactly what is written.
        @pl.loop(0, len(values))
        def store_row(number: jax.Array) -> None:
            @pl.when(rows[number, 0] >= 0)
            def store() -> None:
                ref[rows[number, 0], pl.ds(columns[number, 0], values.shape[1])] = values[number]

    with mock.patch.multiple(
        "pallas_kernels.gpu.indexed", indices=indices, gather=gather, scatter=scatter
    ):
        yield


@contextlib.contextmanager
def _late_products() -> Iterator[None]:
    from jax._src.pallas.mosaic_gpu import primitives

    wgmma, load = plgpu.wgmma, primitives.wgmma_accumulator_load
    in_flight: list[tuple[Any, ...]] = []

    def wait_and_load(accumulator: Any, wait_n: int = 0) -> jax.Array:
        while len(in_flight) > wait_n:
            wgmma(*in_flight.pop(0))
        return load(accumulator)

    with contextlib.ExitStack() as stack:
        if _products_are_late.get():
            stack.enter_context(mock.patch.object(plgpu, "wgmma", lambda *x: in_flight.append(x)))
            for module in (plgpu, primitives):
                stack.enter_context(
                    mock.patch.object(module, "wgmma_accumulator_load", wait_and_load)
                )
        yield
