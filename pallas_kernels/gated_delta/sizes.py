"""The sizes of state that the kernel takes."""

import jax.numpy as jnp

from pallas_kernels.options import why_no_kernels_for

BLOCK_COLUMNS = 64  # the columns of a state that one thread block takes
SLAB_KEYS = 8  # the keys that a warp's lanes hold side by side
MAX_KEY_SIZE = 128  # More would not fit in registers.


def why_no_delta_kernel(key_size: int, value_size: int) -> str | None:
    """Return why the kernel cannot take states of this size, or None if it can."""
    # The states are float32 whatever the model's dtype, so only JAX's version matters here.
    if too_old := why_no_kernels_for(jnp.bfloat16):
        return too_old
    if key_size % SLAB_KEYS or key_size > MAX_KEY_SIZE or value_size % BLOCK_COLUMNS:
        return (
            f"the gated delta kernel takes keys of a multiple of {SLAB_KEYS} up to {MAX_KEY_SIZE} "
            f"and values of a multiple of {BLOCK_COLUMNS}, not {key_size} and {value_size}"
        )
    return None
