"""A config's RoPE settings as frequencies.

The kinds that depend on length have two sets: the original one, and an extended one for the
engine's `max_model_len`. With only two, cached keys stay valid while a sequence grows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer.model.rope import Rope


def require_positive(key: str, value: Any) -> None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"config.json: {key} should be a positive number, not {value!r}")


@dataclass(frozen=True)
class RopeSettings:
    values: dict[str, Any]  # transformers' `rope_parameters`
    head_size: int
    positions: int  # the config's `max_position_embeddings`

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
    def rotated(self) -> int:
        return int(self.head_size * self.values.get("partial_rotary_factor", 1.0))

    @property
    def original(self) -> int:
        return self.values.get("original_max_position_embeddings") or self.positions

    @property
    def factor(self) -> float:
        return self.values.get("factor") or self.positions / self.original

    def declared_length(self) -> int:
        """Some configs count the scaling in their positions, and some do not."""
        if self.kind in ("linear", "dynamic", "yarn"):
            return max(self.positions, round(self.original * self.factor))
        return self.positions

    def resolve(self, max_length: int) -> Rope:
        # transformers scales dynamic NTK from the config's positions, whatever else it declares.
        original = self.positions if self.kind == "dynamic" else self.original
        short, scale = _KINDS[self.kind](self, original)
        long, _ = _KINDS[self.kind](self, max(max_length, original))
        explicit = (
            self.values.get("attention_factor") if self.kind in ("yarn", "longrope") else None
        )
        scale = scale if explicit is None else explicit
        if np.array_equal(short, long):
            return Rope(tuple(short.tolist()), scale)
        return Rope(tuple(short.tolist()), scale, original, tuple(long.tolist()))

    def frequencies(self, base_growth: float = 1.0) -> np.ndarray:
        # Rounded to float32 where transformers rounds: models were trained on those values.
        exponents = np.arange(0, self.rotated, 2, dtype=np.float32) / np.float32(self.rotated)
        base = float(np.float32(self.values["rope_theta"] * base_growth))
        return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)


Scaled = tuple[np.ndarray, float]


def _dynamic(rope: RopeSettings, max_length: int) -> Scaled:
    stretch = rope.factor * (max(max_length, rope.positions) / rope.positions - 1) + 1
    return rope.frequencies(stretch ** (rope.rotated / (rope.rotated - 2))), 1.0


def _llama3(rope: RopeSettings, _: int) -> Scaled:
    low, high = rope.values["low_freq_factor"], rope.values["high_freq_factor"]
    turns = rope.original * rope.frequencies() / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return rope.frequencies() * (kept + (1 - kept) / rope.factor), 1.0


def _yarn(rope: RopeSettings, _: int) -> Scaled:
    def pair_that_turns(times: float) -> float:
        periods = math.log(rope.original / (2 * math.pi * times))
        return rope.rotated / 2 * periods / math.log(rope.values["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    first = pair_that_turns(rope.values.get("beta_fast") or 32)
    last = pair_that_turns(rope.values.get("beta_slow") or 1)
    if rope.values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.rotated - 1)
    pairs = np.arange(rope.rotated // 2, dtype=np.float32)
    slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    above, below = rope.values.get("mscale"), rope.values.get("mscale_all_dim")
    scale = gain(above) / gain(below) if above and below else gain(1)
    return rope.frequencies() * (1 - slowed + slowed / rope.factor), scale


def _longrope(rope: RopeSettings, max_length: int) -> Scaled:
    factors = rope.values["long_factor" if max_length > rope.original else "short_factor"]
    scale = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(rope.original))
    return rope.frequencies() / np.array(factors, np.float32), scale


_KINDS: dict[str, Callable[[RopeSettings, int], Scaled]] = {
    "default": lambda rope, _: (rope.frequencies(), 1.0),
    "linear": lambda rope, _: (rope.frequencies() / rope.factor, 1.0),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
