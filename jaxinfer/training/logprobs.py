"""The logprobs of chosen tokens, with only one block of tokens' logits in memory at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinfer.model import decoder
from jaxinfer.model.dense import split_into_blocks
from jaxinfer.model.spec import HiddenStates, ModelSpec

# Each block reads the head and adds to its gradient, so smaller blocks would wait for memory.
HEAD_BLOCK = 256


def target_logprobs(
    spec: ModelSpec,
    head: Array,
    hidden: HiddenStates,
    targets: Int[Array, " tokens"],
    temperature: float | Array,
) -> Float[Array, " tokens"]:
    @jax.checkpoint  # The backward pass computes each block's logits again.
    def score_block(block: tuple[Array, Array]) -> Array:
        hidden, targets = block
        logits = decoder.logits(spec, head, hidden) / temperature
        chosen = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")
        return chosen[:, 0] - jax.nn.logsumexp(logits, axis=1)

    blocks = split_into_blocks(hidden, HEAD_BLOCK), split_into_blocks(targets, HEAD_BLOCK)
    return jax.lax.map(score_block, blocks).ravel()[: len(targets)]
