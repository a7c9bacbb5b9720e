"""The engine's decoder as a Flax NNX module, for training."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.checkpoint.adapters.peft_files import read_adapter, split_off_adapter
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.lora_variables import BaseWeight
from jaxinfer.config import EngineConfig
from jaxinfer.model import decoder
from jaxinfer.model.dense import DenseContext
from jaxinfer.model.spec import HiddenStates, TokenInputs
from jaxinfer.model.weights import Weights
from jaxinfer.runner.devices import configure_jax, make_meshes, plain_jax
from jaxinfer.training import export
from jaxinfer.training.logprobs import target_logprobs
from jaxinfer.training.lora import (
    new_adapter,
    parse_settings,
    require_original_order,
    resumed_adapter,
    with_adapter,
)
from jaxinfer.training.origin import read_origin

__all__ = ["Decoder"]


class Decoder(nnx.Module):
    """Its state goes to `LLM.update_weights`. The arguments mean what they do for `LLM`.

    With `lora`, or if `model` is an adapter that PEFT saved, only the adapter is trained.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        lora: dict[str, Any] | None = None,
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
        lora_settings = None if lora is None else parse_settings(lora)
        config, adapter_files = split_off_adapter(EngineConfig(**settings))
        if adapter_files and lora_settings:
            raise ValueError(f"{model} is an adapter with settings of its own; leave `lora` out")
        is_lora = bool(adapter_files or lora_settings)
        configure_jax(config.gpu_memory_utilization)
        (self._mesh,) = make_meshes(jax.local_devices(), 1, 1)
        with plain_jax():
            checkpoint = Checkpoint(config)
            self._origin = read_origin(checkpoint, bool(hf_overrides), is_lora, adapter_files)
            base = checkpoint.spec, checkpoint.family, self._origin.adapter_prefix
            variables = new_adapter(lora_settings, *base) if lora_settings else {}
            if adapter_files:
                try:
                    variables = resumed_adapter(read_adapter(adapter_files), *base)
                except ValueError as error:
                    raise ValueError(f"the adapter {model}: {error}") from None
            if is_lora:
                require_original_order(checkpoint)
            self._spec, weights = checkpoint.load(self._mesh)
        self.weights = nnx.data(jax.tree.map(BaseWeight if is_lora else nnx.Param, weights))
        self.lora = nnx.data(variables)

    def __call__(self, tokens: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocab"]:
        """Logits for the token after each position. Pad shorter sequences on the right."""
        tokens = self._checked(tokens, min_length=1)
        head, hidden = self._run(tokens)
        logits = decoder.logits(self._spec, head, hidden).reshape(*tokens.shape, -1)
        return jnp.where(self._is_known(tokens)[..., None], logits, jnp.nan)

    def logprobs(
        self, tokens: Int[Array, "*batch length"], temperature: float | Array = 1.0
    ) -> Float[Array, "*batch length-1"]:
        """The logprob of each token but the first. Pad shorter sequences on the right.

        Its memory, and its gradient's, grows linearly with the length and holds no whole logits.
        """
        tokens = self._checked(tokens, min_length=2)
        is_traced = isinstance(temperature, jax.core.Tracer)
        if jnp.ndim(temperature) or not (is_traced or 0 < temperature < math.inf):
            raise ValueError(f"temperature should be one number above 0, not {temperature}")
        head, hidden = self._run(tokens)
        targets = jnp.roll(tokens, -1, axis=-1).ravel()
        logprobs = target_logprobs(self._spec, head, hidden, targets, temperature)
        is_known = self._is_known(tokens)
        logprobs = logprobs.reshape(tokens.shape)[..., :-1]
        return jnp.where(is_known[..., :-1] & is_known[..., 1:], logprobs, jnp.nan)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that transformers loads, or an adapter that PEFT loads.

        The folder must be new or empty, or hold an earlier save, which is then replaced.
        """
        path = Path(folder).expanduser()
        if self.lora:
            export.save_adapter(path, self._origin, self.lora)
        else:
            export.save_model(path, self._origin, self._spec, self._arrays())

    def _arrays(self) -> Weights:
        return jax.tree.map(
            lambda variable: variable.get_value(),
            self.weights,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )

    def _checked(self, tokens: Any, min_length: int) -> Int[Array, "*batch length"]:
        tokens = jnp.asarray(tokens)
        length = tokens.shape[-1] if tokens.ndim and tokens.size else 0
        if length < min_length:
            raise ValueError(
                f"tokens has the shape {tokens.shape}, and each sequence needs {min_length} or more"
            )
        if length > self._spec.max_length:
            raise ValueError(
                f"there are {length} tokens, but max_model_len is {self._spec.max_length}"
            )
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens should be integer ids, not {tokens.dtype}")
        return tokens

    def _is_known(self, tokens: Array) -> Bool[Array, "*batch length"]:
        """JAX would quietly clamp an id outside the vocabulary, and cannot raise under `jit`."""
        return (tokens >= 0) & (tokens < self._spec.vocab_size)

    def _run(self, tokens: Int[Array, "*batch length"]) -> tuple[Array, HiddenStates]:
        """Returns the head, and what it reads for each token."""
        spec = self._spec
        weights = self._arrays()
        if self.lora:
            weights = with_adapter(weights, self.lora, spec, self._origin.family)
        length = tokens.shape[-1]
        contexts = dict.fromkeys((cache.pool for cache in spec.caches), DenseContext(length))
        positions = jnp.arange(tokens.size) % length
        inputs = TokenInputs(tokens.ravel(), positions, spec.extends_rope(length))
        no_caches = [None] * len(spec.layers)
        outputs = decoder.forward(spec, self._mesh, weights, inputs, contexts, no_caches)
        return decoder.head_of(weights), outputs.hidden
