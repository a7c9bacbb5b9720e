"""Runs a row's logits through the user's Python functions, between two launches."""

import logging

import jax.numpy as jnp
import numpy as np

from jaxinfer.scheduler.batch import LogitsProcessors
from jaxinfer.utils.errors import brief, first_line

logger = logging.getLogger(__name__)


def run_processors(processors: LogitsProcessors, raw: np.ndarray) -> np.ndarray:
    """Raises a ValueError for whatever goes wrong, so that only the row's request fails."""
    prompt, output = processors.history
    logits = jnp.array(raw)
    for number, function in enumerate(processors.functions):
        try:
            result = function(list(prompt), list(output), logits)
            if getattr(result, "shape", None) != raw.shape:
                shape = getattr(result, "shape", None)
                found = brief(result) if shape is None else f"the shape {list(shape)}"
                raise ValueError(f"it returned {found}, and not {len(raw)} logits")
            logits = jnp.asarray(result, jnp.float32)
            edited = np.asarray(logits)
        except Exception as error:  # The user's code may raise anything.
            logger.warning("logits_processors[%d] failed", number, exc_info=True)
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ValueError(f"logits_processors[{number}] failed ({cause})") from error
        if np.isnan(edited).any():
            raise ValueError(f"logits_processors[{number}] returned NaN; ban a token with -inf")
    return edited
