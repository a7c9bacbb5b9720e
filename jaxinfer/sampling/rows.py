"""Running a function of one row of logits over a batch, in the way that suits the device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels import for_cpu


def by_row(function: Callable[..., Any], *arrays: Any) -> Any:
    """Map `function` over the leading axis of `arrays`.

    A CPU loops over the rows, which keeps each in its cache. A GPU takes them together with `vmap`.
    """
    if for_cpu():
        return lax.map(lambda row: function(*row), arrays)
    return jax.vmap(function)(*arrays)


def select(condition: Array, if_true: Callable[[], Array], if_false: Callable[[], Array]) -> Array:
    """Choose between two branches inside `by_row`.

    A CPU runs only the row's own branch. A GPU runs both, since a conditional waits for the host.
    """
    if for_cpu():
        return lax.cond(condition, if_true, if_false)
    return jnp.where(condition, if_true(), if_false())
