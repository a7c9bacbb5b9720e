"""Reads single tensors of a quantized module, and refuses values that no sound one holds."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.quantized.methods import Scheme
from jaxinfer.checkpoint.sources import StoredTensor
from pallas_kernels import BITS, Coding, middle_code


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def unpack(
    words: Any, bits: int, axis: int, num_codes: int, lanes: tuple[int, ...] | None = None
) -> jax.Array:
    """Unpacks a matrix of 32-bit words along one axis, into a uint8 for each code.

    This runs on a device, since NumPy would take minutes over a large model.
    """
    shifts = bits * jnp.array(lanes or range(32 // bits), jnp.uint32)
    words = jnp.expand_dims(jax.lax.bitcast_convert_type(words, jnp.uint32), axis + 1)
    codes = (words >> (shifts if axis else shifts[:, None])) & ((1 << bits) - 1)
    codes = jax.lax.collapse(codes.astype(jnp.uint8), axis, axis + 2)
    return jax.lax.slice_in_dim(codes, 0, num_codes, axis=axis)


def check_zero_points(name: str, zero_points: np.ndarray, scheme: Scheme) -> None:
    """Catches a file of one GPTQ version that is read as the other, which gives fluent nonsense."""
    offsets = np.unique(zero_points).astype(int) - middle_code(scheme.coding)
    other_version = "gptq" if scheme.layout == "gptq_v2" else "gptq_v2"
    if offsets.tolist() == [-1 if other_version == "gptq" else 1]:
        raise ValueError(
            f"every zero point in {name} is off by one; set `checkpoint_format` to "
            f"{other_version!r} in the quantization settings"
        )
    if scheme.symmetric and offsets.any():
        raise ValueError(
            f"{name} holds asymmetric zero points; set `sym` to false in the quantization settings"
        )


def read_scales(scales: StoredTensor) -> np.ndarray:
    values = np.asarray(scales.read(), np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{scales.name} holds NaN or infinite values; quantize the model again")
    return values


def read_exponents(scales: StoredTensor) -> np.ndarray:
    """Returns the powers of two that E8M0 scales stand for."""
    exponents = scales.read()
    if exponents.max() == 0xFF:
        raise ValueError(f"{scales.name} holds NaN values; quantize the model again")
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


def read_group_ids(index: StoredTensor, num_groups: int) -> np.ndarray:
    group_ids = index.read()
    if group_ids.min() < 0 or group_ids.max() != num_groups - 1:
        raise ValueError(
            f"{index.name} names the groups {group_ids.min()} to {group_ids.max()}, but the scales "
            f"are for 0 to {num_groups - 1}"
        )
    return group_ids


def read_float8(weight: StoredTensor) -> np.ndarray:
    """Returns the weights' bits. The matmul kernel would take a NaN's for a finite number."""
    codes = weight.read().view(np.uint8)
    # The NaNs, 0x7F and 0xFF, are the largest signed and unsigned bytes. Two maxima find them
    # without a temporary array.
    if codes.view(np.int8).max() == 0x7F or codes.max() == 0xFF:
        raise ValueError(f"{weight.name} holds NaN values; quantize the model again")
    return codes


def read_signed_bytes(tensor: StoredTensor, coding: Coding) -> np.ndarray:
    """Returns signed integers, stored one to a byte, as unsigned codes."""
    middle = middle_code(coding)
    codes = tensor.read().view(np.uint8) + np.uint8(middle)  # Negative values wrap around.
    if coding != "int8" and codes.max() >= 2 * middle:
        raise ValueError(
            f"{tensor.name} holds values that do not fit in {BITS[coding]} bits; check `num_bits` "
            "in the quantization settings"
        )
    return codes
