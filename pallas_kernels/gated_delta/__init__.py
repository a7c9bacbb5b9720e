"""The gated delta rule, the linear attention of Gated DeltaNet.

Each value head has a float32 state S of [key_size, value_size], and each token does this:

    S <- exp(log_decay) S
    S <- S + beta k (v - S^T k)^T
    output = S^T q

Between steps the states lie in a pool, [states, value_heads, key_size, value_size], which is
updated in place if it is donated. A row starts from the state that its source names, or from zeros
for `NO_STATE`, and a destination of `NO_STATE` stores nothing. Rows may share a source, but no
row's destination may be another row's source or destination. Padding gives unspecified output.

With `batch_invariant`, every token takes the stepwise form. Its output and its state then have the
same bits in prefill and decode, in any batch. `backend` picks the version of the stepwise form, if
the kernel takes the state's sizes. The chunked form is always XLA's.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gated_delta import chunked, stepwise
from pallas_kernels.gated_delta.inputs import DeltaInputs, Rows
from pallas_kernels.gated_delta.pool import NO_STATE
from pallas_kernels.gated_delta.sizes import why_no_delta_kernel
from pallas_kernels.options import Backend

# Up to this many tokens, a row costs less a token at a time than padded to a chunk.
MAX_STEPWISE_TOKENS = 16


def delta_decode(
    inputs: DeltaInputs,
    states: Array,
    sources: Array,
    destinations: Array,
    backend: Backend = "xla",
    batch_invariant: bool = False,
) -> tuple[Array, Array]:
    """Advance each row by a few tokens. Return the output and the pool.

    The leading axes of `inputs` and `destinations` are [rows, tokens]. The state after any token
    can be stored, so that a rejected draft can be undone. A row with neither a source nor a
    destination is padding.
    """
    num_rows, row_tokens = destinations.shape
    is_live = (sources != NO_STATE) | (destinations != NO_STATE).any(axis=1)
    rows = Rows(jnp.arange(num_rows) * row_tokens, is_live * row_tokens, sources)
    tokens = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs)
    output, states = _advance_stepwise(
        tokens, states, rows, destinations.ravel(), backend, batch_invariant
    )
    return output.reshape(inputs.values.shape), states


def delta_prefill(
    inputs: DeltaInputs,
    states: Array,
    query_starts: Array,
    sources: Array,
    destinations: Array,
    backend: Backend = "xla",
    batch_invariant: bool = False,
) -> tuple[Array, Array]:
    """Advance the rows of a ragged batch of [tokens]. Return the output and the pool.

    Row r has the tokens from `query_starts[r]` to `query_starts[r + 1]`, and its last state goes to
    `destinations[r]`. An empty row is padding. Tokens of no row may hold anything, NaN included.
    """
    num_tokens = len(inputs.values)
    lengths = jnp.diff(query_starts)
    last_tokens = jnp.where(lengths > 0, query_starts[1:] - 1, num_tokens)
    by_token = jnp.full(num_tokens, NO_STATE).at[last_tokens].set(destinations, mode="drop")
    rows = Rows(query_starts[:-1], lengths, sources)
    if batch_invariant or num_tokens <= MAX_STEPWISE_TOKENS:
        return _advance_stepwise(inputs, states, rows, by_token, backend, batch_invariant)

    short_rows = rows._replace(lengths=jnp.where(lengths <= MAX_STEPWISE_TOKENS, lengths, 0))
    long_rows = rows._replace(lengths=lengths - short_rows.lengths)
    output, states = _advance_stepwise(
        inputs, states, short_rows, by_token, backend, batch_invariant
    )
    with jax.named_scope("delta_chunked"):
        return chunked.advance_rows(inputs, states, long_rows, destinations, output)


def delta_sequences(inputs: DeltaInputs) -> Array:
    """Return the output of whole [batch, length] sequences. It is differentiable."""
    with jax.named_scope("delta_chunked"):
        return chunked.run_sequences(inputs)


def _advance_stepwise(
    inputs: DeltaInputs,
    states: Array,
    rows: Rows,
    destinations: Array,
    backend: Backend,
    batch_invariant: bool,
) -> tuple[Array, Array]:
    if backend == "xla" or why_no_delta_kernel(*states.shape[2:]):
        with jax.named_scope("delta_stepwise"):
            return stepwise.advance_rows(inputs, states, rows, destinations, batch_invariant)
    from pallas_kernels.gated_delta import mosaic

    return mosaic.advance_rows(inputs, states, rows, destinations, backend)
