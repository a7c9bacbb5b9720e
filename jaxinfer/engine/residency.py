"""What an engine has on its devices: swapping weights in, and lending the memory to a trainer."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxinfer.checkpoint.checkpoint import CheckpointChanged
from jaxinfer.checkpoint.sources import WeightSources, tensors_by_name
from jaxinfer.model.weights import Weights, has_outputs_first
from jaxinfer.runner.arrays import zeros
from jaxinfer.runner.replica_copy import ReplicaLoader
from jaxinfer.runner.runner import Runner

WEIGHTS = "weights"
KV_CACHE = "kv_cache"
TAGS = (WEIGHTS, KV_CACHE)
# It reads the checkpoint again, for a mesh and a layout.
Reload = Callable[[jax.sharding.Mesh, bool], tuple[Any, Weights]]


@dataclass(frozen=True)
class _Asleep:
    """An array that has left the devices. Without shards, its values are gone."""

    like: jax.ShapeDtypeStruct
    shards: dict[Any, np.ndarray] | None  # By device.

    @classmethod
    def of(cls, array: "jax.Array | _Asleep", keeps_values: bool) -> "_Asleep":
        if isinstance(array, _Asleep):
            return array if keeps_values else cls(array.like, None)
        like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        shards = None
        if keeps_values:
            shards = {shard.device: np.array(shard.data) for shard in array.addressable_shards}
        return cls(like, shards)

    def wake(self) -> jax.Array:
        like = self.like
        if self.shards is None:
            return zeros(like)
        placed = [jax.device_put(shard, device) for device, shard in self.shards.items()]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, placed)


class Residency:
    """Its caller holds the engine's lock, and no request is running."""

    def __init__(self, runners: Mapping[int, Runner]) -> None:
        self._runners = runners
        self.asleep: set[str] = set()
        self._is_updated = False  # Whether the checkpoint has other weights than the engine had.
        self._is_dropped = False
        self._lost: set[str] = set()  # These weights have no values.
        self._interrupted: set[str] = set()  # These may have their old values or their new ones.

    def require_ready(self) -> None:
        if self.asleep:
            raise ValueError(
                f"the engine is asleep ({', '.join(sorted(self.asleep))}); call wake_up"
            )
        if self._interrupted:
            raise RuntimeError("update_weights was interrupted; call it again")
        if self._lost:
            raise ValueError(
                "sleep(level=2) dropped weights that were updated, or whose files have changed, "
                f"and {len(self._lost)} are still missing, such as {min(self._lost)}; give each "
                "whole to update_weights"
            )

    def sleep(self, keeps_weights: bool) -> None:
        self.asleep.update(TAGS)
        self._is_dropped |= not keeps_weights
        for runner in self._runners.values():
            runner.release()
            _replace_each(runner, lambda _, array: _Asleep.of(array, keeps_weights))

    def wake_up(self, tags: Collection[str], reload: Reload) -> None:
        if WEIGHTS in tags and WEIGHTS in self.asleep:
            self._wake_weights(reload)
            self.asleep.remove(WEIGHTS)
        if KV_CACHE in tags and KV_CACHE in self.asleep:
            for runner in self._runners.values():
                runner.reset()
            self.asleep.remove(KV_CACHE)

    def replace_weights(self, sources: WeightSources) -> None:
        """One array at a time, since the pool leaves no room for a second copy of the model."""
        assert WEIGHTS not in self.asleep
        self._is_updated = True
        self._interrupted.update(sources.by_name)
        for runner in self._runners.values():
            _swap_in(runner, sources)
        self._interrupted.difference_update(sources.by_name)
        self._lost -= sources.whole_names

    def _wake_weights(self, reload: Reload) -> None:
        layouts = {own.mesh: has_outputs_first(own.weights) for own in self._runners.values()}
        loader = ReplicaLoader(lambda mesh: reload(mesh, layouts[mesh]))
        for runner in self._runners.values():
            if self._is_dropped and not self._is_updated:
                with suppress(CheckpointChanged):
                    runner.set_weights(loader.load(runner.mesh)[1])
                    continue
            _replace_each(runner, lambda _, own: own.wake() if isinstance(own, _Asleep) else own)
            if self._is_dropped:
                self._lost = set(tensors_by_name(runner.spec))
        self._is_dropped = False


def _swap_in(runner: Runner, sources: WeightSources) -> None:
    tensors = list(tensors_by_name(runner.spec, has_outputs_first(runner.weights)).items())

    def replace(index: int, old: jax.Array) -> jax.Array:
        name, tensor = tensors[index]
        return sources.replace(name, tensor, runner.mesh, old) if name in sources.by_name else old

    _replace_each(runner, replace)


def _replace_each(runner: Runner, replace: Callable[[int, Any], Any]) -> None:
    """Frees each old array before the next is made. An interruption loses none."""
    arrays, structure = jax.tree.flatten(runner.weights)
    try:
        for index, old in enumerate(arrays):
            arrays[index] = replace(index, old)
            if isinstance(old, jax.Array) and arrays[index] is not old:
                old.delete()
    finally:
        runner.set_weights(jax.tree.unflatten(structure, arrays))
