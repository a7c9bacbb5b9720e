"""A model's own multi-token prediction (MTP) head, as a model of one layer.

At position i it reads the target's final hidden state at i and the token at i + 1, and predicts the
token at i + 2. It shares the target's embedding and LM head.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.converted import NATIVE_LAYOUT, format_version
from jaxinfer.checkpoint.dummy import dummy_maker
from jaxinfer.checkpoint.model_config import make_spec
from jaxinfer.checkpoint.sources import build_weights
from jaxinfer.checkpoint.transformers_layout import in_transformers_layout
from jaxinfer.model.linear import project
from jaxinfer.model.norms import norm
from jaxinfer.model.spec import HiddenStates, ModelSpec, TokenInputs
from jaxinfer.model.weights import Leaf, Linear, Tensor, Weights, describe_linear

_SHARED = ("embedding", "head")


@struct.dataclass
class FusionWeights:
    embedding_norm: Leaf
    hidden_norm: Leaf
    projection: Linear


@dataclass(frozen=True)
class Fusion:
    """The head's prologue: it projects a token's embedding and the hidden state before it."""

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> FusionWeights:
        hidden = {"hidden": spec.hidden_size}
        both = {"embedding_and_hidden": 2 * spec.hidden_size}
        projection = describe_linear(both, hidden, outputs_first, quantizable=False)
        return FusionWeights(Tensor.of(**hidden), Tensor.of(**hidden), projection)

    def forward(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        weights: FusionWeights,
        x: HiddenStates,
        inputs: TokenInputs,
    ) -> tuple[HiddenStates, None]:
        assert inputs.previous_hidden is not None
        embedded = norm(spec, weights.embedding_norm, x)
        hidden = norm(spec, weights.hidden_norm, inputs.previous_hidden)
        return project(spec, mesh, weights.projection, jnp.concatenate([embedded, hidden], 1)), None


def head_spec(target: Checkpoint) -> ModelSpec:
    """It reads no weights, and refuses a model that can have no head."""
    if not target.family.mtp_head:
        raise ValueError(
            f"method 'mtp' is not supported for {target.family.architecture}; it is for Qwen3.5 "
            "and Qwen3-Next"
        )
    if format_version(target.files) == NATIVE_LAYOUT:
        raise ValueError(
            f"{target.files.name} was converted without its MTP head; load the original"
        )
    one_layer = target.hf_config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    spec = make_spec(one_layer, target.spec.dtype, target.spec.max_length)
    return replace(spec, prologue=Fusion(), layer_hook=None)


def load_head(target: Checkpoint, spec: ModelSpec, mesh: Mesh, outputs_first: bool) -> Weights:
    """The embedding and the LM head are left out, for `sharing_with` to fill in."""
    assert target.family.mtp_head
    if target.is_dummy:
        make = dummy_maker(spec, mesh)
    else:
        tensors = target.tensors()
        if not any("mtp." in tensor.name for tensor in tensors):
            raise ValueError(
                f"speculative_config: {target.files.name} has no MTP head, which transformers "
                "drops when it saves a model; use method 'ngram'"
            )
        sources = in_transformers_layout(tensors, spec, target.family.mtp_head, target.quantization)
        make = partial(sources.make, mesh=mesh)
    return build_weights(
        spec, lambda name, tensor: None if name in _SHARED else make(name, tensor), outputs_first
    )


def sharing_with(target: Weights, head: Weights) -> Weights:
    return replace(head, embedding=target.embedding, head=target.head)
