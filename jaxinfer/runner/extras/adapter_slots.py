"""The adapters that are on the devices. One is loaded when a batch needs it, in place of the one
that has been unused for longest. Steps run in order, so those in flight still see the old one."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxinfer.checkpoint.adapters.adapter import Adapter, LinearUpdate
from jaxinfer.checkpoint.adapters.targets import Target
from jaxinfer.model.lora import RANK_MULTIPLE, SLOT_AXIS, LoraTable, LoraTables, describe_table
from jaxinfer.model.sharding import describe_spread, sharding, spread
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, describe_weights
from jaxinfer.runner.arrays import bytes_per_device, upload, zeros
from jaxinfer.runner.programs import Call, Compiler, named
from jaxinfer.utils.rounding import round_up

Tables = dict[str, LoraTable]


@dataclass(frozen=True)
class AdapterSource:
    """What an engine's runners need to know of its adapters."""

    targets: Mapping[str, Target]
    max_rank: int
    by_digest: Mapping[str, Adapter]  # It has each adapter for as long as a request uses it.


class _Embeddings(NamedTuple):
    embedding: Array | None
    head: Array | None


class AdapterSlots:
    def __init__(
        self,
        compiler: Compiler,
        spec: ModelSpec,
        source: AdapterSource,
        num_slots: int,
        num_with_embeddings: int,
        outputs_first: bool,
    ) -> None:
        self.num_slots = num_slots
        self._num_with_embeddings = num_with_embeddings
        self._mesh = compiler.mesh
        self._spec = spec
        self._source = source
        self._embedding: Tensor = describe_weights(spec).embedding
        self._rank = round_up(source.max_rank, RANK_MULTIPLE)

        def describe(count: int) -> Tables:
            return {
                name: describe_table(own.weight, own.num_parts, count, self._rank, outputs_first)
                for name, own in source.targets.items()
            }

        self._one_slot = describe(1)
        self.shapes: Tables = jax.tree.map(self._describe_array, describe(num_slots))
        self._write = compiler.program(
            named("load_adapter", _write_slot, self._one_slot),
            donate=(0,),
            outputs=jax.tree.map(lambda array: array.sharding, self.shapes),
        )
        self.release()

    def release(self) -> None:
        """Frees the devices' memory, until an adapter is next used."""
        self._tables: Tables | None = None
        # By digest, with the one that was used last at the end.
        self._slots: OrderedDict[str, int] = OrderedDict()
        self._embeddings: OrderedDict[str, _Embeddings] = OrderedDict()

    @property
    def device_bytes(self) -> int:
        table = self._describe_array(self._embedding)
        whole_tables = 2 * self._num_with_embeddings * bytes_per_device(table)
        return bytes_per_device(self.shapes) + whole_tables

    def load(self, digests: Iterable[str]) -> None:
        """Afterwards all of these have a slot. The scheduler has seen to it that they fit."""
        wanted = list(dict.fromkeys(digests))
        for held in (self._slots, self._embeddings):
            for digest in held.keys() & wanted:
                held.move_to_end(digest)
        for digest in wanted:
            adapter = self._source.by_digest[digest]
            if digest not in self._slots:
                free = set(range(self.num_slots)).difference(self._slots.values())
                slot = min(free) if free else self._slots.popitem(last=False)[1]
                self._store(adapter.linears, [slot])
                self._slots[digest] = slot
            if adapter.has_embeddings and digest not in self._embeddings:
                if len(self._embeddings) == self._num_with_embeddings:
                    self._embeddings.popitem(last=False)
                self._embeddings[digest] = _Embeddings(
                    self._upload_table(adapter.embedding), self._upload_table(adapter.head)
                )

    def fill_at_random(self) -> None:
        """Puts one made-up adapter into every slot, for the probe of a deterministic engine."""
        rng = np.random.default_rng(0)

        def draw(*shape: int) -> np.ndarray:
            return 0.1 * rng.standard_normal(shape, np.float32) / math.sqrt(shape[-1])

        linears = {}
        for name, target in self._source.targets.items():
            size = len(target.part_of_output)
            a = draw(target.num_parts, self._rank, target.num_inputs)
            linears[name] = LinearUpdate(a, draw(size, self._rank), draw(size), draw(size))
        self._slots.clear()
        self._store(linears, range(self.num_slots))

    def places_of(self, digest: str | None) -> tuple[int, int]:
        """A loaded adapter's slot, and its place among the embeddings. None is past both ends."""
        if digest is None:
            return self.num_slots, self._num_with_embeddings
        places = (n for n, own in enumerate(self._embeddings) if own == digest)
        return self._slots[digest], next(places, self._num_with_embeddings)

    def head_of(self, digest: str) -> Array | None:
        return self._embeddings[digest].head if digest in self._embeddings else None

    def tables(self, embedding: Array) -> LoraTables:
        """`embedding` is the model's."""
        whole = [own.embedding for own in self._embeddings.values()]
        whole += [None] * (self._num_with_embeddings - len(whole))
        embeddings = tuple(embedding if table is None else table for table in whole)
        return LoraTables(self._allocated(), self._part_of_output, embeddings)

    def describe_tables(self, embedding: Array) -> LoraTables:
        """Their shapes are enough to compile a step."""
        targets = self._source.targets
        parts = {name: self._describe_array(_outputs_of(own)) for name, own in targets.items()}
        return LoraTables(self.shapes, parts, (embedding,) * self._num_with_embeddings)

    def loading_call(self) -> Call:
        return self._write, (self.shapes, self._as_slot({}), np.int32(0))

    def _allocated(self) -> Tables:
        if self._tables is None:
            self._tables = zeros(self.shapes)
        return self._tables

    def _store(self, linears: Mapping[str, LinearUpdate], slots: Iterable[int]) -> None:
        arrays = self._as_slot(linears)
        for slot in slots:
            self._tables = self._write(self._allocated(), arrays, np.int32(slot))

    def _as_slot(self, linears: Mapping[str, LinearUpdate]) -> Tables:
        """Tables of one slot on the host. A layer that the adapter leaves alone has zeros."""
        tables = {}
        for name, table in self._one_slot.items():
            target = self._source.targets[name]
            num_outputs = len(target.part_of_output)
            a = np.zeros((target.num_parts, self._rank, target.num_inputs), np.float32)
            b = np.zeros((self._rank, num_outputs), np.float32)
            gain = bias = np.zeros(num_outputs, np.float32)
            if update := linears.get(name):
                rank = update.b.shape[1]
                a[:, :rank] = update.a
                b[:rank] = update.b.T
                gain, bias = update.gain, update.bias
            arrays = jax.tree.unflatten(jax.tree.structure(table), (a, b, gain, bias))
            tables[name] = jax.tree.map(self._laid_out, table, arrays)
        return tables

    def _laid_out(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        """Takes an array that has the slot's axis first."""
        position = tensor.axes.index(SLOT_AXIS)
        others = tensor.shape[:position] + tensor.shape[position + 1 :]
        array = np.moveaxis(array.reshape(-1, *others), 0, position)
        array = spread(array, tensor.axes, tensor.heads, self._mesh.shape)
        return array.astype(tensor.dtype or self._spec.dtype, order="C")

    @cached_property
    def _part_of_output(self) -> dict[str, Array]:
        targets = self._source.targets.items()
        return {name: self._upload(own.part_of_output, _outputs_of(own)) for name, own in targets}

    def _upload_table(self, table: np.ndarray | None) -> Array | None:
        return None if table is None else self._upload(table, self._embedding)

    def _upload(self, array: np.ndarray, tensor: Tensor) -> Array:
        array = array.reshape(tensor.shape).astype(tensor.dtype or self._spec.dtype, copy=False)
        array = spread(array, tensor.axes, tensor.heads, self._mesh.shape)
        return upload(array, sharding(self._mesh, *tensor.axes))

    def _describe_array(self, tensor: Tensor) -> Any:
        dtype = tensor.dtype or self._spec.dtype
        return describe_spread(tensor.axes, tensor.shape, tensor.heads, dtype, self._mesh)


def _outputs_of(target: Target) -> Tensor:
    """It describes an array with a small integer for each of the layer's outputs."""
    weight = target.weight
    shape = tuple(weight.sizes[axis] for axis in weight.output_axes)
    return Tensor(weight.output_axes, shape, heads=weight.heads, dtype="int8")


def _write_slot(described: Tables, tables: Tables, one_slot: Tables, slot: Array) -> Tables:
    def write(tensor: Tensor, table: Array, update: Array) -> Array:
        axis = tensor.axes.index(SLOT_AXIS)
        return lax.dynamic_update_slice_in_dim(table, update, slot * update.shape[axis], axis)

    return jax.tree.map(write, described, tables, one_slot)
