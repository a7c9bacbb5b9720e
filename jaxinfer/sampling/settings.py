"""A sequence's sampling settings, as the 32-bit words that the device keeps for it."""

import struct
from typing import NamedTuple

from jax import lax
from jaxtyping import Array, Int

from jaxinfer.config import SamplingParams
from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.sampling.filters import MIN_TEMPERATURE

# These lie far inside float32's range, so that settings and differences of logits stay finite.
SMALLEST = 1e-30
LARGEST = 1e30


class SamplingSettings(NamedTuple):
    """`SamplingParams` on the device, with one value for each row. All zeros mean greedy."""

    seed_high: Array
    seed_low: Array
    sample_index: Array
    prompt_length: Array
    adjusts_logits: Array
    temperature: Array
    min_p: Array
    top_k: Array
    top_p: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array


_FORMAT = "IIiiifffffff"  # The `struct` code of each field of `SamplingSettings`, in order.
_DTYPES = {"I": "uint32", "i": "int32", "f": "float32"}
NUM_SETTINGS = len(_FORMAT)


def encode_settings(
    params: SamplingParams, seed: int, sample_index: int, prompt_length: int
) -> tuple[int, ...]:
    """Return the fields of `SamplingSettings`, in order, each as the bits of an int32."""
    seed_high, seed_low = divmod(seed % 2**64, 2**32)
    packed = struct.pack(
        _FORMAT,
        seed_high,
        seed_low,
        sample_index,
        prompt_length,
        adjusts_logits(params),
        min(params.temperature, LARGEST) if is_random(params) else 0,
        params.min_p,
        min(params.top_k, LARGEST),
        params.top_p,
        min(max(params.repetition_penalty, SMALLEST), LARGEST),
        params.presence_penalty,
        params.frequency_penalty,
    )
    return struct.unpack(f"{NUM_SETTINGS}i", packed)


def decode_settings(words: Int[Array, "rows settings"]) -> SamplingSettings:
    """Undo `encode_settings` on the device."""
    columns = (
        lax.bitcast_convert_type(words[:, column], _DTYPES[code])
        for column, code in enumerate(_FORMAT)
    )
    return SamplingSettings(*columns)


def is_random(params: SamplingParams) -> bool:
    return params.temperature >= MIN_TEMPERATURE
