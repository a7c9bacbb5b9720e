"""Reads one linear module of a quantized checkpoint, in any format, as unpacked codes."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.quantized.methods import Quantization, Scheme
from jaxinfer.checkpoint.quantized.tensors import (
    check_zero_points,
    read_exponents,
    read_float8,
    read_group_ids,
    read_scales,
    read_signed_bytes,
    unpack,
)
from jaxinfer.checkpoint.sources import FLOAT_DTYPES, StoredTensor
from jaxinfer.utils.rounding import cdiv
from pallas_kernels import BITS

FLOAT8 = "float8_e4m3fn"
_WORD_DTYPES = ("int32", "uint32")
_INDEX_DTYPES = ("int32", "int64")
_AWQ_LANES = (0, 4, 1, 5, 2, 6, 3, 7)  # The place in a word of each of eight consecutive outputs.
_ACTIVATION_SCALES = (
    "input_scale", "input_scale_ub", "input_zero_point", "output_scale", "output_zero_point",
    "activation_scale",
)  # fmt: skip
# ModelOpt keeps these under the projections, and its `k_bias` is a zero point by another name.
_KV_CACHE_SCALE = re.compile(
    r"\.self_attn\.((q|k|v|kv)_(scale|zero_point)|(k|v|qkv)_proj\.[kv]_(scale|bias))$"
)


class Codes(NamedTuple):
    """An unpacked quantized matrix. For input k in group g, and output n:

    weight[k, n] = (values[k, n] - zero_points[g, n]) * scales[g, n]
    """

    values: Any  # Unsigned integers, small floats' bits, or an unquantized module's weights.
    scales: Any = None
    zero_points: Any = None  # Symmetric codes have none.


@dataclass(frozen=True)
class Matrix:
    """A linear module's weight, which is not read until `read` is called."""

    name: str
    scheme: Scheme | None  # An unquantized module has none.
    num_outputs: int
    group_ids: Callable[[], np.ndarray]  # This returns each input's group.
    read: Callable[[], Codes]
    has_group_index: bool = False  # Without a stored index, each group's inputs are consecutive.


def is_quantized(module: str, stored: Mapping[str, StoredTensor]) -> bool:
    weight = stored.get(f"{module}.weight")
    is_packed = f"{module}.qweight" in stored or f"{module}.weight_packed" in stored
    return is_packed or (weight is not None and weight.dtype in (FLOAT8, "int8"))


def is_kv_cache_scale(name: str) -> bool:
    """Whether a tensor only serves to quantize attention's inputs, and so belongs to no weight."""
    return bool(_KV_CACHE_SCALE.search(name))


def consecutive_groups(num_inputs: int, scheme: Scheme | None) -> np.ndarray:
    """Returns each input's group in a module that has no group index."""
    group_size = scheme.group_size if scheme else None
    return np.arange(num_inputs) // (group_size or num_inputs)


def num_words(num_codes: int, bits: int) -> int:
    """Returns how many 32-bit words hold so many codes."""
    return cdiv(num_codes * bits, 32)


