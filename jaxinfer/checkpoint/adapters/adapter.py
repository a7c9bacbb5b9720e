"""Fits an adapter's modules to the model: fused as its weights are, with every scale applied."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.checkpoint.adapters.base_weights import BaseWeights
from jaxinfer.checkpoint.adapters.modules import LoraModule
from jaxinfer.checkpoint.adapters.targets import (
    Target,
    in_our_order,
    module_paths,
    parts_of_outputs,
)
from jaxinfer.checkpoint.parts import Parts, ways_to_store
from jaxinfer.checkpoint.transformers_layout import unused_names
from jaxinfer.model.sharding import INTERMEDIATE_AXES
from jaxinfer.model.weights import describe_weights


class LinearUpdate(NamedTuple):
    """A layer's output y becomes `(y + B A x) * (1 + gain) + bias`, with each part's own A."""

    a: np.ndarray  # [parts, rank, inputs]
    b: np.ndarray  # [outputs, rank]
    gain: np.ndarray  # [outputs]
    bias: np.ndarray  # [outputs]


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapted embedding or head is merged into a whole table, as `modules_to_save` gives one."""

    digest: str  # Equal adapters have equal digests, whatever their names.
    linears: Mapping[str, LinearUpdate]
    embedding: np.ndarray | None  # [vocab, hidden]
    head: np.ndarray | None
    base_names: frozenset[str]  # It was computed from these weights of the base model.

    @property
    def has_embeddings(self) -> bool:
        return self.embedding is not None or self.head is not None


def fit_adapter(
    modules: Mapping[str, LoraModule],
    targets: Mapping[str, Target],
    base: BaseWeights,
    max_rank: int,
) -> Adapter:
    unused = re.compile("|".join(unused_names(base.spec, base.family)))
    left = {path: module for path, module in modules.items() if not unused.match(f"{path}.")}
    base_names: set[str] = set()
    tables = _merge_tables(left, base, base_names)
    linears = {}
    for name, target in targets.items():
        way = next((way for way in target.ways if left.keys() & module_paths(way)), None)
        if way:
            parts = {path: left.pop(path, LoraModule()) for path in module_paths(way)}
            _check_parts(parts, way, target, max_rank)
            linears[name] = _fuse(list(parts.values()), way, target, f"{name}.weight", base)
            if any(part.magnitude is not None for part in parts.values()):
                base_names.add(f"{name}.weight")
    if left:
        raise _unsupported(*min(left.items()))

    dtype = np.dtype(base.spec.dtype)
    digest = hashlib.sha256()
    for path, array in jax.tree.leaves_with_path((linears, tables)):
        # Adapters share their matmuls, so one's infinity would turn the others' zeros into NaN.
        if not np.abs(array).max() <= float(jax.numpy.finfo(dtype).max):
            raise ValueError(f"its scaled weights are not finite in {dtype}")
        digest.update(repr((jax.tree_util.keystr(path), array.shape)).encode())
        digest.update(np.ascontiguousarray(array).data)
    embedding, head = (None if table is None else table.astype(dtype) for table in tables)
    return Adapter(digest.hexdigest(), linears, embedding, head, frozenset(base_names))


def _check_parts(
    parts: Mapping[str, LoraModule], way: Parts, target: Target, max_rank: int
) -> None:
    for (path, module), num_outputs in zip(parts.items(), way.num_rows, strict=True):
        if module.base is not None or module.whole is not None:
            raise _unsupported(path, module)
        _check_shape(path, module, target.num_inputs, num_outputs)
        if module.rank > max_rank:
            raise ValueError(f"{path} has the rank {module.rank}, and max_lora_rank is {max_rank}")


def _check_shape(path: str, module: LoraModule, num_inputs: int, num_outputs: int) -> None:
    if module.a is None or module.b is None:
        return
    if (module.a.shape[1], len(module.b)) != (num_inputs, num_outputs):
        raise ValueError(
            f"{path} maps {module.a.shape[1]} inputs to {len(module.b)} outputs, and this model's "
            f"maps {num_inputs} to {num_outputs}; was it trained on another base?"
        )


