"""The gated delta rule in float64 NumPy, and checks of its entry points against that."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.runner.delta_backend import random_inputs
from jaxinfer.runner.programs import INVARIANT_ON_CPU
from pallas_kernels import NO_STATE, DeltaInputs, delta_decode, delta_prefill

NUM_STATES = 12
assert_close = partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5)


class Heads(NamedTuple):
    """The sizes of a layer. The defaults are small, and yet the kernel takes them."""

    key_heads: int = 2
    value_heads: int = 4
    key_size: int = 16
    value_size: int = 64


REAL_SIZE = Heads(1, 2, 128, 128)


def make_inputs(heads, *tokens):
    return random_inputs(np.random.default_rng(0), tokens, *heads)


def make_pool(heads):
    """The first and the last state are stale, and are where a misread NO_STATE would point."""
    pool = np.random.default_rng(1).standard_normal((NUM_STATES, *heads[1:]), np.float32)
    pool[[0, -1]] = np.nan
    return pool


def take(inputs, index):
    return DeltaInputs(*(x[index] for x in inputs))


def reference(inputs, pool=None, source=NO_STATE):
    """Returns the output of each of one sequence's tokens, and the state after each."""
    _, value_heads, value_size = inputs.values.shape
    _, key_heads, key_size = inputs.keys.shape
    key_head = np.arange(value_heads) // (value_heads // key_heads)
    state = np.zeros((value_heads, key_size, value_size)) if source == NO_STATE else pool[source]
    outputs, states = [], []
    for query, key, value, log_decay, beta in zip(*map(np.float64, inputs), strict=True):
        state = np.exp(log_decay)[:, None, None] * state
        error = value - np.einsum("hkv,hk->hv", state, key[key_head])
        state = state + np.einsum("h,hk,hv->hkv", beta, key[key_head], error)
        outputs.append(np.einsum("hkv,hk->hv", state, query[key_head]))
        states.append(state)
    return np.array(outputs), np.array(states)


def check_decode(heads, backend, tokens=3):
    none = NO_STATE
    rows = [
        (1, [1, 2, 3]),  # in place, with a state for each draft
        (none, [none, none, none]),  # padding
        (4, [5, none, 6]),
        (4, [none, none, none]),  # It shares its source, and stores nothing.
        (none, [7, 8, none]),
    ]
    sources = np.int32([source for source, _ in rows])
    destinations = np.int32([slots[:tokens] for _, slots in rows])
    inputs, pool = make_inputs(heads, len(rows), tokens), make_pool(heads)
    inputs.values[1] = np.nan
    decode = jax.jit(partial(delta_decode, backend=backend))
    output, found_pool = map(np.asarray, decode(inputs, pool, sources, destinations))

    expected_pool = pool.copy()
    for row in (0, 2, 3, 4):
        expected, states = reference(take(inputs, row), pool, sources[row])
        assert_close(output[row], expected)
        is_stored = destinations[row] != NO_STATE
        expected_pool[destinations[row, is_stored]] = states[is_stored]
    assert_close(found_pool, expected_pool)


def check_prefill(heads, backend, lengths=(1, 70, 0, 3, 20, 1, 64), batch_invariant=False):
    """Row 2 is padding that names real states. Row 4 is NaN, and so are the tokens of no row."""
    sources = np.int32([1, 2, 3, NO_STATE, 5, 7, 7])
    destinations = np.int32([1, 2, 9, 4, 6, NO_STATE, 8])
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    inputs, pool = make_inputs(heads, starts[-1] + 5), make_pool(heads)
    for x in inputs:
        x[starts[4] : starts[5]] = x[starts[-1] :] = np.nan
    prefill = jax.jit(partial(delta_prefill, backend=backend, batch_invariant=batch_invariant))
    output, found_pool = map(np.asarray, prefill(inputs, pool, starts, sources, destinations))

    expected_pool = pool.copy()
    for row in np.flatnonzero(lengths):
        tokens = slice(starts[row], starts[row + 1])
        expected, states = reference(take(inputs, tokens), pool, sources[row])
        assert_close(output[tokens], expected)
        if destinations[row] != NO_STATE:
            expected_pool[destinations[row]] = states[-1]
    assert_close(found_pool, expected_pool)


def check_invariance(heads, backend):
    """One prompt in company has the bits of a shorter one alone, then a decode, then drafts."""
    prefill, decode = (
        jax.jit(
            partial(x, backend=backend, batch_invariant=True), compiler_options=INVARIANT_ON_CPU
        )
        for x in (delta_prefill, delta_decode)
    )
    inputs, pool = make_inputs(heads, 23), make_pool(heads)
    slots = np.int32([1, 2, 3])
    whole, whole_pool = map(
        np.asarray, prefill(inputs, pool, np.int32([0, 2, 22, 23]), slots, slots)
    )

    slot = np.int32([2])
    first, pool = prefill(take(inputs, np.s_[2:19]), pool, np.int32([0, 17]), slot, slot)
    second, pool = decode(take(inputs, np.array([[19]])), pool, slot, slot[None])
    with_drafts = take(inputs, np.array([[0, 1], [20, 21]]))
    third, pool = decode(with_drafts, pool, np.int32([1, 2]), np.int32([[1, 4], [2, 5]]))
    np.testing.assert_array_equal(np.concatenate([first, second[0], third[1]]), whole[2:22])
    np.testing.assert_array_equal(pool[5], whole_pool[2])
