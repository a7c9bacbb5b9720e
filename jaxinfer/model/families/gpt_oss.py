"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinfer.model.families import llama
from jaxinfer.model.family import Family, HFConfig, Rearranged, TensorNames, Ways
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.spec import LayerSpec


def _experts(ours: str, module: str, rows: Any = None) -> dict[str, Ways]:
    """Quantized experts are read one by one. The others, and all biases, are stacked."""
    return {
        f"{ours}.weight": [
            Rearranged((f"mlp.experts.{{expert}}.{module}.weight",), rows),
            Rearranged((f"mlp.experts.{module}",), rows, inputs_first=True),
        ],
        f"{ours}.bias": [Rearranged((f"mlp.experts.{module}_bias",), rows)],
    }


TENSOR_NAMES: TensorNames = {
    **llama.TENSOR_NAMES,
    "attention.sinks": ["self_attn.sinks"],
    "feed_forward.router": ["mlp.router.{param}"],
    # The gate has the even rows.
    **_experts("feed_forward.gate_up", "gate_up_proj", lambda outputs: [outputs.T]),
    **_experts("feed_forward.down", "down_proj"),
}


@dataclass(frozen=True)
class ClampedSwiGLU(GatedMLP):
    alpha: float = 1.702
    limit: float = 7.0

    def gate(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        up = jnp.minimum(jnp.maximum(up, -self.limit), self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    alpha = getattr(config, "swiglu_alpha", ClampedSwiGLU.alpha)
    limit = getattr(config, "swiglu_limit", ClampedSwiGLU.limit)
    experts = MixtureOfExperts(
        ClampedSwiGLU(mlp.intermediate_size, bias=True, alpha=alpha, limit=limit),
        config.num_local_experts,
        config.num_experts_per_tok,
        renormalize=True,
        router_bias=True,
    )
    return LayerSpec(replace(llama.with_biases(config, attention), sinks=True), experts)


FAMILY = Family("gpt_oss", "GptOssForCausalLM", TENSOR_NAMES, make_layer, default_dtype="bfloat16")
