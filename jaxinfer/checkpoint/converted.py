"""Converted checkpoints: Orbax arrays, which load on any mesh.

Version 1 holds the layout of one device. Version 2 holds a quantized checkpoint's own tensors, so
that no stored file depends on how a kernel wants its bits. Each layer is an Orbax item of its own,
so that only one is ever in the host's memory.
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
from jaxinfer.checkpoint.sources import Stored, WeightSources, in_own_layout, tensors_by_name
from jaxinfer.model.spec import ModelSpec
from jaxinfer.utils.errors import first_line

OWN_LAYOUT, TRANSFORMERS_LAYOUT = 1, 2  # the format versions
MARKER = "jaxinfer.json"


def format_version(files: ModelFiles) -> int | None:
    """None for a checkpoint that has not been converted."""
    if (marker := files.read_json(MARKER)) is None:
        return None
    if (version := marker.get("format_version")) not in (OWN_LAYOUT, TRANSFORMERS_LAYOUT):
        raise ValueError(
            f"{files.name} has format version {version}, and this jaxinfer reads {OWN_LAYOUT} and "
            f"{TRANSFORMERS_LAYOUT}; upgrade jaxinfer"
        )
    return version


def list_converted(files: ModelFiles) -> list[Stored]:
    marker = files.read_json(MARKER) or {}
    files.fetch(["weights/*"])

    @functools.lru_cache(maxsize=1)
    def restore(item: str) -> dict[str, np.ndarray]:
        path = files.folder.absolute() / "weights" / item
        try:
            with _checkpointer() as checkpointer:
                return checkpointer.restore(path)
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise ValueError(f"{path} is damaged or incomplete: {first_line(error)}") from None

    def read(name: str) -> np.ndarray:
        return restore(_item(name))[name]

    try:
        dtypes = marker.get("dtypes") or dict.fromkeys(marker["shapes"], marker["dtype"])
        return [
            Stored(name, tuple(shape), dtypes[name], functools.partial(read, name))
            for name, shape in marker["shapes"].items()
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{files.folder / MARKER} is damaged; convert the model again") from None


def read_own_layout(tensors: list[Stored], spec: ModelSpec) -> WeightSources:
    stored = {tensor.name: tensor for tensor in tensors}
    spec = dataclasses.replace(spec, tied_head=spec.tied_head and "head" not in stored)
    return in_own_layout(stored, spec)


def write_own_layout(files: ModelFiles, sources: WeightSources, folder: Path) -> None:
    tensors, dtype = tensors_by_name(sources.spec), sources.spec.dtype

    def read(name: str) -> np.ndarray:
        source = sources.by_name[name]
        order = [source.axes.index(axis) for axis in tensors[name].axes]
        return np.ascontiguousarray(source.read().transpose(order), jax.numpy.dtype(dtype))

    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    _write(files, {"format_version": OWN_LAYOUT, "dtype": dtype}, shapes, read, folder)


def write_transformers_layout(files: ModelFiles, tensors: list[Stored], folder: Path) -> None:
    stored = {tensor.name: tensor for tensor in tensors}
    marker = {"format_version": TRANSFORMERS_LAYOUT, "dtypes": {t.name: t.dtype for t in tensors}}
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    _write(files, marker, shapes, lambda name: stored[name].read(), folder)


def _write(
    files: ModelFiles,
    marker: dict[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    read: Callable[[str], np.ndarray],
    folder: Path,
) -> None:
    items = defaultdict(list)
    for name in shapes:
        items[_item(name)].append(name)
    # In a thread, so that an interrupt lets Orbax finish its item before the draft is removed.
    with _checkpointer() as checkpointer, ThreadPoolExecutor(1) as writer:
        for item, names in items.items():
            arrays = {name: read(name) for name in names}
            writer.submit(checkpointer.save, folder / "weights" / item, arrays).result()
    source = {"model": files.name, "revision": files.revision}
    write_json(folder / MARKER, marker | {"source": source, "shapes": shapes})


def _item(name: str) -> str:
    layer = re.search(r"\blayers\.(\d+)\.", name)
    return f"layer_{layer[1]}" if layer else re.sub(r"\W", "_", name)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow, and most runs never need it

    # Each host reads by itself, with no barrier.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
