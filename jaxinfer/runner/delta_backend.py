"""Choosing between the Pallas kernel and the XLA version of the gated delta rule."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.attention_backend import fault_against_xla
from jaxinfer.utils.errors import first_line
from pallas_kernels import (
    NO_STATE,
    Backend,
    DeltaInputs,
    delta_decode,
    delta_prefill,
    why_no_delta_kernel,
)

logger = logging.getLogger(__name__)

# The tolerance is made for 16-bit results near 1. Values this large make it one for float32.
MAGNITUDE = 100
TOKENS = 3
# One row is updated in place, one forks from another state, one is new, and the last is padding.
SOURCES = np.array([1, 2, NO_STATE, NO_STATE])
DESTINATIONS = np.array([[1, 3, 4], [NO_STATE, NO_STATE, 5], [NO_STATE, 6, 7], [NO_STATE] * TOKENS])
LIVE_ROWS = 3
NUM_STATES = 9


def choose_delta_backend(
    attention: Backend, spec: ModelSpec, device: Any, deterministic: bool
) -> Backend:
    """The kernel runs wherever attention's do, unless it fails its own check."""
    if attention != "mosaic":
        return attention
    for cache in set(spec.recurrent_caches):
        sizes = cache.key_size, cache.value_size
        obstacle = why_no_delta_kernel(*sizes) or delta_fault(
            cache.num_key_heads, cache.num_value_heads, *sizes, "mosaic", device, deterministic
        )
        if obstacle:
            logger.warning("recurrent layers run on XLA, not on the Pallas kernel: %s", obstacle)
            return "xla"
    return "mosaic"


def delta_fault(
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
    backend: Backend,
    device: Any,
    deterministic: bool,
) -> str | None:
    """Runs the kernel on random input, and says how it differs from XLA, if it does.

    For a deterministic engine it also compares the bits of prefill and decode. Sizes that the
    kernel does not take have no fault, since they run on XLA.
    """
    if why_no_delta_kernel(key_size, value_size):
        return None
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, DESTINATIONS.shape, key_heads, value_heads, key_size, value_size)
    inputs = inputs._replace(values=MAGNITUDE * inputs.values)
    shape = NUM_STATES, value_heads, key_size, value_size
    states = MAGNITUDE * rng.standard_normal(shape, np.float32)
    states[[0, -1]] = np.nan  # A kernel that took NO_STATE for an index would read one of these.
    arguments = jax.device_put((inputs, states), device)

    @functools.partial(jax.jit, static_argnames="backend")
    def decode(inputs: DeltaInputs, states: jax.Array, backend: Backend) -> jax.Array:
        rows = jnp.asarray(SOURCES), jnp.asarray(DESTINATIONS)
        output, states = delta_decode(inputs, states, *rows, backend)
        return jnp.append(output[:LIVE_ROWS], states[1:-1])

    if fault := fault_against_xla(decode, arguments, backend):
        return f"the gated delta kernel {fault}"
    return _invariance_fault(arguments, backend) if deterministic else None


def random_inputs(
    rng: np.random.Generator,
    tokens: tuple[int, ...],
    key_heads: int,
    value_heads: int,
    key_size: int,
    value_size: int,
) -> DeltaInputs:
    """Returns inputs with `tokens` as their leading axes, whose decays are weak and strong."""

    def unit_vectors() -> np.ndarray:
        vectors = rng.standard_normal((*tokens, key_heads, key_size))
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    values = rng.standard_normal((*tokens, value_heads, value_size))
    log_decay = -rng.lognormal(-4, 2, (*tokens, value_heads))
    beta = rng.random((*tokens, value_heads))
    arrays: list[Any] = [unit_vectors(), unit_vectors(), values, log_decay, beta]
    return DeltaInputs(*(array.astype(np.float32) for array in arrays))


def _invariance_fault(arguments: tuple[DeltaInputs, jax.Array], backend: Backend) -> str | None:
    """Compares the first row's tokens as one prefill with the same tokens decoded one by one."""
    slot = SOURCES[:1]
    settings: dict[str, Any] = {"backend": backend, "batch_invariant": True}
    prefill = jax.jit(functools.partial(delta_prefill, **settings))
    decode = jax.jit(functools.partial(delta_decode, **settings))
    inputs, states = arguments
    try:
        row = DeltaInputs(*(x[0] for x in inputs))
        output, prefilled = prefill(row, states, np.array([0, TOKENS]), slot, slot)
        decoded = []
        for token in range(TOKENS):
            step = DeltaInputs(*(x[None, None, token] for x in row))
            step_output, states = decode(step, states, slot, slot[None])
            decoded.append(step_output[0, 0])
        is_equal = np.array_equal(output, decoded) and np.array_equal(prefilled[slot], states[slot])
    except Exception as error:  # The compiler and the driver raise many kinds.
        return f"the batch-invariant gated delta kernel failed: {first_line(error)}"
    return None if is_equal else "the gated delta kernel gives other bits in decode than in prefill"
