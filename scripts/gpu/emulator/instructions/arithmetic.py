"""Integer and floating-point arithmetic, and comparisons.

Approximate instructions such as `ex2.approx` give the rounded exact result.
"""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from scripts.gpu.emulator.errors import Unsupported
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders
from scripts.gpu.emulator.instructions.operands import PRED, TYPES, Type
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.threads import Operation, Warpgroup

Function = Callable[..., Array]


def flush_subnormals(values: Array) -> Array:
    return values * (np.abs(values) >= ml_dtypes.finfo(values.dtype).smallest_normal)


def saturate(values: Array) -> Array:
    """Clamps to [0, 1], and turns NaN into 0."""
    return np.minimum(np.fmax(values, 0), 1)


def round_toward(values: Array, dtype: np.dtype, rounding: str) -> Array:
    exact = values.astype(np.float64)
    nearest = values.astype(dtype)
    error = nearest.astype(np.float64) - exact
    direction, has_overshot = {
        "rz": (0, error * np.sign(exact) > 0),
        "rm": (-np.inf, error > 0),
        "rp": (np.inf, error < 0),
    }[rounding]
    return np.where(has_overshot, np.nextafter(nearest, np.array(direction, dtype)), nearest)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """float64 holds the product of two narrower floats exactly."""
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)


def _divide_toward_zero(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


# Each with its number of sources.
_FLOAT_FUNCTIONS: dict[str, tuple[Function, int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (_fused_multiply_add, 3),
    "mad": (_fused_multiply_add, 3),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "copysign": (lambda sign, size: np.copysign(size, sign), 2),
    "rcp": (np.reciprocal, 1),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1),
    "ex2": (np.exp2, 1),
    "lg2": (np.log2, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tanh": (np.tanh, 1),
}
_INTEGER_FUNCTIONS: dict[str, tuple[Function, int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "div": (_divide_toward_zero, 2),
    "rem": (np.fmod, 2),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
}
_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    # The unordered forms also hold when either side is NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _arithmetic(decoder: Decoder) -> Operation:
    ptx_type = decoder.type()
    if not ptx_type.is_float and decoder.opcode in ("mul", "mad"):
        return _integer_multiply(decoder, ptx_type)
    functions = _FLOAT_FUNCTIONS if ptx_type.is_float else _INTEGER_FUNCTIONS
    if decoder.opcode not in functions:
        raise Unsupported(f"{decoder.opcode} of {ptx_type.name}")
    function, count = functions[decoder.opcode]
    if ptx_type.is_float:
        function = _with_float_modifiers(
            decoder, _with_rounding(decoder, function, ptx_type), ptx_type
        )
    return decoder.elementwise(function, ptx_type, *[ptx_type] * count)


def _with_rounding(decoder: Decoder, function: Function, ptx_type: Type) -> Function:
    """A directed rounding starts from the result in float64, so float64 itself has none."""
    if decoder.option("rn", "approx", "full") or ptx_type.name == "f64":
        return function
    rounding = decoder.option("rz", "rm", "rp")
    if not rounding:
        return function

    def rounded(*sources: Array) -> Array:
        precise = function(*(source.astype(np.float64) for source in sources))
        return round_toward(precise, ptx_type.dtype, rounding)

    return rounded


def _with_float_modifiers(decoder: Decoder, function: Function, ptx_type: Type) -> Function:
    flushes = decoder.option("ftz")
    clamp = decoder.option("sat", "relu")
    if not flushes and not clamp:
        return function

    def modified(*sources: Array) -> Array:
        if flushes:
            result = flush_subnormals(
                function(*map(flush_subnormals, sources)).astype(ptx_type.dtype)
            )
        else:
            result = function(*sources)
        if clamp:
            return saturate(result) if clamp == "sat" else np.maximum(result, 0)
        return result

    return modified


def _integer_multiply(decoder: Decoder, ptx_type: Type) -> Operation:
    part = decoder.require("lo", "hi", "wide")
    result = TYPES[f"{ptx_type.name[0]}{2 * ptx_type.bits}"] if part == "wide" else ptx_type
    # Python's integers hold the products that NumPy's cannot.
    exact = object if ptx_type.bits == 64 else np.int64 if ptx_type.is_signed else np.uint64

    def multiply(a: Array, b: Array) -> Array:
        if part == "lo":
            return a * b
        product = a.astype(exact) * b.astype(exact)
        return (product >> ptx_type.bits if part == "hi" else product).astype(result.dtype)

    if decoder.opcode == "mul":
        return decoder.elementwise(multiply, result, ptx_type, ptx_type)
    return decoder.elementwise(
        lambda a, b, c: multiply(a, b) + c, result, ptx_type, ptx_type, result
    )


def _extremum(decoder: Decoder) -> Operation:
    ptx_type = decoder.type()
    is_max = decoder.opcode == "max"
    pick: Function = np.fmax if is_max else np.fmin
    if decoder.option("NaN"):
        pick = np.maximum if is_max else np.minimum
    count = len(decoder.operands) - 1  # Blackwell takes three.
    function = pick if count == 2 else lambda *sources: functools.reduce(pick, sources)
    if ptx_type.is_float:
        function = _with_float_modifiers(decoder, function, ptx_type)
    return decoder.elementwise(function, ptx_type, *[ptx_type] * count)


def _set_predicate(decoder: Decoder) -> Operation:
    compare = _COMPARISONS[decoder.require(*_COMPARISONS)]
    logic = decoder.option(*LOGIC)
    flushes = decoder.option("ftz")
    ptx_type = decoder.type()
    writers = decoder.destinations(PRED)
    read_a = decoder.source(ptx_type)
    read_b = decoder.source(ptx_type)
    read_other = decoder.source(PRED) if logic else None

    def run(warpgroup: Warpgroup, lanes: Array) -> None:
        a = read_a(warpgroup)
        b = read_b(warpgroup)
        holds = compare(flush_subnormals(a), flush_subnormals(b)) if flushes else compare(a, b)
        # A second destination gets the upper halves' result, or else the negation.
        results = [holds[0::2], holds[1::2]] if ptx_type.is_packed else [holds, ~holds]
        if logic and read_other:
            results = [LOGIC[logic](result, read_other(warpgroup)) for result in results]
        for write, result in zip(writers, results, strict=False):
            write(warpgroup, lanes, result)

    return run


def _test_float(decoder: Decoder) -> Operation:
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
    }
    return decoder.elementwise(tests[decoder.require(*tests)], PRED, decoder.type("f32", "f64"))


DECODERS: Decoders = {
    **dict.fromkeys([*_FLOAT_FUNCTIONS, *_INTEGER_FUNCTIONS], _arithmetic),
    "min": _extremum,
    "max": _extremum,
    "setp": _set_predicate,
    "testp": _test_float,
}
