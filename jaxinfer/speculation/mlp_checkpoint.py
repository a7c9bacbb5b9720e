"""An MLP speculator's checkpoint, as IBM publishes it."""

from collections.abc import Callable, Iterator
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
from jaxinfer.speculation.mlp import Speculator, SpeculatorSpec

_NAMES = {
    "embeddings": "emb.{}.weight",
    "projections": "proj.{}.weight",
    "gains": "ln.{}.weight",
    "biases": "ln.{}.bias",
    "heads": "head.{}.weight",
}


def speculator_spec(config: dict[str, Any]) -> SpeculatorSpec:
    for key in ("vocab_size", "emb_dim", "n_predict"):
        require_positive(key, config.get(key, 0))
    require_positive("inner_dim", config.get("inner_dim") or None)
    return SpeculatorSpec(
        config["vocab_size"],
        config["emb_dim"],
        config.get("inner_dim") or config["emb_dim"],
        config["n_predict"],
        bool(config.get("tie_weights")),
        bool(config.get("scale_input")),
    )


def build_speculator(spec: SpeculatorSpec, make: Callable[[str, Tensor], Any]) -> Speculator:
    def arrays(field: str) -> Iterator[Any]:
        for place in range(spec.place_of(field, spec.stages - 1) + 1):
            tensor = Tensor(("inner",), (spec.inner,))
            if field == "projections":
                tensor = Tensor(
                    ("inner", "inputs"), (spec.inner, spec.inner if place else spec.hidden_size)
                )
            elif field in ("embeddings", "heads"):
                tensor = Tensor(("vocab", "inner"), (spec.vocab_size, spec.inner))
            yield make(_NAMES[field].format(place), tensor)

    return Speculator(**{field: tuple(arrays(field)) for field in _NAMES})


def load_speculator(
    files: ModelFiles, spec: SpeculatorSpec, target: ModelSpec, mesh: Mesh, dummy: bool
) -> Speculator:
    """In the target's dtype."""
    if dummy:
        return build_speculator(spec, dummy_maker(target, mesh))
    stored = {t.name.removeprefix("speculator."): t for t in list_tensors(files.weight_files())}

    def load(name: str, tensor: Tensor) -> jax.Array:
        # Of tensors that are tied, a file may keep any one.
        kind, place, part = name.split(".")
        shared = spec.tied and (kind, place) != ("proj", "0")
        places = range(int(place), spec.stages) if shared else [int(place)]
        found = next(filter(None, (stored.get(f"{kind}.{n}.{part}") for n in places)), None)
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
