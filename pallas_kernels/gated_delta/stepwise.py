"""The stepwise form in plain XLA: a loop over groups of live rows, and one over their tokens.

Decode and prefill run the same loops on groups of the same shape, so their bits can be equal.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gated_delta.inputs import DeltaInputs, Rows
from pallas_kernels.gated_delta.pool import NO_STATE, read_states, write_states
from pallas_kernels.gpu.architecture import for_cpu
from pallas_kernels.utils import cdiv, zeros_after

GPU_GROUP_ROWS = 32
# A batch-invariant group cannot shrink with the step, and a lone prompt pays for all of its rows.
INVARIANT_GPU_GROUP_ROWS = 4


def advance_rows(
    inputs: DeltaInputs, pool: Array, rows: Rows, destinations: Array, batch_invariant: bool
) -> tuple[Array, Array]:
    """Return the output of [tokens] inputs, and the pool. Each token has a destination."""
    num_tokens = len(destinations)
    group_rows = _choose_group_rows(len(rows.lengths), batch_invariant)
    # The longest rows come first, so that a group's rows end together and padding is never reached.
    order = jnp.argsort(rows.lengths, descending=True)
    padding = -len(order) % group_rows
    groups = jax.tree.map(lambda x: jnp.pad(x[order], (0, padding)).reshape(-1, group_rows), rows)

    def advance_group(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        group = jax.tree.map(lambda x: x[index], groups)

        def advance_token(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            output, pool, states = carry
            tokens = jnp.where(step < group.lengths, group.starts + step, num_tokens)
            token_inputs = jax.tree.map(lambda x: x.at[tokens].get(mode="clip"), inputs)
            token_output, states = delta_step(token_inputs, states)
            slots = destinations.at[tokens].get(mode="fill", fill_value=NO_STATE)
            output = output.at[tokens].set(token_output, mode="drop")
            return output, write_states(pool, slots, states), states

        output, pool = results
        carry = output, pool, read_states(pool, group.sources)
        output, pool, _ = lax.fori_loop(0, group.lengths.max(), advance_token, carry)
        return output, pool

    num_groups = cdiv(jnp.count_nonzero(rows.lengths), group_rows)
    return lax.fori_loop(0, num_groups, advance_group, (zeros_after(inputs.values), pool))


def delta_step(inputs: DeltaInputs, states: Array) -> tuple[Array, Array]:
    """Apply one token to each of [rows] states. Return the outputs and the new states."""
    queries, keys, values, log_decay, beta = inputs.for_each_value_head()
    decay = jnp.exp(log_decay)[..., None]
    # The output follows from the old state too, so one pass over it serves the key and the query.
    probes = jnp.stack([keys, queries], axis=-2)
    recalled = decay[..., None] * jnp.matmul(probes, states, precision="highest")
    delta = beta[..., None] * (values - recalled[..., 0, :])
    output = recalled[..., 1, :] + (queries * keys).sum(axis=-1, keepdims=True) * delta
    return output, decay[..., None] * states + keys[..., :, None] * delta[..., None, :]


def _choose_group_rows(num_rows: int, batch_invariant: bool) -> int:
    if for_cpu():
        return 1  # One state stays in the cache while it is read and updated.
    return INVARIANT_GPU_GROUP_ROWS if batch_invariant else min(num_rows, GPU_GROUP_ROWS)
