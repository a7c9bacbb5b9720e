"""Times kernels that take less time than the host needs to launch a program.

times = seconds_per_call({"ours": repeated(attend, *batch), "cudnn": repeated(cudnn, *arrays)})
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.bench.timing import time_in_turns

CALLS = 32
# A CPU only rehearses the timing, and interprets each kernel for seconds.
CALLS_ON_CPU = 2
# This is twenty times an H100's L2 cache. Once the copies fill it, the calls take turns on them.
DISTINCT_BYTES = 1 << 30


@dataclass(frozen=True)
class Repeated:
    """One compiled program that calls an operation once for each set of arguments."""

    compiled: jax.stages.Compiled
    argument_sets: list[tuple[Any, ...]]

    def __call__(self) -> list[Any]:
        return self.compiled(self.argument_sets)


def calls_per_program() -> int:
    return CALLS_ON_CPU if jax.default_backend() == "cpu" else CALLS


def repeated(
    operation: Callable[..., Any], *arguments: Any, options: dict[str, Any] | None = None
) -> Repeated:
    """Compile `CALLS` calls into one program, on copies of the arguments.

    No call finds its input in the L2 cache, just as no layer of a model does.
    """
    calls = calls_per_program()
    num_bytes = sum(array.nbytes for array in jax.tree.leaves(arguments))
    num_copies = min(calls, math.ceil(DISTINCT_BYTES / num_bytes))
    copies = [jax.device_put(arguments)]
    copies += [jax.tree.map(jnp.copy, arguments) for _ in range(num_copies - 1)]
    return in_one_program(operation, [copies[call % num_copies] for call in range(calls)], options)


def in_one_program(
    operation: Callable[..., Any],
    argument_sets: list[tuple[Any, ...]],
    options: dict[str, Any] | None = None,
) -> Repeated:
    """Compile a call for each set of arguments into one program, with these options for XLA.

    The operation is traced before this returns, so settings that are patched around the call take
    effect.
    """
    argument_sets = jax.device_put(argument_sets)

    # This must be a new function, since JAX would reuse an earlier trace of `operation` itself.
    @jax.jit
    def call_once(*arrays: Any) -> Any:
        return operation(*arrays)

    # Each call has parameters of its own, so XLA cannot merge two calls that share a buffer.
    program = jax.jit(lambda sets: [call_once(*arrays) for arrays in sets])
    return Repeated(program.lower(argument_sets).compile(options), argument_sets)


def seconds_per_call(contenders: Mapping[str, Repeated]) -> dict[str, float]:
    """Returns the median time of one call of each operation. The contenders take turns."""
    times = time_in_turns(contenders)
    return {name: times[name] / len(run.argument_sets) for name, run in contenders.items()}
