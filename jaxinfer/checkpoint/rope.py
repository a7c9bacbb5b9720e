"""Turns a config's RoPE settings into frequencies.

The kinds that depend on length have two sets: the original one, and an extended one for the
engine's `max_model_len`. With only two, cached keys stay valid while a sequence grows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer.checkpoint.hf_config import require_positive
from jaxinfer.model.rope import Rope


@dataclass(frozen=True)
class RopeSettings:
    """What config.json says about the RoPE of one kind of layer."""

    values: dict[str, Any]  # transformers' `rope_parameters`.
    head_size: int
    max_position_embeddings: int

    def __post_init__(self) -> None:
        for key in ("rope_theta", "factor", "original_max_position_embeddings"):
            require_positive(key, self.values.get(key))

    @property
    def kind(self) -> str:
        kind = self.values["rope_type"]
        if kind not in _KINDS:
            raise ValueError(f"RoPE type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
        return kind

    @property
    def rotary_dim(self) -> int:
        if self.values["rope_type"] == "proportional":  # Its pairs span the whole head.
            return self.head_size
        return int(self.head_size * self.values.get("partial_rotary_factor", 1.0))

    @property
    def original(self) -> int:
        """The context length that the model had before any scaling."""
        return self.values.get("original_max_position_embeddings") or self.max_position_embeddings

    @property
    def factor(self) -> float:
        return self.values.get("factor") or self.max_position_embeddings / self.original

    def declared_length(self) -> int:
        """Returns the context length with scaling, which some configs' positions leave out."""
        if self.kind in ("linear", "dynamic", "yarn"):
            return max(self.max_position_embeddings, round(self.original * self.factor))
        return self.max_position_embeddings

    def resolve(self, max_length: int) -> Rope:
        """Computes the frequencies for an engine whose sequences reach `max_length`."""
        # transformers scales dynamic NTK from `max_position_embeddings`, whatever else is declared.
        length = self.max_position_embeddings if self.kind == "dynamic" else self.original
        short, scale = _KINDS[self.kind](self, length)
        long, _ = _KINDS[self.kind](self, max(max_length, length))
        if self.kind in ("yarn", "longrope") and self.values.get("attention_factor") is not None:
            scale = self.values["attention_factor"]
        if np.array_equal(short, long):
            return Rope(tuple(short.tolist()), scale)
        return Rope(tuple(short.tolist()), scale, length, tuple(long.tolist()))

    def frequencies(self, theta_factor: float = 1.0) -> np.ndarray:
        """Returns the unscaled frequency of each rotated pair, in radians per position."""
        # This rounds to float32 where transformers does, since models were trained on those values.
        exponents = np.arange(0, self.rotary_dim, 2, dtype=np.float32) / np.float32(self.rotary_dim)
        base = float(np.float32(self.values["rope_theta"] * theta_factor))
        return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)


# Each kind of scaling returns the frequencies, and a factor for the cosines and sines.
Scaled = tuple[np.ndarray, float]


def _dynamic(rope: RopeSettings, max_length: int) -> Scaled:
    """Dynamic NTK scaling raises the base as the length grows."""
    trained_length = rope.max_position_embeddings
    stretch = rope.factor * (max(max_length, trained_length) / trained_length - 1) + 1
    return rope.frequencies(stretch ** (rope.rotary_dim / (rope.rotary_dim - 2))), 1.0


def _llama3(rope: RopeSettings, _: int) -> Scaled:
    """Llama 3 divides low frequencies by the factor, keeps high ones, and blends those between."""
    low = rope.values["low_freq_factor"]
    high = rope.values["high_freq_factor"]
    num_rotations = rope.original * rope.frequencies() / (2 * math.pi)
    unscaled_share = np.clip((num_rotations - low) / max(high - low, 1e-9), 0, 1)
    return rope.frequencies() * (unscaled_share + (1 - unscaled_share) / rope.factor), 1.0


def _yarn(rope: RopeSettings, _: int) -> Scaled:
    """YaRN blends as Llama 3 does, but linearly in the pair's index, and scales attention too."""

    def pair_index(num_rotations: float) -> float:
        """Returns the pair that rotates so many times within the original context."""
        log_period = math.log(rope.original / (2 * math.pi * num_rotations))
        return rope.rotary_dim / 2 * log_period / math.log(rope.values["rope_theta"])

    def attention_scale(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope.factor, 1))

    first = pair_index(rope.values.get("beta_fast") or 32)
    last = pair_index(rope.values.get("beta_slow") or 1)
    if rope.values.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, rope.rotary_dim - 1)
    pairs = np.arange(rope.rotary_dim // 2, dtype=np.float32)
    scaled_share = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)

    mscale = rope.values.get("mscale")
    mscale_all_dim = rope.values.get("mscale_all_dim")
    if mscale and mscale_all_dim:
        scale = attention_scale(mscale) / attention_scale(mscale_all_dim)
    else:
        scale = attention_scale(1)
    return rope.frequencies() * (1 - scaled_share + scaled_share / rope.factor), scale


def _longrope(rope: RopeSettings, max_length: int) -> Scaled:
    """LongRoPE has a factor for each pair, in one list for short contexts and one for long."""
    factors = rope.values["long_factor" if max_length > rope.original else "short_factor"]
    scale = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(rope.original))
    return rope.frequencies() / np.array(factors, np.float32), scale


def _proportional(rope: RopeSettings, _: int) -> Scaled:
    """Gemma 4 turns only the first pairs, at the frequencies that they have in a whole head."""
    frequencies = rope.frequencies() / rope.values.get("factor", 1.0)
    frequencies[int(rope.values.get("partial_rotary_factor", 1.0) * rope.head_size // 2) :] = 0
    return frequencies, 1.0


_KINDS: dict[str, Callable[[RopeSettings, int], Scaled]] = {
    "default": lambda rope, _: (rope.frequencies(), 1.0),
    "linear": lambda rope, _: (rope.frequencies() / rope.factor, 1.0),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
}
