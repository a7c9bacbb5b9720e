"""Several LoRA adapters in one step, with no gather of their matrices.

Each linear layer has a table with a few slots, whose low-rank axes lie side by side. A token is
multiplied by every slot's A, all results but its own slot's are set to zero, and the rest is
multiplied by every slot's B. So the work is two plain matmuls, whichever adapters the tokens use.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxinfer.model.linear import project
from jaxinfer.model.matmul import matmul_by_head
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Leaf, Linear, Tensor, Weights, describe_linear
from pallas_kernels import for_cpu

SLOT_AXIS = "lora"
# Tensor cores sum sixteen terms at once, so every slot then rounds as the others do.
RANK_MULTIPLE = 16
# On a CPU, choosing among so many rows is faster than XLA's gather.
MOST_SLOTS_TO_SELECT = 8


@struct.dataclass
class LoraTable:
    """Each array has `SLOT_AXIS`, and an empty slot is all zeros. See `LinearUpdate`."""

    shrink: Linear  # From the inputs to [slots, parts, rank], flattened.
    expand: Linear  # From [slots, rank], flattened, to the outputs.
    gain: Leaf  # [slots, *outputs]
    bias: Leaf


@struct.dataclass
class LoraTables:
    by_layer: Mapping[str, LoraTable]  # The keys are paths such as "layers.0.attention.qkv".
    # A fused layer's parts, such as the queries, keys and values, each have an A of their own.
    part_of_output: Mapping[str, Int[Array, "*outputs"]]
    embeddings: tuple[Array, ...]  # Whole tables. Unused places repeat the model's, at no cost.


def describe_table(
    weight: Tensor, num_parts: int, num_slots: int, rank: int, outputs_first: bool
) -> LoraTable:
    inputs = {axis: weight.sizes[axis] for axis in weight.input_axes}
    outputs = {axis: weight.sizes[axis] for axis in weight.output_axes}
    heads = weight.heads
    vector = Tensor(
        (SLOT_AXIS, *outputs), (num_slots, *outputs.values()), (), heads, dtype="float32"
    )
    ranks = num_slots * rank
    return LoraTable(
        shrink=describe_linear(inputs, {SLOT_AXIS: num_parts * ranks}, outputs_first, heads=heads),
        expand=describe_linear({SLOT_AXIS: ranks}, outputs, outputs_first, heads=heads),
        gain=vector,
        bias=vector,
    )


def with_adapters(weights: Weights, tables: LoraTables, slots: Int[Array, " tokens"]) -> Weights:
    """The weights for one step. A token whose slot is past the last gets the base model."""

    def attach(path: jax.tree_util.KeyPath, node: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name not in tables.by_layer:
            return node
        table = tables.by_layer[name]
        adapter = _TokenAdapters(table, tables.part_of_output[name], slots)
        bias = _by_token(table.bias, slots)
        return replace(node, adapter=adapter, bias=bias if node.bias is None else bias + node.bias)

    return jax.tree.map_with_path(attach, weights, is_leaf=lambda node: isinstance(node, Linear))


def embed(
    embedding: Array,
    tables: LoraTables,
    token_ids: Int[Array, " tokens"],
    places: Int[Array, " tokens"],
) -> Float[Array, "tokens hidden"]:
    """Looks each token up in the table at its place, or in the model's if there is none."""
    rows = embedding[token_ids]
    for place, table in enumerate(tables.embeddings):
        rows = jnp.where(places[:, None] == place, table[token_ids], rows)
    return rows


@struct.dataclass
class _TokenAdapters:
    """A `LinearAdapter` that gives each token its own slot's update."""

    table: LoraTable
    part_of_output: Int[Array, "*outputs"]
    slots: Int[Array, " tokens"]

    @jax.named_scope("lora")
    def apply(self, spec: ModelSpec, mesh: Mesh, x: Array, y: Array) -> Array:
        table = self.table
        num_slots = len(table.gain)
        rank = _num_inputs(table.expand) // num_slots
        low = project(spec, mesh, table.shrink, x).reshape(len(x), num_slots, -1, rank)
        is_own = self.slots[:, None] == jnp.arange(num_slots)
        low = jnp.where(is_own[:, :, None, None], low, 0).transpose(2, 0, 1, 3)
        update = self._expand(spec, mesh, low.reshape(len(low), len(x), -1))
        return (y + update) * (1 + _by_token(table.gain, self.slots))

    def _expand(
        self, spec: ModelSpec, mesh: Mesh, low: Float[Array, "parts tokens ranks"]
    ) -> Array:
        """Each output takes only its own part's ranks, which costs a copy of B or of the result."""
        expand = self.table.expand
        num_parts, num_tokens, num_ranks = low.shape
        if expand.outputs_first and expand.output_axes[0] == "gate_up" and num_parts == 2:
            # Here the parts lie along an axis of B, so neither copy is needed.
            return matmul_by_head(spec, "tpr,por->tpo", low.swapaxes(0, 1), expand.weight)
        is_part = [self.part_of_output == part for part in range(num_parts)]
        if num_tokens > num_ranks and not (
            for_cpu() or spec.batch_invariant or expand.outputs_first
        ):
            blocks = jnp.concatenate([jnp.where(mask, expand.weight, 0) for mask in is_part])
            return project(spec, mesh, replace(expand, weight=blocks), jnp.concatenate(low, axis=1))
        by_part = jnp.split(project(spec, mesh, expand, low.reshape(-1, num_ranks)), num_parts)
        update = by_part[0]
        for mask, own in zip(is_part[1:], by_part[1:], strict=True):
            update = jnp.where(mask, own, update)
        return update


def _by_token(by_slot: Array, slots: Int[Array, " tokens"]) -> Array:
    if not for_cpu() or len(by_slot) > MOST_SLOTS_TO_SELECT:
        return by_slot.at[slots].get(mode="fill", fill_value=0)
    slots = slots.reshape(-1, *[1] * (by_slot.ndim - 1))
    rows = jnp.zeros((), by_slot.dtype)
    for slot, row in enumerate(by_slot):
        rows = jnp.where(slots == slot, row, rows)
    return rows


def _num_inputs(linear: Linear) -> int:
    return linear.weight.shape[-1 if linear.outputs_first else 0]
