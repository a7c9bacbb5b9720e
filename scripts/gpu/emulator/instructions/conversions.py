"""Conversions between types, and between address spaces."""

import ml_dtypes
import numpy as np

from scripts.gpu.emulator.instructions.arithmetic import (
    Function,
    flush_subnormals,
    round_toward,
    saturate,
)
from scripts.gpu.emulator.instructions.decoder import Decoder, Decoders
from scripts.gpu.emulator.instructions.operands import Type
from scripts.gpu.emulator.memory import Array
from scripts.gpu.emulator.threads import Operation

_TO_WHOLE_NUMBER: dict[str, Function] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


def _convert(decoder: Decoder) -> Operation:
    target = decoder.type()
    source = decoder.type()
    if target.is_float:
        convert = _to_float(decoder, target, source)
    else:
        convert = _to_integer(decoder, target, source)
    if target.is_packed and not source.is_packed:
        return decoder.elementwise(
            lambda upper, lower: convert(np.array([lower, upper]).T.ravel()), target, source, source
        )
    return decoder.elementwise(convert, target, source)


def _to_integer(decoder: Decoder, target: Type, source: Type) -> Function:
    limits = np.iinfo(target.dtype)

    def clamp(values: Array) -> Array:
        clamped = [int(min(max(value, limits.min), limits.max)) for value in values.tolist()]
        return np.array(clamped, target.dtype)

    saturates = decoder.option("sat")
    if not source.is_float:
        return clamp if saturates else lambda values: values.astype(target.dtype)
    to_whole = _TO_WHOLE_NUMBER[decoder.require(*_TO_WHOLE_NUMBER)]
    flushes = decoder.option("ftz")

    def convert(values: Array) -> Array:
        values = flush_subnormals(values) if flushes else values
        return clamp(np.nan_to_num(to_whole(values.astype(np.float64))))

    return convert


def _to_float(decoder: Decoder, target: Type, source: Type) -> Function:
    rounding = decoder.option("rn", "rz", "rm", "rp", *_TO_WHOLE_NUMBER)
    largest = float(ml_dtypes.finfo(target.dtype).max)
    flushes = decoder.option("ftz")
    steps: list[Function] = []
    if flushes and source.name == "f32":
        steps.append(flush_subnormals)
    if rounding in _TO_WHOLE_NUMBER:
        steps.append(_TO_WHOLE_NUMBER[rounding])
    if decoder.option("relu"):
        steps.append(lambda values: np.maximum(values, 0))
    if decoder.option("sat"):
        steps.append(saturate)
    if decoder.option("satfinite"):
        steps.append(lambda values: np.clip(values.astype(np.float64), -largest, largest))
    if rounding in ("rz", "rm", "rp"):
        steps.append(lambda values: round_toward(values, target.dtype, rounding))
    else:
        steps.append(lambda values: values.astype(target.dtype))
    if flushes and target.name == "f32":
        steps.append(flush_subnormals)

    def convert(values: Array) -> Array:
        for step in steps:
            values = step(values)
        return values

    return convert


def _convert_address(decoder: Decoder) -> Operation:
    from_generic = decoder.option("to")
    base = decoder.space()
    ptx_type = decoder.type("u64")
    return decoder.elementwise(lambda a: a - base if from_generic else a + base, ptx_type, ptx_type)


DECODERS: Decoders = {"cvt": _convert, "cvta": _convert_address}