class ModuleReader:
    """Checks one module's tensors against the settings, and adds their names to `used`."""

    def __init__(
        self,
        key: str,
        num_inputs: int,
        num_outputs: int,
        stored: Mapping[str, StoredTensor],
        used: set[str],
    ) -> None:
        self._key = key
        self._num_inputs = num_inputs
        self._num_outputs = num_outputs
        self._stored = stored
        self._used = used
        weight = self._find("qweight") or self._find("weight_packed") or self._find("weight")
        # The settings name a module in full, with the prefix that `key` lacks.
        self._name = weight.name.rpartition(".")[0] if weight else key

    def matrix(self, quantization: Quantization) -> Matrix:
        if not is_quantized(self._key, self._stored):
            weight = self._take("weight", FLOAT_DTYPES, (self._num_outputs, self._num_inputs))
            return self._make_matrix(None, lambda: Codes(weight.read().T))
        scheme = quantization.scheme(self._name)
        if not scheme:
            raise ValueError(
                f"{self._name} is stored quantized, but the quantization settings leave it out"
            )
        if scheme.layout in ("gptq", "autogptq", "gptq_v2", "awq"):
            return self._gptq_or_awq(scheme)
        # jaxinfer does not quantize activations, so it has no use for their scales.
        self._used.update(tensor.name for tensor in map(self._find, _ACTIVATION_SCALES) if tensor)
        if scheme.layout == "float8":
            return self._float8(scheme)
        if scheme.layout == "mxfp4":
            return self._mxfp4(scheme)
        if scheme.layout == "int-quantized":
            return self._int_quantized(scheme)
        return self._pack_quantized(scheme)

    def _gptq_or_awq(self, scheme: Scheme) -> Matrix:
        """Both store [inputs, outputs]. GPTQ packs along the inputs, and AWQ along the outputs."""
        bits = BITS[scheme.coding]
        num_inputs = self._num_inputs
        num_outputs = self._num_outputs
        num_groups = self._num_groups(scheme)
        is_awq = scheme.layout == "awq"
        if is_awq:
            weight_shape = (num_inputs, num_words(num_outputs, bits))
        else:
            weight_shape = (num_words(num_inputs, bits), num_outputs)
        weight = self._take("qweight", _WORD_DTYPES, weight_shape)
        zeros = self._take("qzeros", _WORD_DTYPES, (num_groups, num_words(num_outputs, bits)))
        scales = self._take("scales", FLOAT_DTYPES, (num_groups, num_outputs))

        def read_awq() -> Codes:
            zero_words = zeros.read().view(np.uint32)
            values = unpack(weight.read(), bits, 1, num_outputs, _AWQ_LANES)
            zero_points = unpack(zero_words, bits, 1, num_outputs, _AWQ_LANES)
            return Codes(values, read_scales(scales), zero_points)

        def read_gptq() -> Codes:
            zero_words = zeros.read().view(np.uint32)
            max_code = (1 << bits) - 1
            # Version 1 stores each zero point minus 1. GPTQModel subtracts from whole words, which
            # can borrow from the next code, and AutoGPTQ subtracts from each code.
            if scheme.layout == "gptq":
                one_in_each_code = np.uint32(0xFFFFFFFF // max_code)
                zero_words = zero_words + one_in_each_code
            zero_points = np.asarray(unpack(zero_words, bits, 1, num_outputs))
            if scheme.layout == "autogptq":
                zero_points = (zero_points + 1) & max_code
            check_zero_points(zeros.name, zero_points, scheme)
            values = unpack(weight.read(), bits, 0, num_inputs)
            return Codes(values, read_scales(scales), None if scheme.symmetric else zero_points)

        return self._make_matrix(scheme, read_awq if is_awq else read_gptq, "g_idx")

    def _pack_quantized(self, scheme: Scheme) -> Matrix:
        """compressed-tensors stores integers as [outputs, inputs], packed along the inputs."""
        bits = BITS[scheme.coding]
        num_inputs = self._num_inputs
        num_outputs = self._num_outputs
        num_groups = self._num_groups(scheme)
        weight_shape = (num_outputs, num_words(num_inputs, bits))
        weight = self._take("weight_packed", _WORD_DTYPES, weight_shape)
        scales = self._take("weight_scale", FLOAT_DTYPES, (num_outputs, num_groups))
        shape = None
        if self._find("weight_shape"):
            shape = self._take("weight_shape", _INDEX_DTYPES, (2,))
        zeros = None
        if not scheme.symmetric:
            zeros_shape = (num_words(num_outputs, bits), num_groups)
            zeros = self._take("weight_zero_point", _WORD_DTYPES, zeros_shape)

        def read() -> Codes:
            expected = [num_outputs, num_inputs]
            if shape and (found := shape.read().tolist()) != expected:
                raise ValueError(f"{shape.name} holds {found}, but config.json implies {expected}")
            zero_points = unpack(zeros.read(), bits, 0, num_outputs).T if zeros else None
            values = unpack(weight.read(), bits, 1, num_inputs).T
            return Codes(values, read_scales(scales).T, zero_points)

        return self._make_matrix(scheme, read, "weight_g_idx")

    def _int_quantized(self, scheme: Scheme) -> Matrix:
        """compressed-tensors stores these as [outputs, inputs], with a signed byte for each."""
        weight = self._take("weight", ("int8",), (self._num_outputs, self._num_inputs))
        scales = self._take("weight_scale", FLOAT_DTYPES, *self._tile_shapes(scheme))
        zeros = None
        if not scheme.symmetric:
            zeros = self._take("weight_zero_point", ("int8",), *self._tile_shapes(scheme))

        def read() -> Codes:
            zero_points = None
            if zeros:
                zero_points = self._by_output(read_signed_bytes(zeros, scheme.coding), scheme)
            values = jnp.asarray(read_signed_bytes(weight, scheme.coding)).T
            return Codes(values, self._by_output(read_scales(scales), scheme), zero_points)

        return self._make_matrix(scheme, read, "weight_g_idx")

    def _float8(self, scheme: Scheme) -> Matrix:
        weight = self._take("weight", (FLOAT8,), (self._num_outputs, self._num_inputs))
        # Despite its name, `weight_scale_inv` multiplies the codes too.
        suffix = "weight_scale_inv" if self._find("weight_scale_inv") else "weight_scale"
        scales = self._take(suffix, FLOAT_DTYPES, *self._tile_shapes(scheme))

        def read() -> Codes:
            values = jnp.asarray(read_float8(weight)).T
            return Codes(values, self._by_output(read_scales(scales), scheme))

        return self._make_matrix(scheme, read)

    def _mxfp4(self, scheme: Scheme) -> Matrix:
        """Each byte has two consecutive inputs' codes, the first in its low half."""
        bits = BITS[scheme.coding]
        num_inputs = self._num_inputs
        num_outputs = self._num_outputs
        num_bytes = 4 * num_words(num_inputs, bits)
        weight = self._take("weight_packed", ("uint8",), (num_outputs, num_bytes))
        scales = self._take("weight_scale", ("uint8",), (num_outputs, self._num_groups(scheme)))

        def read() -> Codes:
            values = unpack(weight.read().view("<u4"), bits, 1, num_inputs).T
            return Codes(values, read_exponents(scales).T)

        return self._make_matrix(scheme, read)

    def _tile_shapes(self, scheme: Scheme) -> list[tuple[int, ...]]:
        """Returns the shapes of a tensor with a value for each block, each output, or the whole."""
        num_blocks = cdiv(self._num_outputs, scheme.block_outputs)
        num_groups = self._num_groups(scheme)
        if scheme.group_size:
            # ModelOpt keeps the two axes that it reduced each block over.
            return [(num_blocks, num_groups), (num_blocks, 1, num_groups, 1)]
        return [(num_blocks, 1), (num_blocks,), (1, 1), (1,), ()]

    def _by_output(self, tiles: np.ndarray, scheme: Scheme) -> np.ndarray:
        """Spreads an array of any of `_tile_shapes` to [groups, outputs]."""
        num_groups = self._num_groups(scheme)
        repeated = np.repeat(tiles.reshape(-1, num_groups), scheme.block_outputs, axis=0)
        return np.broadcast_to(repeated[: self._num_outputs], (self._num_outputs, num_groups)).T

    def _make_matrix(
        self, scheme: Scheme | None, read: Callable[[], Codes], index_suffix: str | None = None
    ) -> Matrix:
        """`index_suffix` names the tensor in which the format may keep each input's group."""
        if scheme and index_suffix and (scheme.act_order or self._find(index_suffix)):
            index = self._take(index_suffix, _INDEX_DTYPES, (self._num_inputs,))
            group_ids = functools.partial(read_group_ids, index, self._num_groups(scheme))
            return Matrix(
                self._name, scheme, self._num_outputs, group_ids, read, has_group_index=True
            )
        group_ids = functools.partial(consecutive_groups, self._num_inputs, scheme)
        return Matrix(self._name, scheme, self._num_outputs, group_ids, read)

    def _num_groups(self, scheme: Scheme) -> int:
        return cdiv(self._num_inputs, scheme.group_size or self._num_inputs)

    def _find(self, suffix: str) -> StoredTensor | None:
        return self._stored.get(f"{self._key}.{suffix}")

    def _take(self, suffix: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        """Returns a tensor that must have one of these dtypes and shapes, and marks it as used."""
        tensor = self._find(suffix)
        if not tensor:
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
