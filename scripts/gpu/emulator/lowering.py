"""Turns a Pallas launch into a program for the emulator, by way of the real compiler."""

import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jaxlib.mlir.dialects.stablehlo import OutputOperandAlias

from scripts.gpu.compiler.gpus import CARDS, described
from scripts.gpu.emulator.compiler import compile_module
from scripts.gpu.emulator.errors import Unsupported
from scripts.gpu.emulator.grid import Program
from scripts.gpu.emulator.host import read_launch
from scripts.gpu.emulator.ptx import parse_kernel

_lock = threading.Lock()
_listings: dict[tuple[str, str], str] = {}  # by card and Mosaic's hash of the kernel


class CustomCall(NamedTuple):
    """A compiled launch. The program's buffers are the call's operands and then its results."""

    program: Program
    operands: list[int]  # for each operand, which of the function's arguments it is
    results: list[int]  # for each result, which of the function's outputs it is
    aliases: dict[int, int]  # from an operand to the result that shares its buffer


def compile_launch(
    card: str, function: Callable[..., Any], shapes: Sequence[jax.ShapeDtypeStruct]
) -> CustomCall:
    """Compile a function that only passes its arguments to one kernel and returns its results."""
    # A new thread is outside the caller's trace, mesh and default device. It still needs the
    # caller's context variables, which the kernel's body may read.
    context = contextvars.copy_context()
    with _lock, ThreadPoolExecutor(1) as thread:
        return thread.submit(context.run, _compile_launch, card, function, shapes).result()


@functools.cache
def load_program(listing: str, num_buffers: int) -> Program:
    kernel = parse_kernel(listing)
    return Program(kernel, read_launch(listing, num_buffers, list(kernel.parameter_bytes.values())))


def _compile_launch(
    card: str, function: Callable[..., Any], shapes: Sequence[jax.ShapeDtypeStruct]
) -> CustomCall:
    with described(CARDS[card]):
        traced = jax.jit(function, keep_unused=True).trace(*shapes)
        lowered = traced.lower(lowering_platforms=("cuda",))
    module: Any = lowered.compiler_ir()
    main = module.body.operations[0].body.blocks[0]
    names = [operation.operation.name for operation in main.operations]
    if names != ["stablehlo.custom_call", "func.return"]:
        raise Unsupported(f"a launch that lowers to more than one kernel call: {names}")
    call, returned = main.operations

    key = card, str(call.attributes["mhlo.backend_config"]["kernel_hash"])
    if key not in _listings:
        _listings[key] = compile_module(card, lowered.as_text())
    program = load_program(_listings[key], len(call.operands) + len(call.results))
    if program.kernel.target != CARDS[card].architecture:
        raise Unsupported(f"PTX for {program.kernel.target} on the {card}")

    return CustomCall(
        program=program,
        operands=[list(main.arguments).index(operand) for operand in call.operands],
        results=[list(returned.operands).index(result) for result in call.results],
        aliases=_aliases(call),
    )


def _aliases(call: Any) -> dict[int, int]:
    aliases = map(OutputOperandAlias, call.output_operand_aliases or [])
    return {alias.operand_index: (alias.output_tuple_indices or [0])[0] for alias in aliases}
