"""Reading transformers' safetensors checkpoints, without torch."""

import dataclasses
import math
import re
from pathlib import Path

import jax
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from jax.sharding import Mesh
from safetensors import SafetensorError, safe_open

from jaxinfer.checkpoint.placement import build_weights, place
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_PREFIX = re.compile(r"^(_orig_mod\.|language_model\.|model\.)*")
_IGNORED = re.compile(r"rotary_emb\.inv_freq$|^vision_tower\.|^multi_modal_projector\.")
_FLOATS = ("F64", "F32", "F16", "BF16")

# For each of a layer's arrays, the ways that checkpoints store it: names to join in this order.
# "{e}" repeats the names for each expert, and "{p}" is "weight" or "bias".
_LAYER_SOURCES = {
    "attention_norm": [["input_layernorm.weight"]],
    "attention.qkv": [[f"self_attn.{x}_proj.{{p}}" for x in "qkv"], ["self_attn.qkv_proj.{p}"]],
    "attention.output": [["self_attn.o_proj.{p}"]],
    "attention.query_norm": [["self_attn.q_norm.weight"]],
    "attention.key_norm": [["self_attn.k_norm.weight"]],
    "attention_output_norm": [["post_attention_layernorm.weight"]],
    "feed_forward_norm": [
        ["pre_feedforward_layernorm.weight"],
        ["post_attention_layernorm.weight"],
    ],
    "feed_forward_output_norm": [["post_feedforward_layernorm.weight"]],
    "feed_forward.router": [["mlp.gate.weight"], ["block_sparse_moe.gate.weight"]],
    "feed_forward.gate_up": [
        ["mlp.gate_proj.{p}", "mlp.up_proj.{p}"],
        ["mlp.gate_up_proj.{p}"],
        ["mlp.experts.{e}.gate_proj.weight", "mlp.experts.{e}.up_proj.weight"],
        ["block_sparse_moe.experts.{e}.w1.weight", "block_sparse_moe.experts.{e}.w3.weight"],
        ["mlp.experts.gate_up_proj"],
    ],
    "feed_forward.down": [
        ["mlp.down_proj.{p}"],
        ["mlp.experts.{e}.down_proj.weight"],
        ["block_sparse_moe.experts.{e}.w2.weight"],
        ["mlp.experts.down_proj"],
    ],
}
_TOP_SOURCES = {
    "embedding": [[_EMBEDDING], [_HEAD]],
    "head": [[_HEAD]],
    "final_norm": [["norm.weight"]],
}
# Torch puts a product's input axes last.
_INPUT_AXES = {
    "attention.qkv": ("width",),
    "attention.output": ("heads", "head_size"),
    "feed_forward.router": ("width",),
    "feed_forward.gate_up": ("width",),
    "feed_forward.down": ("hidden",),
}
_LAYER_ARRAY = re.compile(r"layers\.(\d+)\.(.*?)(?:\.(weight|bias))?")


@dataclasses.dataclass(frozen=True)
class _Stored:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Opened for each tensor, so that the pages already read do not stay mapped.
        with safe_open(self.path, "np") as file:
            return file.get_tensor(self.name)


@dataclasses.dataclass(frozen=True)
class _Source:
    parts: list[_Stored]
    axes: tuple[str, ...]
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        parts = [part.read() for part in self.parts]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        return (np.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)


class SafetensorsCheckpoint:
    """Checks every name and shape against the spec before any weight is loaded."""

    def __init__(self, paths: list[Path], spec: ModelSpec) -> None:
        self._stored = _list_tensors(paths)
        if spec.tied_head and {_HEAD, _EMBEDDING} <= self._stored.keys():
            # Fine-tunes sometimes train a separate head and leave the flag set.
            if np.array_equal(self._stored[_HEAD].read(), self._stored[_EMBEDDING].read()):
                del self._stored[_HEAD]
            else:
                spec = dataclasses.replace(spec, tied_head=False)
        self.spec = spec
        self._sources: dict[str, _Source] = {}
        build_weights(
            spec, lambda name, tensor: self._sources.update({name: self._find(name, tensor)})
        )
        used = {part for source in self._sources.values() for part in source.parts}
        if unused := [part.name for part in self._stored.values() if part not in used]:
            raise ValueError(
                f"the checkpoint has {len(unused)} tensors that its config.json does not "
                f"describe, such as {min(unused)}"
            )

    def load(self, mesh: Mesh) -> Weights:
        def load_array(name: str, tensor: Tensor) -> jax.Array:
            source = self._sources[name]
            return place(source.read(), source.axes, tensor, self.spec, mesh)

        return build_weights(self.spec, load_array)

    def _find(self, name: str, tensor: Tensor) -> _Source:
        sizes = dict(zip(tensor.axes, tensor.shape, strict=True))
        inputs = tensor.axes[-1:]
        if match := _LAYER_ARRAY.fullmatch(name):
            layer, array, part = match.groups()
            inputs = _INPUT_AXES[array] if part == "weight" else inputs
            options = [
                [
                    f"layers.{layer}.{pattern.format(e=expert, p=part)}"
                    for expert in range(sizes.get("experts", 1) if "{e}" in patterns[0] else 1)
                    for pattern in patterns
                ]
                for patterns in _LAYER_SOURCES[array]
            ]
        else:
            options = _TOP_SOURCES[name] if self.spec.tied_head else _TOP_SOURCES[name][:1]

        names = next((names for names in options if names[0] in self._stored), options[0])
        if missing := [name for name in names if name not in self._stored]:
            raise ValueError(f"the checkpoint lacks the tensor {missing[0]}")
        parts = [self._stored[name] for name in names]
        axes = (*(axis for axis in tensor.axes if axis not in inputs), *inputs)
        _check(parts, math.prod(tensor.shape), math.prod(sizes[axis] for axis in inputs))
        return _Source(parts, axes, tuple(sizes[axis] for axis in axes))


def _check(parts: list[_Stored], size: int, input_size: int) -> None:
    for part in parts:
        if part.dtype not in _FLOATS:
            raise ValueError(f"{part.name} is stored as {part.dtype}, which is not supported")
    wrong_input = any(len(part.shape) > 1 and part.shape[-1] != input_size for part in parts)
    if wrong_input or sum(math.prod(part.shape) for part in parts) != size:
        found = " + ".join(str(list(part.shape)) for part in parts[:3])
        raise ValueError(
            f"{parts[0].name} has the shape {found}, but config.json implies "
            f"{[size // input_size, input_size]}"
        )


def _list_tensors(paths: list[Path]) -> dict[str, _Stored]:
    found: dict[str, _Stored] = {}
    for path in paths:
        try:
            with safe_open(path, "np") as file:
                views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                tensors = [
                    _Stored(path, name, tuple(view.get_shape()), view.get_dtype())
                    for name, view in views.items()
                ]
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}); fetch it again") from None
        for tensor in tensors:
            name = _PREFIX.sub("", tensor.name)
            if name in found:
                raise ValueError(f"{tensor.name} is in both {found[name].path} and {path}")
            if not _IGNORED.search(name):
                found[name] = tensor
    return found
