"""Everything about a model except its weights. A spec is hashable, so it can be a static argument.

Each layer names a mixer, which moves information between tokens, and an MLP, which treats each
token alone. The protocols here are all that the decoder knows of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.model.cache import CacheOptions, CacheSpec, PagedCacheSpec, RecurrentCacheSpec
from jaxinfer.model.rope import Rope
from jaxinfer.scheduler.cut_plan import CutPlan
from jaxinfer.scheduler.pages import PoolName
from pallas_kernels import Backend

HiddenStates = Float[Array, "tokens hidden"]


class TokenInputs(NamedTuple):
    """What the decoder is told about each token of a step."""

    token_ids: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]  # In the sequence. They say nothing of where keys are kept.
    extended_rope: Bool[Array, " tokens"] | bool = False
    is_real: Bool[Array, " tokens"] | bool = True  # The results of padding are never read.
    # What a model's prologue made for the running layer, such as Gemma 4's per-layer embedding.
    layer_input: Float[Array, "tokens size"] | None = None
    # An MTP head reads the hidden states from which its tokens were sampled.
    previous_hidden: HiddenStates | None = None
    embeddings: HiddenStates | None = None  # They stand in for the rows of the model's table.


# It takes a layer's index and output, and returns the output that the next layer is to read.
LayerHook = Callable[[int, HiddenStates, TokenInputs], HiddenStates]


class Mixer(Protocol):
    """A frozen dataclass of settings. `mixers/attention.py` is an example."""

    @property
    def rope(self) -> Rope | None: ...

    def cache_spec(self, dtype: str) -> CacheSpec:
        """What the layer keeps of earlier tokens."""

    def describe_weights(self, spec: "ModelSpec", outputs_first: bool) -> Any:
        """A pytree with a `Tensor` for each array that `forward` takes."""

    def prepare(self, inputs: TokenInputs) -> Any:
        """Arrays that follow from the inputs alone. Layers with equal mixers share them."""

    def forward(
        self,
        spec: "ModelSpec",
        mesh: Mesh,
        weights: Any,
        x: HiddenStates,
        prepared: Any,
        context: Any,
        cache: Any,
    ) -> tuple[HiddenStates, Any]:
        """Returns what to add to the residual stream, and the updated cache."""


class MLP(Protocol):
    """A frozen dataclass of settings. `mlps/gated.py` is an example."""

    def describe_weights(self, spec: "ModelSpec", outputs_first: bool) -> Any:
        """A pytree with a `Tensor` for each array that `forward` takes."""

    def forward(
        self, spec: "ModelSpec", mesh: Mesh, weights: Any, x: HiddenStates, inputs: TokenInputs
    ) -> HiddenStates:
        """Returns what to add to the residual stream."""


class Prologue(Protocol):
    """What a model does to its embeddings before the first layer. GPT-2 adds its positions."""

    def describe_weights(self, spec: "ModelSpec", outputs_first: bool) -> Any:
        """A pytree with a `Tensor` for each array that `forward` takes."""

    def forward(
        self, spec: "ModelSpec", mesh: Mesh, weights: Any, x: HiddenStates, inputs: TokenInputs
    ) -> tuple[HiddenStates, Float[Array, "tokens layers size"] | None]:
        """Returns the first layer's residual stream, and each layer's `layer_input` if any."""


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    mlp: MLP
    output_norms: bool = False  # Whether both outputs are normalized too, as in Gemma.
    mixer_norm: bool = True  # Whether the mixer's input is normalized.
    mlp_norm: bool = True
    parallel: bool = False  # Whether the MLP reads the layer's input, as the mixer does.
    residual_scale: float = 1.0  # It multiplies both outputs.
    # It has an MLP's methods, runs last, and returns the whole new residual stream.
    epilogue: MLP | None = None


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_length: int
    dtype: str
    norm_epsilon: float
    tied_head: bool = False
    norm_offset: float = 0.0  # It is added to every norm's weight.
    layer_norms: bool = False  # Whether the stream has LayerNorm with a bias, and not RMSNorm.
    embedding_scale: float = 1.0
    prologue: Prologue | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_hook: LayerHook | None = None
    cache_options: tuple[CacheOptions, ...] = ()  # One for each layer, or none.
    cut_plan: CutPlan | None = None
    # The rest say how the model is run. They change only its rounding.
    expert_parallel: bool = False  # Each device has whole experts, and not a slice of every one.
    matmul_backend: Backend = "xla"  # For experts, quantized weights and batch-invariant matmuls.
    delta_backend: Backend = "xla"  # For recurrent layers.
    # Whether each sum has an order that the batch cannot change. On a CPU, XLA's options do that.
    batch_invariant: bool = False
    # Whether the step is compiled with `REORDERED_SUMS`, so that thin matmuls can be plain loops.
    reorders_sums: bool = False

    @cached_property
    def caches(self) -> list[CacheSpec]:
        """One for each layer."""
        caches = [layer.mixer.cache_spec(self.dtype) for layer in self.layers]
        if not self.cache_options:
            return caches
        return [
            replace(cache, options=options) if isinstance(cache, PagedCacheSpec) else cache
            for cache, options in zip(caches, self.cache_options, strict=True)
        ]

    @cached_property
    def paged_caches(self) -> list[PagedCacheSpec]:
        return [cache for cache in self.caches if isinstance(cache, PagedCacheSpec)]

    @cached_property
    def recurrent_caches(self) -> list[RecurrentCacheSpec]:
        return [cache for cache in self.caches if isinstance(cache, RecurrentCacheSpec)]

    @cached_property
    def pools(self) -> list[PoolName]:
        """Those of the paged layers, in order of appearance. Each has one page table."""
        return list(dict.fromkeys(cache.pool for cache in self.paged_caches))

    @property
    def widest_window(self) -> int | None:
        windows = (cache.window for cache in self.paged_caches)
        return max(windows, key=lambda window: window or self.max_length)

    @property
    def decode_budget(self) -> int | None:
        """The tokens that sparse decode reads, in the layers that have it."""
        return next(filter(None, (options.decode_budget for options in self.cache_options)), None)

    @property
    def ropes(self) -> list[Rope]:
        return [layer.mixer.rope for layer in self.layers if layer.mixer.rope]

    @property
    def original_rope_length(self) -> int | None:
        """A longer sequence has the extended frequencies. It is None if there are none."""
        return next((rope.original_length for rope in self.ropes if rope.original_length), None)

    def extends_rope(self, num_tokens: int) -> bool:
        return num_tokens > (self.original_rope_length or num_tokens)
