"""A few numbers that stand for a layer's output, so that every layer can be compared cheaply."""

from typing import Any

import jax.numpy as jnp
import numpy as np

SKETCH_SIZE = 32


def sketch(x: Any) -> Any:
    """A fixed random projection of NumPy's or JAX's rows, which roughly keeps their distances."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), (x.shape[-1], SKETCH_SIZE))
    return x @ signs if isinstance(x, np.ndarray) else jnp.dot(x, signs, precision="highest")
