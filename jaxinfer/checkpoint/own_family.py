"""A family from outside the package: importing it, and finding its mistakes before weights load."""

import site
import sysconfig
import traceback
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxinfer.checkpoint.parts import ways_to_store
from jaxinfer.checkpoint.sources import build_weights
from jaxinfer.model import decoder
from jaxinfer.model.dense import DenseContext
from jaxinfer.model.families import register_family
from jaxinfer.model.family import Family
from jaxinfer.model.sharding import MODEL_AXIS
from jaxinfer.model.spec import ModelSpec, TokenInputs
from jaxinfer.model.weights import Tensor, Weights
from jaxinfer.scoring.user_code import import_code, located, source_hashes
from jaxinfer.utils.errors import first_line

_TRACED_TOKENS = 3
_LIBRARIES = (str(Path(__file__).parents[1]), *site.getsitepackages(), sysconfig.get_path("stdlib"))
_hashes_at_import: dict[str, dict[str, str]] = {}


def import_family(name: str) -> None:
    """Registers the family that the `family` setting names."""
    name = located(name, [Path.cwd()])
    hashes = source_hashes([name])
    if _hashes_at_import.setdefault(name, hashes) != hashes:
        raise ValueError(
            f"family: {name} was edited after this process imported it; start Python again, or "
            "reload the module and pass its family to jaxinfer.register_family"
        )
    register_family(import_code(name))


def check_family(family: Family, spec: ModelSpec) -> None:
    """Names every weight's tensors, and traces the model without any arrays."""
    for layer in spec.layers:
        for part in (layer.mixer, layer.mlp):
            for key, value in vars(part).items():
                if not isinstance(value, Hashable):
                    raise ValueError(
                        f"{type(part).__name__}.{key} is a {type(value).__name__}, and a layer's "
                        "settings must be hashable; use a tuple in place of a list"
                    )
    try:
        _trace(family, spec)
    except Exception as error:  # The user's code may raise anything.
        raise blame(family, error) from error


def blame(family: Family, error: Exception) -> ValueError:
    """The commands show no traceback for a ValueError, so this one names the user's line."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<"))]
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    cause = f"{type(error).__name__}: {first_line(error)}"
    return ValueError(f"the family {family.model_type!r} failed{where} ({cause})")


def _trace(family: Family, spec: ModelSpec) -> None:
    def describe(name: str, tensor: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} is no Tensor; a class of weights needs flax's @struct.dataclass"
            )
        if isinstance(tensor.axes, str) or len(tensor.axes) != len(tensor.shape):
            raise TypeError(f"{name} needs a tuple with a name for each axis, not {tensor.axes!r}")
        ways_to_store(name, tensor, spec, family)
        return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype or spec.dtype)

    def run(weights: Weights) -> Array:
        mesh = Mesh(np.array(jax.local_devices()[:1]), (MODEL_AXIS,))
        inputs = TokenInputs(jnp.arange(_TRACED_TOKENS), jnp.arange(_TRACED_TOKENS))
        contexts = {cache.pool: DenseContext(_TRACED_TOKENS) for cache in spec.caches}
        no_caches = [None] * len(spec.layers)
        return decoder.forward(spec, mesh, weights, inputs, contexts, no_caches).hidden

    jax.eval_shape(run, build_weights(spec, describe))
