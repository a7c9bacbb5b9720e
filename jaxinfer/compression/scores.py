"""The published ways to score keys. The highest scores are kept, beside the sinks and window."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxinfer.compression.head import CachedHead
from jaxinfer.config.kv_cache import KVCompression
from jaxinfer.scoring.user_code import import_code, is_code, located
from jaxinfer.utils.errors import brief, first_line
from pallas_kernels import AttentionOptions

Scores = Float[Array, " capacity"]
KeyScorer = Callable[[CachedHead], Scores]


def snapkv(head: CachedHead, kernel: int) -> Scores:
    """The attention that the window's queries give each earlier key, smoothed along the keys."""
    window = head.queries.shape[1]
    attention = head.attention().mean(axis=(0, 1))
    before_window = jnp.where(head.places < head.length - window, attention, 0)
    return lax.reduce_window(before_window, 0.0, lax.add, (kernel,), (1,), "SAME")


def streaming_llm(head: CachedHead) -> Scores:
    return head.places


def make_key_scorer(settings: KVCompression) -> KeyScorer:
    """PyramidKV scores as SnapKV does, and differs only in its budgets."""
    method = settings.method
    if is_code(method):
        return import_code(located(method, [Path.cwd()]))
    if callable(method):
        return method
    if method == "streaming_llm":
        return streaming_llm
    return partial(snapkv, kernel=settings.kernel or 1)


def check_key_scorer(scorer: KeyScorer, capacity: int, queries_shape: tuple[int, int, int]) -> None:
    """Traces a scoring function, so that a user's mistakes show before weights load."""
    head_size = queries_shape[2]

    def trace() -> Array:
        keys = jnp.zeros((capacity, head_size))
        zero = jnp.int32(0)
        options = AttentionOptions(head_size**-0.5)
        return scorer(CachedHead(keys, keys, jnp.zeros(queries_shape), zero, zero, zero, options))

    try:
        result = jax.eval_shape(trace)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"kv_compression: method(head) failed ({type(error).__name__}); the head's fields are "
            "traced, so use jax.numpy in place of NumPy, and jnp.where in place of `if`"
        ) from error
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(
            f"kv_compression: method(head) failed ({type(error).__name__}: {first_line(error)})"
        ) from error
    if getattr(result, "shape", None) != (capacity,):
        found = f"the shape {list(result.shape)}" if hasattr(result, "shape") else brief(result)
        raise ValueError(
            f"kv_compression: method(head) should return a score for each of head.keys' {capacity} "
            f"rows, and returned {found}"
        )
