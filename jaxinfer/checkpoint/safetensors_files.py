"""Reading safetensors files, without torch."""

from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer.checkpoint.sources import Stored

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def list_tensors(paths: list[Path]) -> list[Stored]:
    tensors = []
    for path in paths:
        try:
            with safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    dtype = _DTYPES.get(view.get_dtype(), view.get_dtype())
                    shape = tuple(view.get_shape())
                    tensors.append(Stored(name, shape, dtype, partial(_read, path, name)))
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}); fetch it again") from None
    return tensors


def _read(path: Path, name: str) -> np.ndarray:
    # Opened for each tensor, so that the pages already read do not stay mapped.
    with safe_open(path, "np") as file:
        return file.get_tensor(name)
