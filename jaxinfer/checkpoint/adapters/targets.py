"""The linear layers that an adapter may change, and transformers' modules that make up each."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jaxinfer.checkpoint.parts import Parts, ways_to_store
from jaxinfer.checkpoint.sources import dotted_path
from jaxinfer.model.family import Family
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Linear, Tensor, describe_weights


@dataclass(frozen=True)
class Target:
    """One of our linear layers. Its parts, such as q_proj, k_proj and v_proj, each have an A."""

    weight: Tensor  # It has the input axes first.
    ways: list[Parts]

    @property
    def num_inputs(self) -> int:
        return math.prod(self.weight.sizes[axis] for axis in self.weight.input_axes)

    @cached_property
    def part_of_output(self) -> np.ndarray:
        """For each of our outputs, its part in that way of storing which has the most parts."""
        return parts_of_outputs(max(self.ways, key=lambda way: len(way.names)))

    @property
    def num_parts(self) -> int:
        return max(len(way.names) for way in self.ways)


def find_targets(spec: ModelSpec, family: Family) -> dict[str, Target]:
    """The keys are paths such as "layers.0.attention.qkv". Stacked experts are left out."""
    targets = {}
    nodes = jax.tree.leaves_with_path(
        describe_weights(spec), is_leaf=lambda node: isinstance(node, Linear)
    )
    for path, node in nodes:
        if isinstance(node, Linear) and not node.weight.has_experts:
            weight = node.weight
            num_outputs = math.prod(weight.sizes[axis] for axis in weight.output_axes)
            ways = ways_to_store(f"{dotted_path(path)}.weight", weight, spec, family)
            # A module that also holds another weight's rows would be adapted only in part.
            if ways := [way for way in ways if sum(way.num_rows) == num_outputs]:
                targets[dotted_path(path)] = Target(weight, ways)
    return targets


def module_paths(way: Parts) -> list[str]:
    return [name.removesuffix(".weight") for name in way.names]


def in_our_order(way: Parts, by_part: list[np.ndarray]) -> np.ndarray:
    """Joins arrays that have a row for each of a part's outputs."""
    joined = np.concatenate(by_part)
    return joined if way.order is None else joined[way.order]


def parts_of_outputs(way: Parts) -> np.ndarray:
    return in_our_order(way, [np.full(rows, part) for part, rows in enumerate(way.num_rows)])
