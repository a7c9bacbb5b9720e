"""PTX's types, and closures that read and write operands as arrays of those types."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from scripts.gpu.emulator.errors import KernelFault, Unsupported
from scripts.gpu.emulator.host import PARAMETER_SPACING
from scripts.gpu.emulator.memory import SHARED_START, Array
from scripts.gpu.emulator.ptx import SINK, Kernel, Operand, Register
from scripts.gpu.emulator.threads import ALL, LANES, SPECIAL_REGISTERS, Warpgroup

Reader = Callable[[Warpgroup], Array]
Writer = Callable[[Warpgroup, Array, Array], None]


class Type(NamedTuple):
    """A PTX type. A packed one such as f16x2 is read as 256 elements, two for each lane."""

    name: str
    dtype: np.dtype
    bits: int

    @property
    def is_float(self) -> bool:
        return self.name.startswith(("f", "bf", "e"))

    @property
    def is_signed(self) -> bool:
        return self.name.startswith("s")

    @property
    def is_packed(self) -> bool:
        return self.name.endswith("x2")

    @property
    def as_bits(self) -> "Type":
        return TYPES[f"b{self.bits}"] if self.bits > 1 else self


def _types() -> dict[str, Type]:
    scalars: dict[str, Any] = {
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "f32": np.float32,
        "f64": np.float64,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    }
    for bits in (8, 16, 32, 64):
        scalars[f"b{bits}"] = f"uint{bits}"
        scalars[f"u{bits}"] = f"uint{bits}"
        scalars[f"s{bits}"] = f"int{bits}"
    types = [Type("pred", np.dtype(bool), 1)]
    for name, scalar in scalars.items():
        dtype = np.dtype(scalar)
        types.append(Type(name, dtype, 8 * dtype.itemsize))
        if name in ("f16", "bf16", "f32", "e4m3", "e5m2", "s16", "u16"):
            types.append(Type(f"{name}x2", dtype, 16 * dtype.itemsize))
    return {ptx_type.name: ptx_type for ptx_type in types}


TYPES = _types()
PRED = TYPES["pred"]
B32 = TYPES["b32"]
S32 = TYPES["s32"]
B64 = TYPES["b64"]
F32 = TYPES["f32"]


def reader(operand: Operand, ptx_type: Type, kernel: Kernel) -> Reader:
    """Return a closure that gives the operand's value in each lane of a warpgroup."""
    if isinstance(operand, Register):
        return _register_reader(operand, ptx_type)
    if not isinstance(operand, str):
        raise Unsupported("a vector or an address in the place of a scalar")
    if special := SPECIAL_REGISTERS.get(operand):
        return lambda warpgroup: np.full(LANES, special(warpgroup)).astype(ptx_type.dtype)
    bits = _constant_bits(operand, ptx_type, kernel)
    bits = bits != 0 if ptx_type is PRED else bits % (1 << ptx_type.bits)
    constant = np.full(LANES, bits, ptx_type.as_bits.dtype).view(ptx_type.dtype)
    return lambda _: constant


def writer(operand: Operand, ptx_type: Type) -> Writer:
    """Return a closure that takes a warpgroup, its active lanes and a value for every lane."""
    if operand == SINK:
        return lambda *_: None
    if not isinstance(operand, Register) or operand.bits < ptx_type.bits:
        raise Unsupported(f"a destination that is no register for {ptx_type.name}")
    name = operand.name
    dtype = ptx_type.dtype
    unset = _unset(operand)
    stored = unset.dtype
    is_wider = operand.bits > ptx_type.bits

    def write(warpgroup: Warpgroup, lanes: Array, values: Array) -> None:
        values = np.ascontiguousarray(values, dtype)
        if is_wider:
            values = (values if ptx_type.is_signed else values.view(ptx_type.as_bits.dtype)).astype(
                stored
            )
        values = values.view(stored)
        if lanes is not ALL:
            values = np.where(lanes, values, warpgroup.registers.get(name, unset))
        warpgroup.registers[name] = values

    return write


def uniform(values: Array, lanes: Array) -> int:
    """The value of an operand that must be the same in all active lanes."""
    active = values[lanes]
    if (active != active[0]).any():
        raise KernelFault("the active threads disagree about an operand that must be uniform")
    return int(active[0])


def _unset(register: Register) -> Array:
    """A register that was never written holds ones, which is a NaN as a float."""
    if register.bits > 64:
        raise Unsupported(f"a register of {register.bits} bits")
    dtype = bool if register.bits == 1 else f"uint{register.bits}"
    return np.full(LANES, (1 << register.bits) - 1, dtype)


def _register_reader(register: Register, ptx_type: Type) -> Reader:
    name = register.name
    dtype = ptx_type.dtype
    unset = _unset(register)
    if register.bits < ptx_type.bits or (register.bits == 1) != (ptx_type is PRED):
        raise Unsupported(f"reading {name} as {ptx_type.name}")
    if register.negated:
        return lambda warpgroup: ~warpgroup.registers.get(name, unset)
    if register.bits > ptx_type.bits:
        low_bits = ptx_type.as_bits.dtype
        return lambda warpgroup: warpgroup.registers.get(name, unset).astype(low_bits).view(dtype)
    if dtype == unset.dtype:
        return lambda warpgroup: warpgroup.registers.get(name, unset)
    return lambda warpgroup: warpgroup.registers.get(name, unset).view(dtype)


def _constant_bits(text: str, ptx_type: Type, kernel: Kernel) -> int:
    if "dynamic_shmem" in text:
        return SHARED_START
    if text in kernel.parameter_bytes:
        return list(kernel.parameter_bytes).index(text) * PARAMETER_SPACING
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return int(text[2:], 16)
    if (
        re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text)
        and ptx_type.is_float
        and not ptx_type.is_packed
    ):
        return int(np.array(float(text), ptx_type.dtype).view(ptx_type.as_bits.dtype))
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0b[01]+|[1-9]\d*|0)U?", text):
        return int(text.removesuffix("U"), 0)
    raise Unsupported(f"the operand {text}")
