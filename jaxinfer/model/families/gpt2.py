"""GPT-2: learned positions, LayerNorm, an ungated MLP, and matrices stored with inputs first."""

from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.model.family import Family, HFConfig, Rearranged, TensorNames, Ways
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.mlps.gated import GatedMLP
from jaxinfer.model.mlps.ungated import UngatedMLP
from jaxinfer.model.spec import HiddenStates, LayerSpec, ModelSpec, TokenInputs
from jaxinfer.model.weights import Tensor


def _conv1d(module: str) -> Ways:
    return [Rearranged((f"{module}.{{param}}",), inputs_first=True)]


TENSOR_NAMES: TensorNames = {
    "embedding": ["wte.weight"],
    "prologue": ["wpe.weight"],
    "attention_norm": ["ln_1.{param}"],
    "attention.qkv": _conv1d("attn.c_attn"),
    "attention.output": _conv1d("attn.c_proj"),
    "feed_forward_norm": ["ln_2.{param}"],
    "feed_forward.up": _conv1d("mlp.c_fc"),
    "feed_forward.down": _conv1d("mlp.c_proj"),
    "final_norm": ["ln_f.{param}"],
    "head": ["lm_head.weight"],
}


@dataclass(frozen=True)
class LearnedPositions:
    num_positions: int

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> Tensor:
        return Tensor(("positions", "hidden"), (self.num_positions, spec.hidden_size), ("hidden",))

    def forward(
        self, spec: ModelSpec, mesh: Mesh, weights: Array, x: HiddenStates, inputs: TokenInputs
    ) -> tuple[HiddenStates, None]:
        return x + weights[inputs.positions], None


def common_keys(config: HFConfig, index: int) -> dict[str, Any]:
    return {
        "intermediate_size": config.n_inner or 4 * config.n_embd,
        "hidden_act": config.activation_function,
        "rms_norm_eps": config.layer_norm_epsilon,
        "rope_parameters": None,
        "num_key_value_heads": None,
        "head_dim": None,
    }


def make_layer(config: HFConfig, index: int, attention: Attention, mlp: GatedMLP) -> LayerSpec:
    scale = attention.score_scale if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    attention = replace(attention, score_scale=scale, qkv_bias=True, output_bias=True)
    return LayerSpec(attention, UngatedMLP(mlp.intermediate_size, mlp.activation))


def adjust_model(config: HFConfig, spec: ModelSpec) -> ModelSpec:
    return replace(spec, layer_norms=True, prologue=LearnedPositions(config.n_positions))


FAMILY = Family(
    "gpt2",
    "GPT2LMHeadModel",
    TENSOR_NAMES,
    make_layer,
    adjust_model,
    has_window=False,
    common_keys=common_keys,
    layer_prefix="h",
    unused_tensors=lambda spec: [r"h\.\d+\.attn\.(masked_)?bias$"],  # These are causal masks.
)
