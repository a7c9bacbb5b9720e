"""Reading and writing safetensors files, without torch."""

import json
import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and float8)
import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxinfer.checkpoint.new_folder import write_json
from jaxinfer.checkpoint.sources import FLOAT_DTYPES, StoredTensor

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "I64": "int64", "I32": "int32", "U32": "uint32", "I8": "int8",
    "U8": "uint8", "BOOL": "bool",
}  # fmt: skip
MAX_HEADER_BYTES = 100_000_000  # The format sets this limit.
FILE_BYTES = 2 << 30  # A shard is held in memory while it is written.


def list_tensors(paths: list[Path]) -> list[StoredTensor]:
    """Lists the tensors of these files without reading their data."""
    tensors = []
    for path in paths:
        try:
            with safe_open(path, "np"):  # Opening checks the header against the file.
                start, entries = _header(path)
        except (SafetensorError, OSError) as error:
            cause = _where_it_ends(path) or error
            raise ValueError(f"{path} is damaged or incomplete ({cause}); fetch it again") from None
        for name, entry in sorted(entries.items()):
            dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
            shape = tuple(entry["shape"])
            read = partial(_read, path, start + entry["data_offsets"][0], shape, dtype)
            tensors.append(StoredTensor(name, shape, dtype, read))
    return tensors


def write_tensors(
    tensors: list[StoredTensor], float_type: Callable[[str], str], folder: Path
) -> None:
    """Writes shards and an index as transformers does, with floats cast to `float_type(name)`."""
    by_name = {tensor.name: tensor for tensor in tensors}
    dtypes = {
        t.name: np.dtype(float_type(t.name) if t.dtype in FLOAT_DTYPES else t.dtype)
        for t in tensors
    }
    shards = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * dtypes[tensor.name].itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=FILE_BYTES,
    )
    for filename, names in shards.filename_to_tensors.items():
        arrays = {name: np.ascontiguousarray(by_name[name].read(), dtypes[name]) for name in names}
        save_file(arrays, folder / filename, metadata={"format": "pt"})
        # safetensors creates files that only their owner can read.
        shutil.copymode(folder / "config.json", folder / filename)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def _read(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Reads one tensor straight from its offset.

    The safetensors library would either keep the file's pages mapped, or parse the header again
    for every tensor, which takes hours for a model with 128 experts.
    """
    return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)


def _header(path: Path) -> tuple[int, dict[str, dict]]:
    """Returns the offset at which the data starts, and each tensor's entry."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(size, MAX_HEADER_BYTES)))
    entries.pop("__metadata__", None)
    return 8 + size, entries


def _where_it_ends(path: Path) -> str | None:
    """Names the tensor at which a truncated file breaks off, if the header can still be read."""
    try:
        start, entries = _header(path)
        size = path.stat().st_size - start
        ends = [(entry["data_offsets"][1], name) for name, entry in entries.items()]
        return f"it ends within {min(pair for pair in ends if pair[0] > size)[1]}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
