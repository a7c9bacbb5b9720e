"""The one decoder that runs every family: tokens to hidden states, and those to logits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinfer.model.cache import PagedCacheSpec, Pool
from jaxinfer.model.linear import PackedWeight
from jaxinfer.model.matmul import outputs_first_matmul
from jaxinfer.model.norms import norm
from jaxinfer.model.spec import HiddenStates, LayerHook, LayerSpec, ModelSpec, TokenInputs
from jaxinfer.model.weights import LayerWeights, Weights

# In a traced program, each layer is a call of a function with this name.
LAYER_CALL = "_layer"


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
    contexts: Mapping[Pool, Any],
    caches: Sequence[Any],
    layer_outputs: Sequence[LayerOutput] = (),
    hooks: Sequence[LayerHook] = (),
) -> DecoderOutputs:
    """Runs a flat list of tokens, which may belong to several sequences.

    `contexts` says, for each pool, which tokens see which and where their keys or states go.
    `caches` has an entry for each layer. The decoder only hands both to the mixers.
    `hooks` follow each layer, after the model's own.
    """
    scale = jnp.asarray(spec.embedding_scale, spec.dtype)  # It is rounded, as it was in training.
    with jax.named_scope("embedding"):
        rows = inputs.embeddings
        rows = weights.embedding[inputs.token_ids] if rows is None else rows
        x = rows.astype(jnp.float32) * scale
    layer_inputs = None
    if spec.prologue:
        x, layer_inputs = spec.prologue.forward(spec, mesh, weights.prologue, x, inputs)
    mixers = dict.fromkeys(layer.mixer for layer in spec.layers)
    prepared = {mixer: mixer.prepare(inputs) for mixer in mixers}

    if spec.layer_hook:
        hooks = (spec.layer_hook, *hooks)
    # Equal layers are traced once. No trace outlives this call, since its code may be changed.
    run_layer = jax.jit(partial(_layer, spec, mesh), static_argnums=0)
    new_caches = list(caches)
    found: dict[str, list[Any]] = {name: [] for name, _ in layer_outputs}
    for index, layer in enumerate(spec.layers):
        cache_spec = spec.caches[index]
        owner = cache_spec.owner if isinstance(cache_spec, PagedCacheSpec) else None
        if layer_inputs is not None:
            inputs = inputs._replace(layer_input=layer_inputs[:, index])
        x, cache = run_layer(
            layer,
            weights.layers[index],
            x,
            inputs,
            prepared[layer.mixer],
            contexts[cache_spec.pool],
            new_caches[index if owner is None else owner],
        )
        if owner is None:
            new_caches[index] = cache
        for hook in hooks:
            x = hook(index, x, inputs)
        for name, function in layer_outputs:
            found[name].append(function(x))
    return DecoderOutputs(norm(spec, weights.final_norm, x), tuple(new_caches), found)


def head_of(weights: Weights) -> Float[Array, "vocab hidden"]:
    return weights.embedding if weights.head is None else weights.head


@jax.named_scope("lm_head")
def logits(
    spec: ModelSpec, head: Array | PackedWeight, hidden: HiddenStates
) -> Float[Array, "tokens vocab"]:
    if isinstance(head, PackedWeight):
        scores = head.multiply(spec, hidden)
    else:
        scores = outputs_first_matmul(spec, hidden, head)
    scores = scores[:, : spec.vocab_size] * spec.logit_scale
    return scores if spec.logit_cap is None else spec.logit_cap * jnp.tanh(scores / spec.logit_cap)


def _layer(
    spec: ModelSpec,
    mesh: Mesh,
    layer: LayerSpec,
    weights: LayerWeights,
    x: HiddenStates,
    inputs: TokenInputs,
    prepared: Any,
    context: Any,
    cache: Any,
) -> tuple[HiddenStates, Any]:
    normed = norm(spec, weights.attention_norm, x)
    mixed, cache = layer.mixer.forward(
        spec, mesh, weights.attention, normed, prepared, context, cache
    )
    after_mixer = x + layer.residual_scale * norm(spec, weights.attention_output_norm, mixed)

    normed = norm(spec, weights.feed_forward_norm, x if layer.parallel else after_mixer)
    with jax.named_scope("mlp"):
        output = layer.mlp.forward(spec, mesh, weights.feed_forward, normed, inputs)
    x = after_mixer + layer.residual_scale * norm(spec, weights.feed_forward_output_norm, output)
    if layer.epilogue:
        x = layer.epilogue.forward(spec, mesh, weights.epilogue, x, inputs)
    return x, cache
