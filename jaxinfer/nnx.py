"""The engine's decoder as a Flax NNX module, for logits and gradients."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model import decoder
from jaxinfer.model.dense import DenseContext
from jaxinfer.model.spec import TokenInputs
from jaxinfer.runner.devices import configure_jax, make_meshes, plain_jax

__all__ = ["Decoder"]


class Decoder(nnx.Module):
    """Its state goes to `LLM.update_weights`. The arguments mean what they do for `LLM`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str = "float32",
        revision: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
        max_model_len: int | None = None,
        load_format: str = "auto",
    ) -> None:
        settings: dict[str, Any] = {
            "model": model,
            "dtype": dtype,
            "revision": revision,
            "hf_overrides": hf_overrides,
            "max_model_len": max_model_len,
            "load_format": load_format,
        }
        config = EngineConfig(**settings)
        configure_jax(config.gpu_memory_utilization)
        (self._mesh,) = make_meshes(jax.local_devices(), 1, 1)
        with plain_jax():
            self._spec, weights = Checkpoint(config).load(self._mesh)
        self.weights = nnx.data(jax.tree.map(nnx.Param, weights))

    def __call__(self, tokens: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocab"]:
        """Logits for the token after each position. Pad shorter sequences on the right."""
        spec = self._spec
        tokens = jnp.asarray(tokens)
        length = tokens.shape[-1]
        if not 0 < length <= spec.max_length:
            raise ValueError(f"there are {length} tokens, but max_model_len is {spec.max_length}")
        weights = jax.tree.map(
            lambda param: param[...], self.weights, is_leaf=lambda x: isinstance(x, nnx.Variable)
        )
        contexts = dict.fromkeys((cache.pool for cache in spec.caches), DenseContext(length))
        positions = jnp.arange(tokens.size) % length
        inputs = TokenInputs(tokens.ravel(), positions, spec.extends_rope(length))
        no_caches = [None] * len(spec.layers)
        hidden = decoder.forward(spec, self._mesh, weights, inputs, contexts, no_caches).hidden
        logits = decoder.logits(spec, decoder.head_of(weights), hidden).reshape(*tokens.shape, -1)
        # JAX would quietly clamp an id outside the vocabulary, and cannot raise under `jit`.
        known = (tokens >= 0) & (tokens < spec.vocab_size)
        return jnp.where(known[..., None], logits, jnp.nan)
