"""Compiles a step in pieces, so that equal layers share one executable.

XLA inlines every call, so the time to compile a step, and to load it from disk, grows with the
number of layers. On a CPU, launching a few layers at a time costs little. On a GPU it would cut the
step's CUDA graph.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxinfer.model.decoder import LAYER_CALL
from jaxinfer.model.sharding import sharding

# With fewer layers in a row, the pieces before and after them cost more than sharing saves.
MIN_LAYERS = 8
# A launch takes about 0.1 ms from the threads that compute, so a piece has several layers.
LAYERS_PER_PIECE = range(4, 9)

Stage = TypeVar("Stage")


class _Launch(NamedTuple):
    """The numbers are places in a list of all the arrays of a step."""

    executable: int
    inputs: list[int]
    outputs: list[int]
    last_uses: list[int]  # These arrays are freed once it has run.


@dataclass(frozen=True)
class Plan:
    """How a function's pieces are launched, one after another."""

    launches: list[_Launch]
    results: list[int]
    arguments_tree: Any
    result_tree: Any

    def run(self, executables: Sequence[jax.stages.Compiled], *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        if tree != self.arguments_tree:
            raise TypeError(f"the program was compiled for {self.arguments_tree}, not for {tree}")
        arrays = dict(enumerate(leaves))
        for executable, inputs, outputs, last_uses in self.launches:
            values = executables[executable](*[arrays[place] for place in inputs])
            arrays.update(zip(outputs, values, strict=True))
            for place in last_uses:
                del arrays[place]
        return jax.tree.unflatten(self.result_tree, [arrays[place] for place in self.results])


class Pieces(NamedTuple, Generic[Stage]):
    """A function's lowered or compiled pieces. Without a plan, the one piece is all of it."""

    pieces: list[Stage]
    plan: Plan | None = None


class _Piece(NamedTuple):
    equations: list[JaxprEqn]
    inputs: list[Var]
    outputs: list[Var]
    last_uses: list[Var]


def suits_pieces(traced: jax.stages.Traced) -> bool:
    """Effects, such as the callbacks of an interpreted kernel, must stay in one program."""
    jaxpr = traced.jaxpr.jaxpr
    has_constant_result = any(
        isinstance(var, Literal) or var in jaxpr.constvars for var in jaxpr.outvars
    )
    num_layers = sum(map(_is_layer, jaxpr.eqns))
    # Work between the layers, such as steering, would give each layer a launch of its own.
    num_runs = sum(are_layers for are_layers, _ in groupby(jaxpr.eqns, _is_layer))
    has_long_runs = num_layers >= MIN_LAYERS * max(num_runs, 1)
    return has_long_runs and not jaxpr.effects and not has_constant_result


def lower_in_pieces(
    traced: jax.stages.Traced,
    in_shardings: Any,
    out_shardings: Any,
    compiler_options: dict[str, Any],
) -> Pieces[jax.stages.Lowered]:
    """For a function on one device. A piece is some layers, or what lies between layers."""
    jaxpr = traced.jaxpr.jaxpr
    constants = dict(zip(jaxpr.constvars, traced.jaxpr.consts, strict=True))
    arguments, arguments_tree = jax.tree.flatten(traced.args_info[0])
    lent = {var for var, info in zip(jaxpr.invars, arguments, strict=True) if not info.donated}
    places = {var: place for place, var in enumerate(jaxpr.invars)}
    # On one device all shardings are equivalent, but a launch is faster if they are also equal.
    given = jax.tree.leaves((in_shardings, jax.tree.broadcast(out_shardings, traced.out_info)))
    replicated = sharding(given[0].mesh)
    shardings = defaultdict(
        lambda: replicated, zip(jaxpr.invars + jaxpr.outvars, given, strict=True)
    )
    numbers: dict[Hashable, int] = {}
    lowered: list[jax.stages.Lowered] = []
    launches = []
    for piece in _cut(jaxpr, constants):
        donated = _donations(piece, lent)
        key = _signature(piece, constants), donated
        if key not in numbers:
            numbers[key] = len(lowered)
            jitted = jax.jit(
                _as_function(jaxpr, piece, constants, traced.fun_name),
                donate_argnums=donated,
                out_shardings=[shardings[var] for var in piece.outputs],
                compiler_options=compiler_options,
            )
            lowered.append(jitted.lower(*(_describe(var, shardings[var]) for var in piece.inputs)))
        places |= {var: place for place, var in enumerate(piece.outputs, len(places))}
        parts = piece.inputs, piece.outputs, piece.last_uses
        used = ([places[var] for var in part] for part in parts)
        launches.append(_Launch(numbers[key], *used))
    results = [places[var] for var in jaxpr.outvars]
    result_tree = jax.tree.structure(traced.out_info)
    return Pieces(lowered, Plan(launches, results, arguments_tree, result_tree))


def _is_layer(equation: JaxprEqn) -> bool:
    return equation.params.get("name") == LAYER_CALL and "jaxpr" in equation.params


def _runs(equations: Sequence[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    for are_layers, grouped in groupby(equations, _is_layer):
        run = list(grouped)
        if are_layers:
            yield from min((_chunks(run, size) for size in LAYERS_PER_PIECE), key=_layers_compiled)
        else:
            yield run


def _chunks(layers: list[JaxprEqn], size: int) -> list[list[JaxprEqn]]:
    return [layers[start : start + size] for start in range(0, len(layers), size)]


def _layers_compiled(chunks: list[list[JaxprEqn]]) -> int:
    """It is least when the chunks' size fits the model's pattern of layers."""
    distinct = {tuple(id(layer.params["jaxpr"]) for layer in chunk) for chunk in chunks}
    return sum(map(len, distinct))


def _cut(jaxpr: Any, constants: dict[Var, Any]) -> list[_Piece]:
    """Goes backwards, since a piece returns only what a later one reads."""
    needed = set(jaxpr.outvars)
    pieces = []
    for equations in reversed(list(_runs(jaxpr.eqns))):
        made = dict.fromkeys(var for equation in equations for var in equation.outvars)
        read = (var for equation in equations for var in equation.invars if isinstance(var, Var))
        inputs = [var for var in dict.fromkeys(read) if var not in made and var not in constants]
        if outputs := [var for var in made if var in needed]:
            last_uses = [var for var in inputs if var not in needed]
            pieces.append(_Piece(equations, inputs, outputs, last_uses))
            needed.update(inputs)
    return pieces[::-1]


def _donations(piece: _Piece, lent: set[Var]) -> tuple[int, ...]:
    """An input that nothing reads afterwards gives its memory to an output of its type."""
    wanted = Counter(map(_type_of, piece.outputs))
    donated = []
    for var in piece.last_uses:
        if var not in lent and wanted[_type_of(var)] > 0:
            wanted[_type_of(var)] -= 1
            donated.append(piece.inputs.index(var))
    return tuple(donated)


def _signature(piece: _Piece, constants: dict[Var, Any]) -> Hashable:
    """Two pieces with one signature compute the same function of their inputs."""
    if not _is_layer(piece.equations[0]):
        return id(piece.equations[0])
    made = [var for layer in piece.equations for var in layer.outvars]
    numbers = {var: number for number, var in enumerate(piece.inputs + made)}

    def source_of(operand: Any) -> Hashable:
        if isinstance(operand, Literal):
            return np.asarray(operand.val).tobytes()
        return operand if operand in constants else numbers[operand]

    calls = [(id(call.params["jaxpr"]), *map(source_of, call.invars)) for call in piece.equations]
    return tuple(calls), tuple(map(source_of, piece.outputs))


def _as_function(
    jaxpr: Any, piece: _Piece, constants: dict[Var, Any], name: str
) -> Callable[..., list[jax.Array]]:
    part = jaxpr.replace(
        eqns=piece.equations,
        invars=piece.inputs,
        outvars=piece.outputs,
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )

    def run(*inputs: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(part, list(constants.values()), *inputs)

    run.__name__ = name
    return run


def _type_of(variable: Any) -> tuple[tuple[int, ...], Any]:
    return variable.aval.shape, variable.aval.dtype


def _describe(variable: Any, where: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    weak_type = variable.aval.weak_type
    return jax.ShapeDtypeStruct(*_type_of(variable), sharding=where, weak_type=weak_type)
