"""A quantized weight as a plain array, made without the packing that the engine uses."""

import ml_dtypes
import numpy as np

from jaxinfer.checkpoint.quantized.matrices import Matrix
from jaxinfer.checkpoint.quantized.packing import QuantizedSource
from jaxinfer.model.weights import Tensor
from pallas_kernels import BITS


def dequantized(source: QuantizedSource, tensor: Tensor) -> np.ndarray:
    """In float32, with the tensor's axes."""
    axes = source.inputs.axes + source.outputs.axes
    shape = source.inputs.shape + source.outputs.shape
    experts = [np.hstack(list(map(_weights, own))).reshape(shape) for own in source.experts]
    if source.unit_order:  # the block's other arrays are in that order too
        pairs = zip(experts, source.unit_order(), strict=True)
        experts = [own.take(order, axis=axes.index("intermediate")) for own, order in pairs]
    order = [axes.index(axis) for axis in tensor.axes if axis in axes]
    return np.stack([own.transpose(order) for own in experts]).reshape(tensor.shape)


def _weights(matrix: Matrix) -> np.ndarray:
    values, scales, zeros = matrix.read()
    if not matrix.scheme:
        return np.asarray(values, np.float32)
    groups, values = matrix.groups(), np.asarray(values)
    if matrix.scheme.coding == "float8":
        centred = values.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        middle = 2 ** (BITS[matrix.scheme.coding] - 1)
        centred = values - np.float32(middle if zeros is None else np.asarray(zeros)[groups])
    return centred * np.asarray(scales, np.float32)[groups]
