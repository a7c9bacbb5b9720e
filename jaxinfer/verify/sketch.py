"""Shrinks a layer's output to a few numbers a token, so that all layers are cheap to compare."""

from typing import Any

import jax.numpy as jnp
import numpy as np

SKETCH_SIZE = 32


def sketch(x: Any) -> Any:
    """Projects NumPy or JAX rows by a fixed random matrix, which roughly keeps their distances."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), (x.shape[-1], SKETCH_SIZE))
    return x @ signs if isinstance(x, np.ndarray) else jnp.dot(x, signs, precision="highest")
