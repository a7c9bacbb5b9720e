"""A trainable LoRA adapter. As in PEFT, each of transformers' modules has its own A and B."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from pydantic import Field

from jaxinfer.checkpoint.adapters.base_weights import BaseWeights
from jaxinfer.checkpoint.adapters.modules import LoraModule, read_modules
from jaxinfer.checkpoint.adapters.peft_files import PeftAdapter
from jaxinfer.checkpoint.adapters.targets import find_targets, module_paths
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.lora_variables import lora_variable
from jaxinfer.checkpoint.sources import dotted_path
from jaxinfer.config.base import ONE_OR_MANY, Name, Settings
from jaxinfer.model.family import Family
from jaxinfer.model.matmul import matmul
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Linear, Weights
from jaxinfer.training.transformers_names import way_in_transformers
from jaxinfer.utils.errors import brief, suggest

ALL_LINEAR = "all-linear"
_NOT_TRAINABLE = "experts, routers, embeddings, the head and kv_b_proj cannot be adapted"
_OTHER_KINDS = {
    "magnitude": "use_dora",
    "bias": "lora_bias",
    "whole": "modules_to_save",
    "base": "a saved base weight",
}

# For each module, such as "layers.0.self_attn.q_proj", its variables "a" and "b".
LoraVariables = dict[str, dict[str, nnx.LoRAParam]]


class LoraSettings(Settings):
    rank: Annotated[int, Field(gt=0)] = 16
    alpha: Annotated[float, Field(gt=0)] | None = None  # None is the rank.
    target_modules: Annotated[list[Name], ONE_OR_MANY] = Field(default=[ALL_LINEAR], min_length=1)
    use_rslora: bool = False
    seed: Annotated[int, Field(ge=0)] = 0


class _ModuleShape(NamedTuple):
    num_inputs: int
    num_outputs: int


def parse_settings(values: Any) -> LoraSettings:
    if not isinstance(values, Mapping):
        raise ValueError(f"lora should be a dict such as {{'rank': 16}}, not {brief(values)}")
    try:
        return LoraSettings(**values)
    except ValueError as error:
        raise ValueError(f"lora: {error}") from None


def require_original_order(checkpoint: Checkpoint) -> None:
    """Act-order makes the loader reorder an MLP's units, which a saved adapter would not show."""
    if checkpoint.quantization is None:
        return
    base = BaseWeights(checkpoint)
    names = find_targets(checkpoint.spec, checkpoint.family)
    if any(base.unit_order(f"{name}.weight") is not None for name in names):
        raise ValueError("an adapter cannot be trained on a model that is quantized with act-order")


def new_adapter(
    settings: LoraSettings, spec: ModelSpec, family: Family, prefix: str
) -> LoraVariables:
    """Starts as PEFT does, with a uniformly random A and with B at zero."""
    shapes = _adaptable_modules(spec, family)
    chosen = set()
    for target in settings.target_modules:
        matching = [path for path in shapes if f".{prefix}{path}".endswith(f".{target}")]
        if not matching and target != ALL_LINEAR:
            known = sorted({path.rpartition(".")[2] for path in shapes})
            raise ValueError(
                f"lora: target_modules has {brief(target)}, which is no linear layer of this model "
                f"({_NOT_TRAINABLE}); {suggest(target, known)}"
            )
        chosen |= set(matching or shapes)

    rng = np.random.default_rng(settings.seed)
    alpha = settings.alpha or settings.rank
    variables = {}
    for path in sorted(chosen):
        num_inputs, num_outputs = shapes[path]
        a = rng.uniform(-1, 1, (settings.rank, num_inputs)) / math.sqrt(num_inputs)
        b = np.zeros((num_outputs, settings.rank))
        variables[path] = _variables(prefix + path, a, b, alpha, settings.use_rslora)
    return variables


def resumed_adapter(
    adapter: PeftAdapter, spec: ModelSpec, family: Family, prefix: str
) -> LoraVariables:
    shapes = _adaptable_modules(spec, family)
    use_rslora = bool(adapter.config.get("use_rslora"))
    variables = {}
    for path, module in read_modules(adapter).items():
        a, b = _plain_matrices(path, module, shapes)
        # Rounding recovers the alpha that the scale was computed from.
        alpha = float(f"{module.scale / _scale(1, module.rank, use_rslora):.12g}")
        variables[path] = _variables(prefix + path, a, b, alpha, use_rslora)
    return variables


