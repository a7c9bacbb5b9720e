"""Reading and writing safetensors files, without torch."""

import json
import math
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and float8)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxinfer.checkpoint.new_folder import write_json
from jaxinfer.checkpoint.sources import FLOATS, Stored

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "I64": "int64", "I32": "int32", "U32": "uint32", "I8": "int8",
}  # fmt: skip
MOST_HEADER_BYTES = 100_000_000  # the format's own limit
FILE_BYTES = 2 << 30  # a file is held in memory while it is written


def list_tensors(paths: list[Path]) -> list[Stored]:
    tensors = []
    for path in paths:
        try:
            with safe_open(path, "np"):  # checks the header against the file
                start, entries = _header(path)
        except (SafetensorError, OSError) as error:
            cause = _where_it_ends(path) or error
            raise ValueError(f"{path} is damaged or incomplete ({cause}); fetch it again") from None
        for name, entry in sorted(entries.items()):
            dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
            read = partial(_read, path, start + entry["data_offsets"][0], shape, dtype)
            tensors.append(Stored(name, shape, dtype, read))
    return tensors


def write_tensors(tensors: list[Stored], float_type: str, folder: Path) -> None:
    files: list[list[Stored]] = []
    room = 0
    for tensor in tensors:
        if room <= 0:
            files.append([])
            room = FILE_BYTES
        files[-1].append(tensor)
        room -= math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
    index: dict[str, str] = {}
    for number, own in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}" if len(files) > 1 else "model"
        arrays = {
            t.name: np.ascontiguousarray(t.read(), float_type if t.dtype in FLOATS else None)
            for t in own
        }
        path = folder / f"{name}.safetensors"
        save_file(arrays, path, metadata={"format": "pt"})
        path.chmod((folder / "config.json").stat().st_mode)  # safetensors lets only its owner read
        index |= dict.fromkeys(arrays, path.name)
    if len(files) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": index})


def _read(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """safetensors would keep pages mapped, or parse the header again: hours, for 128 experts."""
    return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)


def _header(path: Path) -> tuple[int, dict[str, dict]]:
    """Where the data starts, and each tensor's entry."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(size, MOST_HEADER_BYTES)))
    entries.pop("__metadata__", None)
    return 8 + size, entries


def _where_it_ends(path: Path) -> str | None:
    try:
        start, entries = _header(path)
        size = path.stat().st_size - start
        ends = [(entry["data_offsets"][1], name) for name, entry in entries.items()]
        return f"it ends within {min(pair for pair in ends if pair[0] > size)[1]}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
