"""Saves a policy as transformers saves a model, or as PEFT saves an adapter."""

import functools
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

from jaxinfer.checkpoint.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.lora_variables import to_host, to_peft
from jaxinfer.checkpoint.new_folder import replacing_folder, write_json
from jaxinfer.checkpoint.parts import (
    Parts,
    places_of_parts,
    stored_part,
    stored_shape,
    ways_to_store,
)
from jaxinfer.checkpoint.safetensors_files import list_tensors, write_tensors
from jaxinfer.checkpoint.sources import StoredTensor, dotted_path, tensors_by_name
from jaxinfer.checkpoint.transformers_layout import without_prefix
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights
from jaxinfer.training.lora import LoraVariables
from jaxinfer.training.origin import Origin
from jaxinfer.training.transformers_names import model_prefix, way_in_transformers


def save_model(folder: Path, origin: Origin, spec: ModelSpec, weights: Weights) -> None:
    if origin.is_quantized:
        raise ValueError(f"{origin.model} is quantized, so only an adapter on it can be saved")
    with replacing_folder(folder, "model") as staging:
        tensors = _stored_tensors(origin, spec, weights)
        tensors += _unused_tensors(origin, {tensor.name for tensor in tensors})
        _write_small_files(origin, staging)
        write_json(staging / "config.json", _describing(spec, origin.config))
        dtypes = {tensor.name: tensor.dtype for tensor in tensors}
        write_tensors(tensors, dtypes.__getitem__, staging)


def save_adapter(folder: Path, origin: Origin, variables: LoraVariables) -> None:
    adapter = to_peft(variable for pair in variables.values() for variable in pair.values())
    base = {
        "base_model_name_or_path": origin.model,
        "revision": origin.revision,
        "fan_in_fan_out": origin.family.model_type == "gpt2",  # Its matrices have inputs first.
    }
    with replacing_folder(folder, "adapter") as staging:
        _write_small_files(origin, staging)
        write_json(staging / CONFIG_FILE, adapter.config | base)
        tensors = {name: np.ascontiguousarray(array) for name, array in adapter.tensors.items()}
        save_file(tensors, staging / WEIGHTS_FILE, metadata={"format": "pt"})
        # safetensors creates files that only their owner can read.
        shutil.copymode(staging / CONFIG_FILE, staging / WEIGHTS_FILE)


def _stored_tensors(origin: Origin, spec: ModelSpec, weights: Weights) -> list[StoredTensor]:
    """Splits the weights into the tensors of the original, each of which is read on demand."""
    arrays = {dotted_path(path): array for path, array in jax.tree.leaves_with_path(weights)}
    tensors = tensors_by_name(spec)
    if spec.tied_head and origin.stored_shapes:  # The matrix may be stored under either name.
        arrays["head"] = arrays["embedding"]
        tensors["head"] = tensors["embedding"]
    read_weight = functools.lru_cache(maxsize=1)(lambda name: to_host(name, arrays[name]))

    def read_part(name: str, parts: Parts, place: tuple[slice, slice]) -> np.ndarray:
        return stored_part(parts, place, read_weight(name), tensors[name])

    full_names = {without_prefix(name): name for name in origin.stored_shapes}
    readers = defaultdict(list)  # DeepSeek's kv_b_proj holds two of our weights.
    described = {}
    for name, tensor in tensors.items():
        ways = ways_to_store(name, tensor, spec, origin.family)
        if full_names:
            parts = next((way for way in ways if way.names[0] in full_names), None)
        else:
            parts = way_in_transformers(name, ways, spec, origin.family)
        if parts is None:
            continue
        prefix = "" if name == "head" else model_prefix(origin.family)
        for part, place in places_of_parts(parts).items():
            full_name = full_names.get(part, prefix + part)
            shape = origin.stored_shapes.get(full_name, _torch_shape(part, parts, place, tensor))
            described[full_name] = shape, arrays[name].dtype.name
            readers[full_name].append(functools.partial(read_part, name, parts, place))
    return [
        StoredTensor(name, shape, dtype, functools.partial(_add_up, readers[name], shape))
        for name, (shape, dtype) in described.items()
    ]


def _torch_shape(
    name: str, parts: Parts, place: tuple[slice, slice], tensor: Tensor
) -> tuple[int, ...]:
    _, rows = place
    shape = stored_shape(parts, tensor, rows.stop - rows.start)
    if name.endswith("conv1d.weight"):  # Each channel of a depthwise convolution has one input.
        shape.insert(1, 1)
    return tuple(shape)


def _add_up(readers: Sequence[Callable[[], np.ndarray]], shape: tuple[int, ...]) -> np.ndarray:
    return functools.reduce(np.add, (read() for read in readers)).reshape(shape)


def _unused_tensors(origin: Origin, written: set[str]) -> list[StoredTensor]:
    """Lists what the policy never loaded, such as a vision tower or an MTP head, to be copied."""
    wanted = origin.stored_shapes.keys() - written
    if not wanted:
        return []
    problem = f"{min(wanted)} is not part of the policy, and is copied from {origin.model}"
    if not origin.revision and not Path(origin.model).is_dir():
        raise ValueError(f"{problem}, which is gone; put it back")
    stored = list_tensors(ModelFiles(origin.model, origin.revision).weight_files())
    found = [tensor for tensor in stored if tensor.name in wanted]
    if len(found) != len(wanted):
        raise ValueError(f"{problem}, whose tensors have changed since it was loaded")
    return found


def _describing(spec: ModelSpec, config: dict[str, Any]) -> dict[str, Any]:
    """The dtype is the policy's, and a checkpoint that claims a tied head may have its own."""
    config = {key: value for key, value in config.items() if key != "torch_dtype"}
    config |= {"dtype": spec.dtype, "tie_word_embeddings": spec.tied_head}
    if config.get("text_config"):
        config["text_config"] = _describing(spec, config["text_config"])
    return config


def _write_small_files(origin: Origin, folder: Path) -> None:
    for name, content in origin.small_files.items():
        (folder / name).write_bytes(content)
