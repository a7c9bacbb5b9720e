"""Compiled functions. Each is compiled ahead of time, for one shape, so none recompiles unseen."""

import functools
import hashlib
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.model.sharding import on_cpu, sharding
from jaxinfer.runner.devices import hosts_of
from jaxinfer.runner.pieces import Pieces, lower_in_pieces, suits_pieces
from jaxinfer.runner.program_store import StoredProgram
from pallas_kernels import GRAPHS_WITH_LOOPS, REORDERED_SUMS, VECTOR_REGISTERS

INVARIANT_ON_CPU = {
    # YNNPACK sums a reduction in an order that depends on the shape, so it gets only the matmuls,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # and it must choose only among matmul kernels that round alike.
    "xla_cpu_enable_platform_dependent_math": False,
}
# Autotuning keeps whichever algorithm was fastest just then, and they round differently.
INVARIANT_ON_GPU = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_triton_gemm": False,  # JAX 0.11 finds no untuned configuration for these
}
# The kinds of launch that XLA puts into CUDA graphs.
_GRAPHS = "xla_gpu_enable_command_buffer"


class Program:
    """A function compiled for the shapes of its first arguments. Any others are an error."""

    def __init__(
        self,
        function: Callable[..., Any],
        mesh: Mesh,
        donate: tuple[int, ...],
        out_shardings: Any,
        options: dict[str, Any],
    ) -> None:
        self.name: str = function.__name__
        self.compiled: Pieces[jax.stages.Compiled] | None = None
        self.compile_seconds = 0.0  # How long its first call waited.
        self._jitted = jax.jit(
            function, donate_argnums=donate, out_shardings=out_shardings, compiler_options=options
        )
        self._definition = function, donate, out_shardings
        self._out_shardings = out_shardings
        self._options = options
        self._mesh = mesh
        self._replicated = sharding(mesh)

    def __call__(self, *arguments: Any) -> Any:
        """NumPy arguments must not be changed afterwards."""
        if self.compiled is None:
            jax.block_until_ready(arguments)  # Then no step's time counts as compilation
            started = time.monotonic()
            self.compiled = self.prepare(*arguments)()
            self.compile_seconds += time.monotonic() - started
        executables, plan = self.compiled
        return plan.run(executables, *arguments) if plan else executables[0](*arguments)

    def prepare(self, *arguments: Any) -> Callable[[], Pieces[jax.stages.Compiled]]:
        """Loads or traces the function. What is left to do is returned, for any thread to call."""
        stored = self._find_stored(arguments)
        if stored and (loaded := stored.load()):
            return lambda: loaded
        lowered = self._lower_in_pieces(arguments)
        if stored:
            return functools.partial(stored.compile, lowered)
        return lambda: Pieces([piece.compile() for piece in lowered.pieces], lowered.plan)

    def digest(self, *arguments: Any) -> str:
        """A hash that changes whenever the program's code does."""
        stored = self._find_stored(arguments)
        identity = stored.key if stored else self.lower(*arguments).as_text()
        return hashlib.sha256(identity.encode()).hexdigest()

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        """Takes arrays, or `ShapeDtypeStruct`s with shardings."""
        return self._jitted.lower(*jax.tree.map(self._describe, arguments))

    def _lower_in_pieces(self, arguments: tuple[Any, ...]) -> Pieces[jax.stages.Lowered]:
        described = jax.tree.map(self._describe, arguments)
        traced = self._jitted.trace(*described)
        if not (on_cpu(self._mesh) and self._mesh.size == 1 and suits_pieces(traced)):
            return Pieces([traced.lower()])
        in_shardings = jax.tree.map(lambda array: array.sharding, described)
        return lower_in_pieces(traced, in_shardings, self._out_shardings, self._options)

    def _describe(self, array: Any) -> jax.ShapeDtypeStruct:
        on_host = isinstance(array, np.ndarray | np.generic)
        where = self._replicated if on_host else array.sharding
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)

    def _find_stored(self, arguments: tuple[Any, ...]) -> StoredProgram | None:
        arrays, structure = jax.tree.flatten(jax.tree.map(self._describe, arguments))
        types = [(array.shape, array.dtype, array.sharding) for array in arrays]
        distinct = list(dict.fromkeys(types))  # Layers repeat them, and hashing each takes time.
        description = (
            self._definition,
            Program._lower_in_pieces,
            structure,
            distinct,
            list(map(distinct.index, types)),
        )
        return StoredProgram.find(description, self._mesh, self._options)


