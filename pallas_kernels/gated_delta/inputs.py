"""What every form of the gated delta rule takes: the tokens' inputs, and the rows of a step."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class DeltaInputs(NamedTuple):
    """The float32 inputs of some tokens. Adjacent value heads share a key head."""

    queries: Array  # [..., key_heads, key_size], normalized and scaled
    keys: Array  # [..., key_heads, key_size], normalized
    values: Array  # [..., value_heads, value_size]
    log_decay: Array  # [..., value_heads], at most 0
    beta: Array  # [..., value_heads], how strongly a token overwrites its key's value

    def for_each_value_head(self) -> "DeltaInputs":
        """Repeat the queries and keys, so that each value head has its own."""
        group_size = self.values.shape[-2] // self.keys.shape[-2]
        return self._replace(
            queries=jnp.repeat(self.queries, group_size, axis=-2),
            keys=jnp.repeat(self.keys, group_size, axis=-2),
        )


class Rows(NamedTuple):
    """Runs of tokens that each continue one sequence. Every field is int32[rows]."""

    starts: Array
    lengths: Array  # 0 for a row to skip
    sources: Array  # the state that the row starts from
