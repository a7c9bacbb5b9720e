"""Plugs the emulator into JAX: each launch becomes a callback in an ordinary CPU computation."""

import contextlib
import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import architecture
from pallas_kernels.gpu.launch import launching_with
from scripts.gpu.compiler.gpus import CARDS
from scripts.gpu.emulator.errors import EmulationError
from scripts.gpu.emulator.lowering import CustomCall, compile_launch
from scripts.gpu.emulator.memory import POISON, Region


@contextlib.contextmanager
def emulating(card: str = "h100") -> Iterator[Counter[str]]:
    """Runs every kernel that any thread traces in this block from its PTX for the card.

    It replaces both the "mosaic" and the "interpret" back end. Wait for results inside the block.
    Yields the count of the launches that have run, by the module that defines the kernel.
    """
    if card not in CARDS:
        raise ValueError(f"no card is called {card!r}; choose from {', '.join(CARDS)}")
    launcher = _Launcher(card)
    gpu = architecture.Gpu(CARDS[card].capability[0], CARDS[card].multiprocessors)
    # Unlike `architecture.interpreting`, a new default also reaches threads that compile.
    default_gpu = contextvars.ContextVar("emulated_gpu", default=gpu)
    # What is traced for one launcher or card must not be reused for another.
    jax.clear_caches()
    try:
        with launching_with(launcher), mock.patch.object(architecture, "_interpreted", default_gpu):
            yield launcher.launches
    except jax.errors.JaxRuntimeError:
        if not launcher.errors:
            raise
    finally:
        jax.clear_caches()
    if launcher.errors:  # XLA keeps only the text of a callback's exception.
        raise launcher.errors[0]


class _Launcher:
    """Replaces `pallas_kernels.gpu.launch.launch` with a callback into the emulator."""

    def __init__(self, card: str) -> None:
        self.card = card
        self.launches: Counter[str] = Counter()
        self.errors: list[EmulationError] = []
        self._lock = threading.Lock()

    def __call__(self, body: Callable[..., None], arguments: Sequence[Any], **options: Any) -> Any:
        leaves, structure = jax.tree.flatten(tuple(arguments))
        refs = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Ref)}
        arrays = [leaf[...] if index in refs else leaf for index, leaf in enumerate(leaves)]

        def launch_on_arrays(*inputs: Any) -> list[jax.Array]:
            operands = [jax.new_ref(x) if index in refs else x for index, x in enumerate(inputs)]
            outputs = plgpu.kernel(body, **options)(*jax.tree.unflatten(structure, operands))
            return [*jax.tree.leaves(outputs), *(jax.freeze(operands[index]) for index in refs)]

        out_types, out_structure = jax.tree.flatten(options.get("out_type", ()))
        call = compile_launch(self.card, launch_on_arrays, list(map(_shape_of, arrays)))
        shapes = list(map(_shape_of, [*out_types, *(arrays[index] for index in refs)]))
        name = getattr(body, "func", body).__module__
        results: Any = buffer_callback(
            lambda _, outputs, *inputs: self._run(name, call, inputs, outputs),
            shapes,
            input_output_aliases={
                call.operands[i]: call.results[o] for i, o in call.aliases.items()
            },
        )(*arrays)

        for ref, value in zip(refs.values(), results[len(out_types) :], strict=True):
            ref[...] = value
        return jax.tree.unflatten(out_structure, results[: len(out_types)])

    def _run(self, name: str, call: CustomCall, inputs: Sequence[Any], outputs: list[Any]) -> None:
        operands = [_region(f"argument {i}", inputs[i], writable=False) for i in call.operands]
        results = [_region(f"output {i}", outputs[i], writable=True) for i in call.results]
        for operand, result in call.aliases.items():
            operands[operand] = results[result]
        for index, region in enumerate(results):
            if index not in call.aliases.values():
                region.data[:] = POISON
        with self._lock:
            try:
                call.program.run(operands + results)
            except EmulationError as error:
                self.errors.append(error)
                raise
            self.launches[name] += 1


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _region(name: str, buffer: Any, writable: bool) -> Region:
    array = np.asarray(buffer)
    return Region(f"{name} ({array.dtype}{list(array.shape)})", array, writable=writable)
