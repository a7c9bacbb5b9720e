"""Whether a model fits the host. A CPU's allocations do not fail: the system kills the process
later, without a word."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import describe_weights

GIB = 1 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    """The machine's, or less in a container."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    return memory


def count_weights(tensors: Any) -> int:
    return sum(math.prod(tensor.shape) for tensor in jax.tree.leaves(tensors))


def require_host_memory(
    spec: ModelSpec, is_quantized: bool, pool_bytes: int, copies: float
) -> None:
    weights = describe_weights(spec)
    itemsize = jnp.dtype(spec.dtype).itemsize
    in_layers = count_weights(weights.layers)
    in_all = count_weights(weights)
    held = in_layers * (0.5 if is_quantized else itemsize) + (in_all - in_layers) * itemsize
    if (needed := copies * (held + pool_bytes)) > host_memory():
        raise ValueError(
            f"the weights and the KV pool need at least {needed / GIB:.1f} GiB, and this machine "
            f"allows {host_memory() / GIB:.1f} GiB; choose a smaller model, dtype='bfloat16', "
            "quantization='int4' or a lower kv_cache_memory_bytes"
        )