# A program, and arguments of the shapes that it is for.
Call = tuple[Program, tuple[Any, ...]]


class Compiler:
    """Makes the programs of one mesh, with the XLA options that suit its devices."""

    def __init__(self, mesh: Mesh, cuda_graphs: bool = True, deterministic: bool = False) -> None:
        self.mesh = mesh
        self.deterministic = deterministic
        self._cuda_graphs = cuda_graphs
        self._programs: list[Program] = []
        self.probe_seconds = 0.0  # The time spent on checking new programs.
        self.options: dict[str, Any] = {}
        if deterministic:
            wanted = INVARIANT_ON_CPU if on_cpu(mesh) else INVARIANT_ON_GPU
            self.options |= {
                name: value for name, value in wanted.items() if _is_known(name, value)
            }
        if on_cpu(mesh):
            self.options["xla_cpu_prefer_vector_width"] = 512  # 10% faster where there is AVX-512
            return
        # Once the pool passes 80% of a card, XLA would repeat whole matmuls to save megabytes.
        self.options["xla_disable_hlo_passes"] = "rematerialization"
        if not cuda_graphs:
            self.options[_GRAPHS] = ""
        if not _spans_all_hosts(mesh):
            # XLA would share out the tuning among all hosts, and wait for those of other replicas.
            self.options["xla_gpu_shard_autotuning"] = False

    def for_helper(self, mesh: Mesh) -> "Compiler":
        """For what need not be deterministic. Its compilations count as this one's."""
        helper = Compiler(mesh, self._cuda_graphs)
        helper._programs = self._programs
        return helper

    def program_family(
        self, make_function: Callable[..., Callable[..., Any]], donate: tuple[int, ...] = ()
    ) -> Callable[..., Program]:
        """Maps a key, such as a number of rows, to a program of `make_function(*key)`."""
        return functools.cache(lambda *key: self.program(make_function(*key), donate))

    @property
    def may_reorder_sums(self) -> bool:
        """The loops that gain from it round differently from prefill, and are not for shards."""
        is_one_x86 = on_cpu(self.mesh) and self.mesh.size == 1 and VECTOR_REGISTERS > 0
        return is_one_x86 and not self.deterministic

    @property
    def compilations(self) -> int:
        return sum(program.compiled is not None for program in self._programs)

    @property
    def seconds(self) -> float:
        return self.probe_seconds + sum(program.compile_seconds for program in self._programs)

    def program(
        self,
        function: Callable[..., Any],
        donate: tuple[int, ...] = (),
        outputs: Any = None,
        has_loops: bool = False,
        reorders_sums: bool = False,
    ) -> Program:
        """Results are replicated unless `outputs` gives their shardings.

        `has_loops` puts loops whose length is data inside the CUDA graph, where they do not wait
        for the host. `reorders_sums` lets a CPU add floats in any order.
        """
        options = self.options | (REORDERED_SUMS if reorders_sums else {})
        is_users_choice = _GRAPHS in os.environ.get("XLA_FLAGS", "")
        if has_loops and self._cuda_graphs and not (on_cpu(self.mesh) or is_users_choice):
            options[_GRAPHS] = GRAPHS_WITH_LOOPS
        program = Program(function, self.mesh, donate, outputs or sharding(self.mesh), options)
        self._programs.append(program)
        return program


def named(name: str, function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Binds the first arguments. A profile shows the program under this name."""
    bound = functools.partial(function, *arguments)
    bound.__name__ = name  # type: ignore[attr-defined]
    return bound


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    """XLA's options come and go. Without one, more shapes may disagree, and those are dropped."""
    try:
        jax.jit(lambda: 0, compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _spans_all_hosts(mesh: Mesh) -> bool:
    return len(hosts_of(mesh)) == jax.process_count()
