"""Recurrent layers over the pool of states. This is where a step reads and writes them.

Each row reads one state and writes another, which is usually the same. A snapshot is therefore just
a state that nothing writes to, and no state is ever copied.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxinfer.model.cache import STATE_AXES, RecurrentStates
from jaxinfer.model.mixers.delta_net import Channels
from jaxinfer.model.sharding import partition
from pallas_kernels import NO_STATE, Backend, DeltaInputs, delta_decode, delta_prefill


@struct.dataclass
class StateContext:
    """A step's sequences and their states, for all recurrent layers."""

    sources: Int[Array, " rows"]  # A sequence's first tokens have NO_STATE.
    # A prefill step keeps the state after each row. A decode step keeps one after each token, since
    # any of its drafts may be rejected.
    destinations: Int[Array, "rows kept"]
    query_starts: Int[Array, " rows+1"]
    row_of_token: Int[Array, " tokens"]
    is_decode: bool = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)
    batch_invariant: bool = struct.field(pytree_node=False)

    def recent_inputs(
        self, cache: RecurrentStates, x: Channels, count: int
    ) -> tuple[list[Channels], RecurrentStates]:
        recent, pool = self._on_devices(StateContext._recent_inputs, cache.conv_inputs, x)
        return recent, cache._replace(conv_inputs=pool)

    def delta_rule(
        self, cache: RecurrentStates, inputs: DeltaInputs
    ) -> tuple[Array, RecurrentStates]:
        output, pool = self._on_devices(StateContext._delta_rule, cache.matrices, inputs)
        return output, cache._replace(matrices=pool)

    def _on_devices(self, method: Any, pool: Array, inputs: Any) -> tuple[Any, Array]:
        by_head = partition("tokens", "state_heads")
        states = partition(*STATE_AXES)
        return jax.shard_map(
            method,
            mesh=self.mesh,
            in_specs=(partition(), states, by_head),
            out_specs=(by_head, states),
            check_vma=False,
        )(self, pool, inputs)

    def _recent_inputs(self, pool: Array, x: Channels) -> tuple[list[Channels], Array]:
        num_kept = pool.shape[2]
        # Fused into the scatter, the read would make XLA copy the whole pool.
        kept = lax.optimization_barrier(pool.at[self.sources].get(mode="clip"))
        kept = jnp.where((self.sources == NO_STATE)[:, None, None, None], 0, kept)

        def before(tokens: Array, distance: int) -> Array:
            """The inputs so many positions before these tokens, from this step or the state."""
            rows = self.row_of_token.at[tokens].get(mode="clip")
            offsets = tokens - self.query_starts[rows] - distance
            from_state = kept.at[rows, :, num_kept + offsets].get(mode="clip")
            from_step = x.at[tokens - distance].get(mode="clip")
            return jnp.where((offsets >= 0)[:, None, None], from_step, from_state)

        tokens = jnp.arange(len(x))
        recent = [before(tokens, distance) for distance in range(num_kept, 0, -1)] + [x]
        last_tokens = tokens if self.is_decode else self.query_starts[1:] - 1
        to_keep = [before(last_tokens, distance) for distance in reversed(range(num_kept))]
        places = self.destinations.ravel()
        places = jnp.where(places == NO_STATE, len(pool) + jnp.arange(len(places)), places)
        pool = pool.at[places].set(jnp.stack(to_keep, axis=2), mode="drop", unique_indices=True)
        return recent, pool

    def _delta_rule(self, pool: Array, inputs: DeltaInputs) -> tuple[Array, Array]:
        how = self.backend, self.batch_invariant
        if not self.is_decode:
            destinations = self.destinations[:, 0]
            return delta_prefill(inputs, pool, self.query_starts, self.sources, destinations, *how)
        by_row = jax.tree.map(lambda x: x.reshape(len(self.sources), -1, *x.shape[1:]), inputs)
        output, pool = delta_decode(by_row, pool, self.sources, self.destinations, *how)
        return output.reshape(inputs.values.shape), pool