def _unsupported(path: str, module: LoraModule) -> ValueError:
    if module.a is None:
        return ValueError(
            f"it replaces {path}, and modules_to_save is supported only for the embedding and the "
            "head; merge the adapter with PEFT"
        )
    return ValueError(
        f"it adapts {path}, which this model lacks or cannot adapt (as with experts and "
        "kv_b_proj); if it was trained on this base, merge it with PEFT"
    )


def _fuse(
    parts: list[LoraModule], way: Parts, target: Target, name: str, base: BaseWeights
) -> LinearUpdate:
    rank = max(part.rank for part in parts)
    a = np.zeros((len(parts), rank, target.num_inputs), np.float32)
    # A row has one output's B, its bias, and its magnitude, which is NaN without DoRA.
    rows = [np.zeros((size, rank + 2), np.float32) for size in way.num_rows]
    for part, own_a, own_rows in zip(parts, a, rows, strict=True):
        own_rows[:, -1] = np.nan if part.magnitude is None else part.magnitude
        if part.a is not None and part.b is not None:
            own_a[: part.rank] = part.a
            own_rows[:, : part.rank] = part.scale * part.b
        if part.bias is not None:
            own_rows[:, -2] = part.scale * part.bias
    joined = in_our_order(way, rows)
    # A module that is stored fused, as Phi-3's qkv_proj is, gives its A to each of our parts.
    _, first_outputs = np.unique(target.part_of_output, return_index=True)
    a = a[parts_of_outputs(way)[first_outputs]]

    weight = target.weight
    if (order := base.unit_order(name)) is not None:
        if weight.input_axes[-1] in INTERMEDIATE_AXES:
            a = a[..., order]
        elif weight.output_axes[-1] in INTERMEDIATE_AXES:
            joined = joined.reshape(-1, len(order), rank + 2)[:, order].reshape(joined.shape)

    b, bias, magnitude = joined[:, :rank], joined[:, -2], joined[:, -1]
    gain = np.zeros_like(bias)
    if not np.isnan(magnitude).all():
        merged = base.read(name, weight).reshape(target.num_inputs, -1).T.copy()
        for number, own_a in enumerate(a):
            outputs = target.part_of_output == number
            merged[outputs] += b[outputs] @ own_a
        gain = np.where(np.isnan(magnitude), 0, magnitude / np.linalg.norm(merged, axis=1) - 1)
    return LinearUpdate(a, b, gain, bias)


def _merge_tables(
    modules: dict[str, LoraModule], base: BaseWeights, base_names: set[str]
) -> list[np.ndarray | None]:
    """Takes the embedding and the head out of `modules`. A table that is the base's is None."""
    spec = base.spec
    table = describe_weights(spec).embedding
    found = {}
    for name in ("embedding", "head"):
        paths = (module_paths(way)[0] for way in ways_to_store(name, table, spec, base.family))
        if path := next((path for path in paths if path in modules), None):
            found[name] = path, modules.pop(path)
    overwritten = [module.base for _, module in found.values() if module.base is not None]
    if spec.tied_head and overwritten:
        for name in ("embedding", "head"):
            found.setdefault(name, (name, LoraModule(base=overwritten[0])))

    tables: dict[str, np.ndarray | None] = {"embedding": None, "head": None}
    for name, (path, module) in found.items():
        stored_as = "embedding" if spec.tied_head else name
        base_names.add(stored_as)
        original = base.read(stored_as, table)
        merged = _merge_table(path, module, original, is_head=name == "head")
        tables[name] = None if np.array_equal(merged, original) else merged
    return list(tables.values())


def _merge_table(path: str, module: LoraModule, original: np.ndarray, is_head: bool) -> np.ndarray:
    table = next(each for each in (module.whole, module.base, original) if each is not None)
    if table.shape != original.shape:
        raise ValueError(
            f"its {path} has the shape {list(table.shape)}, and this model's has "
            f"{list(original.shape)}; an adapter that adds tokens must be merged with PEFT"
        )
    if module.a is None or module.b is None:
        return table
    if module.bias is not None:
        raise ValueError(f"lora_bias is not supported for {path}")
    matrix = table if is_head else table.T
    _check_shape(path, module, matrix.shape[1], len(matrix))
    matrix = matrix + module.scale * module.b @ module.a
    if module.magnitude is not None:
        matrix *= (module.magnitude / np.linalg.norm(matrix, axis=1))[:, None]
    return matrix if is_head else matrix.T
