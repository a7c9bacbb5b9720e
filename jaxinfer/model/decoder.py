"""The one decoder that runs every family: tokens to hidden states, and those to logits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.model.linear import PackedWeight
from jaxinfer.model.matmul import library_matmul
from jaxinfer.model.norms import rms_norm
from jaxinfer.model.spec import HiddenStates, LayerSpec, ModelSpec, TokenInputs
from jaxinfer.model.weights import LayerWeights, Weights


class LayerOutput(NamedTuple):
    """Asks the decoder for a function of every layer's output, and names the result."""

    name: str
    function: Callable[[HiddenStates], Any]


class DecoderOutputs(NamedTuple):
    hidden: HiddenStates  # After the final norm.
    caches: tuple[Any, ...]
    layer_outputs: dict[str, list[Any]]  # Each name has a value for each layer.


def forward(
    spec: ModelSpec,
    mesh: Mesh,
    weights: Weights,
    inputs: TokenInputs,
    contexts: Mapping[int | None, Any],
    caches: Sequence[Any],
    layer_outputs: Sequence[LayerOutput] = (),
) -> DecoderOutputs:
    """Runs a flat list of tokens, which may belong to several sequences.

    `contexts` says, for each window, which tokens see which and where their keys go. `caches` has
    an entry for each layer. The decoder only hands both to the mixers.
    """
    scale = jnp.asarray(spec.embedding_scale, spec.dtype)  # It is rounded, as it was in training.
    with jax.named_scope("embedding"):
        x = weights.embedding[inputs.token_ids].astype(jnp.float32) * scale
    mixers = dict.fromkeys(layer.mixer for layer in spec.layers)
    prepared = {mixer: mixer.prepare(inputs) for mixer in mixers}

    new_caches = []
    found: dict[str, list[Any]] = {name: [] for name, _ in layer_outputs}
    for index, layer in enumerate(spec.layers):
        context = contexts[spec.caches[index].window]
        x, cache = _layer(
            spec,
            layer,
            mesh,
            weights.layers[index],
            x,
            inputs,
            prepared[layer.mixer],
            context,
            caches[index],
        )
        new_caches.append(cache)
        for name, function in layer_outputs:
            found[name].append(function(x))
    return DecoderOutputs(rms_norm(spec, weights.final_norm, x), tuple(new_caches), found)


def head_of(weights: Weights) -> Float[Array, "vocab hidden"]:
    return weights.embedding if weights.head is None else weights.head


@jax.named_scope("lm_head")
def logits(
    spec: ModelSpec, head: Array | PackedWeight, hidden: HiddenStates
) -> Float[Array, "tokens vocab"]:
    if isinstance(head, PackedWeight):
        scores = head.multiply(spec, hidden)
    else:
        scores = library_matmul(spec, hidden, head, (1,))
    scores = scores[:, : spec.vocab_size]
    return scores if spec.logit_cap is None else spec.logit_cap * jnp.tanh(scores / spec.logit_cap)


@partial(jax.jit, static_argnums=(0, 1, 2))  # Equal layers are then traced once.
def _layer(
    spec: ModelSpec,
    layer: LayerSpec,
    mesh: Mesh,
    weights: LayerWeights,
    x: HiddenStates,
    inputs: TokenInputs,
    prepared: Any,
    context: Any,
    cache: Any,
) -> tuple[HiddenStates, Any]:
    normed = rms_norm(spec, weights.attention_norm, x)
    mixed, cache = layer.mixer.forward(
        spec, mesh, weights.attention, normed, prepared, context, cache
    )
    x += rms_norm(spec, weights.attention_output_norm, mixed)

    normed = rms_norm(spec, weights.feed_forward_norm, x)
    with jax.named_scope("mlp"):
        output = layer.mlp.forward(spec, mesh, weights.feed_forward, normed, inputs)
    return x + rms_norm(spec, weights.feed_forward_output_norm, output), cache
