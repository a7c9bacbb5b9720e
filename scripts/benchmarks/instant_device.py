"""An engine with a GPU's shapes, whose device takes no time and counts what it is asked to do.

The scheduler, the runner and the requests are real. Each program is traced for the shapes of its
results, and then replaced by arrays that are ready at once.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax
import numpy as np

from jaxinfer import LLM
from jaxinfer.runner.programs import Program
from jaxinfer.runner.shapes import StepShapes

# The decoder is tiny, so that the KV cache can have as many pages as a real model's.
TINY_SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 2,
}
TINY_TOKEN_BYTES = 8
SAMPLED_IDS = (100, 20_000)


class DeviceArray:
    """Stands in for a `jax.Array`, and counts each time that the host reads its values."""

    def __init__(self, values: np.ndarray, like: Any, counts: Counter[str]) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.sharding = like.sharding
        self._values = values
        self._counts = counts

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        self._counts["downloads"] += 1
        return self._values

    def copy_to_host_async(self) -> None:
        """Does nothing, since `__array__` counts the download."""


def instant_llm(model: str, pool_tokens: int, max_length: int, **settings: Any) -> LLM:
    """Returns a tiny model with a GPU's buckets. Its steps must run inside `instant_device`."""
    from_config = StepShapes.from_config

    def shapes_on_gpu(config: Any, max_length: int, on_cpu: bool) -> StepShapes:
        return from_config(config, max_length, on_cpu=False)

    with mock.patch.object(StepShapes, "from_config", shapes_on_gpu):
        return LLM(
            model,
            load_format="dummy",
            hf_overrides=TINY_SHAPE | {"max_position_embeddings": max_length},
            kv_cache_memory_bytes=TINY_TOKEN_BYTES * pool_tokens,
            **settings,
        )


@contextmanager
def instant_device() -> Iterator[Counter[str]]:
    """Replaces every compiled program, and yields the counts of programs, uploads and downloads."""
    counts: Counter[str] = Counter()
    results: dict[Program, Iterator[Any]] = {}

    def run(program: Program, *arguments: Any) -> Any:
        if program not in results:
            shapes = program.lower(*arguments).out_info
            results[program] = _fake_outputs(program, shapes, counts)
        counts["programs"] += 1
        counts["uploads"] += sum(isinstance(x, np.ndarray | np.generic) for x in arguments)
        return next(results[program])

    with mock.patch.object(Program, "__call__", run):
        yield counts


def _fake_outputs(program: Program, shapes: Any, counts: Counter[str]) -> Iterator[Any]:
    """Yields a program's outputs: ones, which read as finite, and the sampler's random tokens."""
    sharding = program._replicated

    def on_device(like: Any, values: np.ndarray | None = None) -> DeviceArray:
        values = np.broadcast_to(np.ones((), like.dtype), like.shape) if values is None else values
        placed = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
        return DeviceArray(values, placed, counts)

    ones = jax.tree.map(on_device, shapes)
    if program.name != "sample":
        return itertools.repeat(ones)
    state, logits, _ = ones
    like = shapes[2]
    scores_by_step = np.ones((64, *like.shape), np.int32)
    token_ids = scores_by_step[:, 0]
    token_ids[:] = np.random.default_rng(0).integers(*SAMPLED_IDS, token_ids.shape)
    return itertools.cycle([(state, logits, on_device(like, scores)) for scores in scores_by_step])
