"""The parts for writing a model family of your own. See docs/guides/your-own-architecture.md."""

from jaxinfer.model.families import register_family
from jaxinfer.model.families.llama import TENSOR_NAMES as LLAMA_TENSOR_NAMES
from jaxinfer.model.family import Family, Rearranged
from jaxinfer.model.linear import project
from jaxinfer.model.mixers.attention import Attention, AttentionWeights
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.mlps.gated import GatedMLP, GatedWeights
from jaxinfer.model.norms import norm
from jaxinfer.model.spec import MLP, HiddenStates, LayerSpec, Mixer, ModelSpec, TokenInputs
from jaxinfer.model.weights import Linear, Tensor, describe_linear

__all__ = [
    "LLAMA_TENSOR_NAMES",
    "MLP",
    "Attention",
    "AttentionWeights",
    "Family",
    "GatedMLP",
    "GatedWeights",
    "HiddenStates",
    "LayerSpec",
    "Linear",
    "Mixer",
    "MixtureOfExperts",
    "ModelSpec",
    "Rearranged",
    "Tensor",
    "TokenInputs",
    "describe_linear",
    "norm",
    "project",
    "register_family",
]
