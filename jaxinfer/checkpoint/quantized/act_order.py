"""Reorders an MLP's intermediate units so that act-order needs no exchange between devices.

With act-order (GPTQ's `desc_act`), the inputs that share a scale are scattered. The inputs of the
down projection are sharded, so gathering them into groups would cross devices in every step.
Permuting the units alike in `gate_up` and `down` does it once, and changes no result.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jaxinfer.checkpoint.quantized.packing import QuantizedSource
from jaxinfer.checkpoint.sources import DenseSource
from jaxinfer.model.sharding import EXPERT_AXES, INTERMEDIATE_AXES


def sort_mlp_units(
    dense: dict[str, DenseSource], quantized: dict[str, QuantizedSource]
) -> tuple[dict[str, DenseSource], dict[str, QuantizedSource]]:
    """Returns the sources with each MLP's units sorted by their group in the down projection."""
    dense = dict(dense)
    quantized = dict(quantized)
    for name, down in quantized.items():
        if not name.endswith(".down.weight"):
            continue
        if not any(matrix.has_group_index for (matrix,) in down.experts):
            continue
        order = functools.partial(_order_by_group, down)
        mlp = name.removesuffix(".down.weight")
        ups = (f"{mlp}.{up}.{param}" for up in ("gate_up", "up") for param in ("weight", "bias"))
        for key in (name, *ups):
            if key in quantized:
                quantized[key] = dataclasses.replace(quantized[key], unit_order=order)
            elif source := dense.get(key):
                dense[key] = DenseSource(
                    source.axes, functools.partial(_read_in_order, source, order)
                )
    return dense, quantized


def _order_by_group(down: QuantizedSource) -> np.ndarray:
    """Returns the new order of the units, as [experts, intermediate]."""
    return np.argsort([matrix.group_ids() for (matrix,) in down.experts], kind="stable")


def _read_in_order(source: DenseSource, order: Callable[[], np.ndarray]) -> np.ndarray:
    (units,) = (position for position, axis in enumerate(source.axes) if axis in INTERMEDIATE_AXES)
    has_experts = source.axes[0] in EXPERT_AXES
    other_axes = set(range(int(has_experts), len(source.axes))) - {units}
    index = np.expand_dims(order() if has_experts else order()[0], tuple(other_axes))
    return np.take_along_axis(source.read(), index, units)
