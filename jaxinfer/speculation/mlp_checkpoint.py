"""Reads an MLP speculator's checkpoint, in the format that IBM publishes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.dummy import dummy_maker
from jaxinfer.checkpoint.hf_config import require_positive
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.safetensors_files import list_tensors
from jaxinfer.checkpoint.sources import DenseSource, WeightSources, require_floats
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor
from jaxinfer.speculation.mlp import SpeculatorSpec, SpeculatorWeights

_STORED_NAMES = {
    "embeddings": "emb.{}.weight",
    "projections": "proj.{}.weight",
    "norm_scales": "ln.{}.weight",
    "norm_biases": "ln.{}.bias",
    "heads": "head.{}.weight",
}


def speculator_spec(config: dict[str, Any]) -> SpeculatorSpec:
    for key in ("vocab_size", "emb_dim", "n_predict"):
        require_positive(key, config.get(key, 0))
    require_positive("inner_dim", config.get("inner_dim") or None)
    return SpeculatorSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["emb_dim"],
        intermediate_size=config.get("inner_dim") or config["emb_dim"],
        stages=config["n_predict"],
        tied=bool(config.get("tie_weights")),
        scales_input=bool(config.get("scale_input")),
    )


def build_speculator(spec: SpeculatorSpec, make: Callable[[str, Tensor], Any]) -> SpeculatorWeights:
    """Builds the weights by calling `make(stored_name, description)` for each distinct array."""
    fields = {}
    for field, name in _STORED_NAMES.items():
        num_arrays = spec.weight_index(field, spec.stages - 1) + 1
        fields[field] = tuple(
            make(name.format(index), _describe(spec, field, index)) for index in range(num_arrays)
        )
    return SpeculatorWeights(**fields)


def _describe(spec: SpeculatorSpec, field: str, index: int) -> Tensor:
    # The axis is not called "intermediate", since an axis of that name would be sharded.
    size = spec.intermediate_size
    if field == "projections":
        return Tensor.of(inner=size, inputs=size if index else spec.hidden_size)
    if field in ("embeddings", "heads"):
        return Tensor.of(vocab=spec.vocab_size, inner=size)
    return Tensor.of(inner=size)


def load_speculator(
    files: ModelFiles, spec: SpeculatorSpec, target: ModelSpec, mesh: Mesh, dummy: bool
) -> SpeculatorWeights:
    """Loads the weights onto the mesh, in the target's dtype."""
    if dummy:
        return build_speculator(spec, dummy_maker(target, mesh))
    tensors = list_tensors(files.weight_files())
    stored = {tensor.name.removeprefix("speculator."): tensor for tensor in tensors}

    def load(name: str, tensor: Tensor) -> jax.Array:
        # Of tensors that are tied, a file may keep any one.
        module, index, param = name.split(".")
        is_tied = spec.tied and name != "proj.0.weight"
        stages = range(int(index), spec.stages) if is_tied else [int(index)]
        aliases = [f"{module}.{stage}.{param}" for stage in stages]
        found = next((stored[alias] for alias in aliases if alias in stored), None)
        if not found:
            raise ValueError(f"{files.name} lacks the tensor {name}")
        require_floats(found)
        if found.shape != tensor.shape:
            raise ValueError(
                f"{files.name}: {found.name} has the shape {list(found.shape)}, but its "
                f"config.json implies {list(tensor.shape)}"
            )
        source = DenseSource(tensor.axes, found.read)
        return WeightSources(target, {name: source}).place(name, tensor, mesh)

    return build_speculator(spec, load)
