"""One linear module of a checkpoint, from each format's tensors to plain codes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.quantized.settings import Quantization, Scheme
from jaxinfer.checkpoint.sources import FLOATS, Stored
from pallas_kernels import BITS, middle_code

FLOAT8 = "float8_e4m3fn"
_WORDS, _INTEGERS = ("int32", "uint32"), ("int32", "int64")
_AWQ_LANES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight consecutive outputs lies


class Codes(NamedTuple):
    """weight[k, n] = (values[k, n] - zeros[group of k, n]) * scales[group of k, n]"""

    values: Any  # unsigned, a float8's bits, or the weights of a module that is not quantized
    scales: Any = None
    zeros: Any = None  # None if symmetric


@dataclass(frozen=True)
class Matrix:
    """A module that has not been read yet."""

    name: str
    scheme: Scheme | None
    outputs: int
    groups: Callable[[], np.ndarray]  # of each input
    read: Callable[[], Codes]
    indexed: bool = False  # if not, its groups are consecutive


def is_quantized(module: str, stored: Mapping[str, Stored]) -> bool:
    weight = stored.get(f"{module}.weight")
    packed = f"{module}.qweight" in stored or f"{module}.weight_packed" in stored
    return packed or (weight is not None and weight.dtype == FLOAT8)


def consecutive_groups(inputs: int, scheme: Scheme | None) -> np.ndarray:
    return np.arange(inputs) // (scheme.group_size or inputs if scheme else inputs)


class Module:
    """Checks a module's tensors against the settings, and notes which it has used."""

    def __init__(
        self, key: str, inputs: int, outputs: int, stored: Mapping[str, Stored], used: set[str]
    ) -> None:
        self._key, self._stored, self._used = key, stored, used
        self._inputs, self._outputs = inputs, outputs
        found = [self._find(suffix) for suffix in ("qweight", "weight_packed", "weight")]
        self._main = next(filter(None, found), None)
        self._name = self._main.name.rpartition(".")[0] if self._main else key

    def matrix(self, quantization: Quantization) -> Matrix:
        if not is_quantized(self._key, self._stored):
            weight = self._take("weight", FLOATS, (self._outputs, self._inputs))
            return self._matrix(None, None, lambda: Codes(weight.read().T))
        if not (scheme := quantization.scheme(self._name)):
            raise ValueError(
                f"{self._name} is stored quantized, but the quantization settings leave it out"
            )
        readers = {"float8": self._float8, "pack-quantized": self._pack_quantized}
        return readers.get(scheme.layout, self._gptq_or_awq)(scheme)

    def _gptq_or_awq(self, scheme: Scheme) -> Matrix:
        bits, groups, awq = BITS[scheme.coding], self._groups(scheme), scheme.layout == "awq"
        inputs, outputs = self._inputs, self._outputs
        shape = (inputs, _words(outputs, bits)) if awq else (_words(inputs, bits), outputs)
        weight = self._take("qweight", _WORDS, shape)
        zeros = self._take("qzeros", _WORDS, (groups, _words(outputs, bits)))
        scales = self._take("scales", FLOATS, (groups, outputs))

        def read() -> Codes:
            words = zeros.read().view(np.uint32)
            if awq:
                values, points = (
                    _unpack(array, bits, 1, outputs, _AWQ_LANES) for array in (weight.read(), words)
                )
                return Codes(values, _finite(scales), points)
            # Version 1 stores zero - 1. GPTQModel subtracts from whole words, which can borrow.
            if scheme.layout == "gptq":
                words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
            points = np.asarray(_unpack(words, bits, 1, outputs))
            if scheme.layout == "autogptq":
                points = (points + 1) & ((1 << bits) - 1)
            _check_zero_points(zeros.name, points, scheme)
            values = _unpack(weight.read(), bits, 0, inputs)
            return Codes(values, _finite(scales), None if scheme.symmetric else points)

        return self._matrix(scheme, "g_idx", read)

    def _pack_quantized(self, scheme: Scheme) -> Matrix:
        bits, groups = BITS[scheme.coding], self._groups(scheme)
        inputs, outputs = self._inputs, self._outputs
        weight = self._take("weight_packed", _WORDS, (outputs, _words(inputs, bits)))
        scales = self._take("weight_scale", FLOATS, (outputs, groups))
        shape = self._find("weight_shape") and self._take("weight_shape", _INTEGERS, (2,))
        zeros = None
        if not scheme.symmetric:
            zeros = self._take("weight_zero_point", _WORDS, (_words(outputs, bits), groups))

        def read() -> Codes:
            if shape and (found := shape.read().tolist()) != [outputs, inputs]:
                raise ValueError(
                    f"{shape.name} holds {found}, but config.json implies {[outputs, inputs]}"
                )
            points = zeros and _unpack(zeros.read(), bits, 0, outputs).T
            return Codes(_unpack(weight.read(), bits, 1, inputs).T, _finite(scales).T, points)

        return self._matrix(scheme, "weight_g_idx", read)

    def _float8(self, scheme: Scheme) -> Matrix:
        outputs, groups = self._outputs, self._groups(scheme)
        weight = self._take("weight", (FLOAT8,), (outputs, self._inputs))
        shapes: list[tuple[int, ...]] = [(-(-outputs // scheme.block_outputs), groups)]
        if scheme.group_size is None:
            shapes += [(outputs,), (1, 1), (1,), ()]
        # Despite its name, this one multiplies too.
        suffix = "weight_scale_inv" if self._find("weight_scale_inv") else "weight_scale"
        scales = self._take(suffix, FLOATS, *shapes)
        if activations := self._find("input_scale"):  # they are not quantized here
            self._used.add(activations.name)

        def read() -> Codes:
            tiles = np.repeat(_finite(scales).reshape(-1, groups), scheme.block_outputs, axis=0)
            by_output = np.broadcast_to(tiles[:outputs], (outputs, groups))
            return Codes(jnp.asarray(weight.read().view(np.uint8)).T, by_output.T)

        return self._matrix(scheme, None, read)

    def _matrix(
        self, scheme: Scheme | None, suffix: str | None, read: Callable[[], Codes]
    ) -> Matrix:
        groups = functools.partial(consecutive_groups, self._inputs, scheme)
        if scheme and suffix and (scheme.act_order or self._find(suffix)):
            index = self._take(suffix, _INTEGERS, (self._inputs,))
            groups = functools.partial(_group_index, index, self._groups(scheme))
            return Matrix(self._name, scheme, self._outputs, groups, read, indexed=True)
        return Matrix(self._name, scheme, self._outputs, groups, read)

    def _groups(self, scheme: Scheme) -> int:
        return -(-self._inputs // (scheme.group_size or self._inputs))

    def _find(self, suffix: str) -> Stored | None:
        return self._stored.get(f"{self._key}.{suffix}")

    def _take(self, suffix: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Stored:
        if not (tensor := self._find(suffix)):
            raise ValueError(f"the checkpoint lacks the tensor {self._name}.{suffix}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{tensor.name} is stored as {tensor.dtype}, not {'/'.join(dtypes)}")
        if tensor.shape not in shapes:
            raise ValueError(
                f"{tensor.name} has the shape {list(tensor.shape)}, but the model's sizes and its "
                f"quantization settings imply {list(shapes[0])}"
            )
        self._used.add(tensor.name)
        return tensor


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _unpack(
    words: Any, bits: int, axis: int, count: int, lanes: tuple[int, ...] | None = None
) -> jax.Array:
    """On a device, since NumPy would take minutes over a large model."""
    shifts = bits * jnp.array(lanes or range(32 // bits), jnp.uint32)
    words = jnp.expand_dims(jax.lax.bitcast_convert_type(words, jnp.uint32), axis + 1)
    codes = (words >> (shifts if axis else shifts[:, None])) & ((1 << bits) - 1)
    codes = jax.lax.collapse(codes.astype(jnp.uint8), axis, axis + 2)
    return jax.lax.slice_in_dim(codes, 0, count, axis=axis)


def _check_zero_points(name: str, points: np.ndarray, scheme: Scheme) -> None:
    """A file of one GPTQ version that is read as the other gives fluent nonsense."""
    offsets = np.unique(points).astype(int) - middle_code(scheme.coding)
    actual = "gptq" if scheme.layout == "gptq_v2" else "gptq_v2"
    if offsets.tolist() == [-1 if actual == "gptq" else 1]:
        raise ValueError(
            f"every zero point in {name} is off by one; set `checkpoint_format` to {actual!r} in "
            "the quantization settings"
        )
    if scheme.symmetric and offsets.any():
        raise ValueError(
            f"{name} holds asymmetric zero points; set `sym` to false in the quantization settings"
        )


def _finite(scales: Stored) -> np.ndarray:
    values = np.asarray(scales.read(), np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{scales.name} holds NaN or infinite values; quantize the model again")
    return values


def _group_index(index: Stored, count: int) -> np.ndarray:
    groups = index.read()
    if groups.min() < 0 or groups.max() != count - 1:
        raise ValueError(
            f"{index.name} names the groups {groups.min()} to {groups.max()}, but the scales are "
            f"for 0 to {count - 1}"
        )
    return groups