def with_adapter(
    weights: Weights, variables: LoraVariables, spec: ModelSpec, family: Family
) -> Weights:
    """Attaches the variables' values to the linear layers, for one forward pass."""
    adapters = {}
    for name, target in find_targets(spec, family).items():
        way = way_in_transformers(f"{name}.weight", target.ways, spec, family)
        pairs = [variables.get(path) for path in module_paths(way)]
        if any(pairs):
            matrices = tuple(_scaled_matrices(pair) if pair else None for pair in pairs)
            adapters[name] = _FusedLora(matrices, way.order, tuple(way.num_rows))

    def attach(path: jax.tree_util.KeyPath, node: Any) -> Any:
        adapter = adapters.get(dotted_path(path))
        return node if adapter is None else dataclasses.replace(node, adapter=adapter)

    return jax.tree.map_with_path(attach, weights, is_leaf=lambda node: isinstance(node, Linear))


@struct.dataclass
class _FusedLora:
    """The `LinearAdapter` of a layer that may join several modules, not all of them adapted."""

    matrices: tuple[tuple[Array, Array] | None, ...]  # Each module's A and its scaled B.
    order: Int[np.ndarray, " outputs"] | None  # See `Parts.order`.
    num_outputs: tuple[int, ...] = struct.field(pytree_node=False)

    def apply(self, spec: ModelSpec, mesh: Mesh, x: Array, y: Array) -> Array:
        x = x.reshape(len(x), -1)
        by_module = []
        for pair, size in zip(self.matrices, self.num_outputs, strict=True):
            if pair is None:
                by_module.append(jnp.zeros((len(x), size), jnp.float32))
            else:
                by_module.append(matmul(matmul(x, pair[0], (1,), (1,)), pair[1], (1,), (1,)))
        update = jnp.concatenate(by_module, axis=1)
        return y + (update if self.order is None else update[:, self.order]).reshape(y.shape)


def _adaptable_modules(spec: ModelSpec, family: Family) -> dict[str, _ModuleShape]:
    shapes = {}
    for name, target in find_targets(spec, family).items():
        way = way_in_transformers(f"{name}.weight", target.ways, spec, family)
        for path, num_outputs in zip(module_paths(way), way.num_rows, strict=True):
            # PEFT could not load a router's adapter: only Gemma 4's is a linear module there.
            if not name.endswith(".router") or path.endswith(".proj"):
                shapes[path] = _ModuleShape(target.num_inputs, num_outputs)
    return shapes


def _plain_matrices(
    path: str, module: LoraModule, shapes: Mapping[str, _ModuleShape]
) -> tuple[np.ndarray, np.ndarray]:
    if path not in shapes and module.whole is None:
        raise ValueError(f"it changes {path}, which cannot be trained ({_NOT_TRAINABLE})")
    for field, kind in _OTHER_KINDS.items():
        if getattr(module, field) is not None:
            raise ValueError(f"{path} has {kind}, and only plain LoRA and rsLoRA can be trained")
    assert module.a is not None and module.b is not None
    if (module.a.shape[1], len(module.b)) != shapes[path]:
        raise ValueError(
            f"{path} maps {module.a.shape[1]} inputs to {len(module.b)} outputs, and its base's "
            f"maps {shapes[path].num_inputs} to {shapes[path].num_outputs}"
        )
    return module.a, module.b


def _variables(
    module: str, a: np.ndarray, b: np.ndarray, alpha: float, use_rslora: bool
) -> dict[str, nnx.LoRAParam]:
    """They are float32 whatever the base is, since 16 bits would round small steps away."""
    alpha = int(alpha) if alpha == int(alpha) else alpha  # PEFT declares an integer.
    return {
        "a": lora_variable(jnp.asarray(a, jnp.float32), module, "lora_A.weight", alpha, use_rslora),
        "b": lora_variable(jnp.asarray(b, jnp.float32), module, "lora_B.weight", alpha, use_rslora),
    }


def _scaled_matrices(
    pair: dict[str, nnx.LoRAParam],
) -> tuple[Float[Array, "rank inputs"], Float[Array, "outputs rank"]]:
    a = pair["a"]
    return a[...], pair["b"][...] * _scale(a.lora_alpha, a.shape[0], a.use_rslora)


def _scale(alpha: float, rank: int, use_rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if use_rslora else rank)
