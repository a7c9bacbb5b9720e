"""Dequantizes a weight in NumPy, as a reference that does not depend on the engine's packing."""

import ml_dtypes
import numpy as np

from jaxinfer.checkpoint.quantized.matrices import Matrix
from jaxinfer.checkpoint.quantized.packing import QuantizedSource
from jaxinfer.model.sharding import INTERMEDIATE_AXES
from jaxinfer.model.weights import Tensor
from pallas_kernels import BITS


def dequantize(source: QuantizedSource, tensor: Tensor) -> np.ndarray:
    """Returns the weight in float32, with the axes and shape that `tensor` describes."""
    axes = source.inputs.axes + source.outputs.axes
    shape = source.inputs.shape + source.outputs.shape
    columns = slice(None) if source.output_order is None else source.output_order
    experts = [
        np.hstack([_dequantize_matrix(matrix) for matrix in matrices])[:, columns].reshape(shape)
        for matrices in source.experts
    ]
    if source.unit_order:  # The MLP's other weights are in this order too.
        (units,) = (position for position, axis in enumerate(axes) if axis in INTERMEDIATE_AXES)
        experts = [
            expert.take(order, axis=units)
            for expert, order in zip(experts, source.unit_order(), strict=True)
        ]
    axis_order = [axes.index(axis) for axis in tensor.axes if axis in axes]
    return np.stack([expert.transpose(axis_order) for expert in experts]).reshape(tensor.shape)


def _dequantize_matrix(matrix: Matrix) -> np.ndarray:
    values, scales, zero_points = matrix.read()
    if not matrix.scheme:
        return np.asarray(values, np.float32)
    group_ids = matrix.group_ids()
    values = np.asarray(values)
    if matrix.scheme.coding == "float8":
        centered = values.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    elif matrix.scheme.coding == "mxfp4":
        centered = values.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    elif zero_points is None:
        centered = values - np.float32(2 ** (BITS[matrix.scheme.coding] - 1))
    else:
        centered = values - np.float32(np.asarray(zero_points)[group_ids])
    return centered * np.asarray(scales, np.float32)[group_ids]
