"""Converted checkpoints: Orbax arrays in the layout of one device, which load on any mesh.

Each layer is an Orbax item of its own, so that only one is ever in the host's memory.
"""

import dataclasses
import functools
import json
import shutil
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxinfer.checkpoint.sources import Stored, WeightSources, in_own_layout, tensors_by_name
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model_files import SMALL_FILES, ModelFiles
from jaxinfer.validation import first_line

FORMAT_VERSION = 1
MARKER = "jaxinfer.json"


def is_converted(files: ModelFiles) -> bool:
    return (files.folder / MARKER).exists()


def read_converted(files: ModelFiles, spec: ModelSpec) -> WeightSources:
    marker = files.read_json(MARKER) or {}
    files.fetch(["weights/*"])
    if (version := marker.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{files.name} has format version {version}, and this jaxinfer reads {FORMAT_VERSION}; "
            "upgrade jaxinfer"
        )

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
        stored = {
            name: Stored(name, tuple(shape), marker["dtype"], functools.partial(read, name))
            for name, shape in marker["shapes"].items()
        }
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{files.folder / MARKER} is damaged; convert the model again") from None
    spec = dataclasses.replace(spec, tied_head=spec.tied_head and "head" not in stored)
    return in_own_layout(stored, spec)


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"'{folder}' exists and is not an empty folder; choose another")


def write_converted(
    files: ModelFiles, settings: dict[str, Any], sources: WeightSources, folder: Path
) -> None:
    """The folder appears only once it is whole."""
    folder, spec = folder.resolve(), sources.spec
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for path in (path for pattern in SMALL_FILES for path in files.folder.glob(pattern)):
            if not path.name.endswith(".index.json"):
                shutil.copyfile(path, draft / path.name)
        _write_arrays(sources, draft / "weights")
        settings = {key: value for key, value in settings.items() if key != "torch_dtype"}
        marker = {
            "format_version": FORMAT_VERSION,
            "source": {"model": files.name, "revision": files.revision},
            "dtype": spec.dtype,
            "shapes": {name: tensor.shape for name, tensor in tensors_by_name(spec).items()},
        }
        for name, content in (("config.json", settings | {"dtype": spec.dtype}), (MARKER, marker)):
            (draft / name).write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(folder)


def _write_arrays(sources: WeightSources, folder: Path) -> None:
    tensors, items = tensors_by_name(sources.spec), defaultdict(list)
    for name in tensors:
        items[_item(name)].append(name)

    def read(name: str) -> np.ndarray:
        source = sources.by_name[name]
        order = [source.axes.index(axis) for axis in tensors[name].axes]
        return np.ascontiguousarray(
            source.read().transpose(order), jax.numpy.dtype(sources.spec.dtype)
        )

    # In a thread, so that an interrupt lets Orbax finish its item before the draft is removed.
    with _checkpointer() as checkpointer, ThreadPoolExecutor(1) as writer:
        for item, names in items.items():
            arrays = {name: read(name) for name in names}
            writer.submit(checkpointer.save, folder / item, arrays).result()


def _item(name: str) -> str:
    return f"layer_{name.split('.')[1]}" if name.startswith("layers.") else name


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow, and most runs never need it

    # Each host reads by itself, with no barrier.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
