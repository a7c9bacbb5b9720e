"""Everything about a model except its weights. Hashable, so that it can be a static argument."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each rotated pair
    scale: float = 1.0  # of cosine and sine
    # LongRoPE and dynamic NTK turn every token of a sequence that is longer than the original
    # length by other frequencies.
    original_length: int | None = None
    extended_frequencies: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    hidden: int
    renormalize: bool


@dataclass(frozen=True)
class LayerSpec:
    rope: Rope
    window: int | None = None
    routing: Routing | None = None


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    max_length: int
    dtype: str
    norm_epsilon: float
    score_scale: float
    activation: Activation = "silu"
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    qk_norms: bool = False
    output_norms: bool = False  # after attention and after the feed-forward block
    norm_offset: float = 0.0  # added to every norm's weight
    embedding_scale: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None

    @property
    def windows(self) -> list[int | None]:
        """The distinct windows, in order of appearance. Each has its own pool of pages."""
        return list(dict.fromkeys(layer.window for layer in self.layers))

    @property
    def original_rope_length(self) -> int | None:
        """A longer sequence has the extended frequencies. None if there are none."""
        return next(filter(None, (layer.rope.original_length for layer in self.layers)), None)

    def extends_rope(self, num_tokens: int) -> bool:
        return num_tokens > (self.original_rope_length or num_tokens)

    @property
    def widest_window(self) -> int | None:
        return max(self.windows, key=lambda window: window or self.max_length)
