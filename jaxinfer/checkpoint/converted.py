"""Converted checkpoints: Orbax arrays, which load on any mesh.

`jaxinfer convert` writes one of two formats:

- Version 1 has jaxinfer's native names and shapes, as a single device would hold them.
- Version 2 has a quantized checkpoint's tensors unchanged, so that no stored file depends on how
  a kernel wants its bits.

Each layer is a separate Orbax item, so that only one is ever in the host's memory.
"""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.new_folder import write_json
from jaxinfer.checkpoint.sources import (
    StoredTensor,
    WeightSources,
    in_native_layout,
    tensors_by_name,
)
from jaxinfer.model.spec import ModelSpec
from jaxinfer.utils.errors import first_line

# These are the format versions.
NATIVE_LAYOUT = 1
TRANSFORMERS_LAYOUT = 2
METADATA_FILE = "jaxinfer.json"


def format_version(files: ModelFiles) -> int | None:
    """Returns a converted checkpoint's format version, and None for any other checkpoint."""
    metadata = files.read_json(METADATA_FILE)
    if metadata is None:
        return None
    version = metadata.get("format_version")
    if version not in (NATIVE_LAYOUT, TRANSFORMERS_LAYOUT):
        raise ValueError(
            f"{files.name} has format version {version}, and this jaxinfer reads {NATIVE_LAYOUT} "
            f"and {TRANSFORMERS_LAYOUT}; upgrade jaxinfer"
        )
    return version


def list_converted(files: ModelFiles) -> list[StoredTensor]:
    """Lists a converted checkpoint's tensors without reading their data."""
    metadata = files.read_json(METADATA_FILE) or {}
    files.fetch(["weights/*"])

    @functools.lru_cache(maxsize=1)
    def restore(item: str) -> dict[str, np.ndarray]:
        path = files.folder.absolute() / "weights" / item
        try:
            with _checkpointer() as checkpointer:
                return checkpointer.restore(path)
        except Exception as error:  # Orbax and TensorStore raise many kinds of error.
            raise ValueError(f"{path} is damaged or incomplete: {first_line(error)}") from None

    def read(name: str) -> np.ndarray:
        return restore(_item_of(name))[name]

    try:
        dtypes = metadata.get("dtypes") or dict.fromkeys(metadata["shapes"], metadata["dtype"])
        return [
            StoredTensor(name, tuple(shape), dtypes[name], functools.partial(read, name))
            for name, shape in metadata["shapes"].items()
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{files.folder / METADATA_FILE} is damaged; convert the model again"
        ) from None


def read_native_layout(tensors: list[StoredTensor], spec: ModelSpec) -> WeightSources:
    stored = {tensor.name: tensor for tensor in tensors}
    spec = dataclasses.replace(spec, tied_head=spec.tied_head and "head" not in stored)
    return in_native_layout(stored, spec)


def write_native_layout(files: ModelFiles, sources: WeightSources, folder: Path) -> None:
    """Writes a dense model in format version 1."""
    tensors = tensors_by_name(sources.spec)
    dtype = sources.spec.dtype
    dtypes = {name: tensor.dtype or dtype for name, tensor in tensors.items()}

    def read(name: str) -> np.ndarray:
        source = sources.by_name[name]
        order = [source.axes.index(axis) for axis in tensors[name].axes]
        return np.ascontiguousarray(source.read().transpose(order), jax.numpy.dtype(dtypes[name]))

    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    metadata = {"format_version": NATIVE_LAYOUT, "dtype": dtype, "dtypes": dtypes}
    _write(files, metadata, shapes, read, folder)


def write_transformers_layout(files: ModelFiles, tensors: list[StoredTensor], folder: Path) -> None:
    """Writes a quantized model in format version 2."""
    stored = {tensor.name: tensor for tensor in tensors}
    metadata = {"format_version": TRANSFORMERS_LAYOUT, "dtypes": {t.name: t.dtype for t in tensors}}
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    _write(files, metadata, shapes, lambda name: stored[name].read(), folder)


def _write(
    files: ModelFiles,
    metadata: dict[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
    folder: Path,
) -> None:
    names_by_item = defaultdict(list)
    for name in shapes:
        names_by_item[_item_of(name)].append(name)
    # Orbax saves in a thread, so that after an interrupt it finishes its item before the temporary
    # folder is removed.
    with _checkpointer() as checkpointer, ThreadPoolExecutor(1) as writer:
        for item, names in names_by_item.items():
            arrays = {name: read(name) for name in names}
            writer.submit(checkpointer.save, folder / "weights" / item, arrays).result()
    source = {"model": files.name, "revision": files.revision}
    write_json(folder / METADATA_FILE, metadata | {"source": source, "shapes": shapes})


def _item_of(name: str) -> str:
    """Returns the name of the Orbax item that holds a tensor."""
    layer = re.search(r"\b(?:layers|h)\.(\d+)\.", name)
    return f"layer_{layer[1]}" if layer else re.sub(r"\W", "_", name)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # The import is slow, and most runs never need it.

    # Each host reads by itself, with no barrier.
    host = jax.process_index()
    this_host_only = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=this_host_only)
    return ocp.Checkpointer(handler, multiprocessing_options=this_host_only)
