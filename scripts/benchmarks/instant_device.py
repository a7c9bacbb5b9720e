"""An engine with a GPU's shapes, whose device takes no time and counts what it is asked to do.

The scheduler, the runner and the requests are real. Each program is traced for the shapes of its
results, and then replaced by arrays that are ready at once.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np

from jaxinfer import LLM
from jaxinfer.runner.programs import Program
from jaxinfer.runner.shapes import StepShapes

# The smallest decoder, so that the pool can have a real one's pages.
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
    """The host can get at its values only by a download, which is counted."""

    def __init__(self, values: np.ndarray, like: Any, counts: Counter[str]) -> None:
        self.shape, self.dtype, self.sharding = like.shape, like.dtype, like.sharding
        self._values, self._counts = values, counts

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        self._counts["downloads"] += 1
        return self._values

    def copy_to_host_async(self) -> None:
        """It begins the download that `__array__` counts."""


def instant_llm(model: str, pool_tokens: int, max_length: int, **settings: Any) -> LLM:
    """Its steps must run inside `instant_device`."""
    from_config = StepShapes.from_config
    with mock.patch.object(
        StepShapes, "from_config", lambda *given: from_config(*given[:2], False)
    ):
        return LLM(
            model,
            load_format="dummy",
            hf_overrides=TINY_SHAPE | {"max_position_embeddings": max_length},
            kv_cache_memory_bytes=TINY_TOKEN_BYTES * pool_tokens,
            **settings,
        )


@contextmanager
def instant_device() -> Iterator[Counter[str]]:
    """Yields the counts of programs, uploads and downloads."""
    counts: Counter[str] = Counter()
    results: dict[Program, Iterator[Any]] = {}

    def run(program: Program, *arguments: Any) -> Any:
        if program not in results:
            shapes = program.lower(*arguments).out_info
            results[program] = _results(program, shapes, counts)
        counts["programs"] += 1
        counts["uploads"] += sum(isinstance(x, np.ndarray | np.generic) for x in arguments)
        return next(results[program])

    with mock.patch.object(Program, "__call__", run):
        yield counts


def _results(program: Program, shapes: Any, counts: Counter[str]) -> Iterator[Any]:
    """Ones everywhere, which reads as finite, but for the sampler's random tokens."""
    sharding = program._replicated

    def on_device(like: Any, values: np.ndarray | None = None) -> DeviceArray:
        values = np.broadcast_to(np.ones((), like.dtype), like.shape) if values is None else values
        placed = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
        return DeviceArray(values, placed, counts)

    ones = jax.tree.map(on_device, shapes)
    if program.name != "sample":
        return itertools.repeat(ones)
    scores = np.ones((64, *shapes[2].shape), np.int32)
    scores[:, 0] = np.random.default_rng(0).integers(*SAMPLED_IDS, scores[:, 0].shape)
    return itertools.cycle([(*ones[:2], own) for own in map(partial(on_device, shapes[2]), scores)])
