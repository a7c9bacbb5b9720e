"""A LoRA adapter as Flax NNX variables, whose metadata is enough to rebuild PEFT's two files."""

from collections.abc import Iterable
from statistics import mode
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxinfer.checkpoint.adapters.peft_files import PeftAdapter


class BaseWeight(nnx.Variable):
    """A weight under an adapter. It is no `nnx.Param`, since a save would not keep its changes."""


def lora_variable(
    value: jax.Array, module: str, suffix: str, alpha: float, use_rslora: bool
) -> nnx.LoRAParam:
    """`module` is transformers' whole path, and `suffix` is PEFT's, such as "lora_A.weight"."""
    return nnx.LoRAParam(
        value, peft_module=module, peft_suffix=suffix, lora_alpha=alpha, use_rslora=use_rslora
    )


def is_lora_variable(leaf: Any) -> bool:
    return isinstance(leaf, nnx.LoRAParam) and "peft_module" in leaf.get_metadata()


def to_peft(variables: Iterable[nnx.LoRAParam]) -> PeftAdapter:
    """Copies the variables to the host, and describes them as adapter_config.json does."""
    tensors = {}
    ranks = {}
    alphas = {}
    use_rslora = False
    for variable in variables:
        module = variable.peft_module
        array = to_host(f"{module}.{variable.peft_suffix}", variable.get_value())
        tensors[f"base_model.model.{module}.{variable.peft_suffix}"] = array
        ranks[module] = array.shape[0 if "_A" in variable.peft_suffix else 1]
        alphas[module] = variable.lora_alpha
        use_rslora = variable.use_rslora
    rank = mode(ranks.values())
    alpha = mode(alphas.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "use_rslora": use_rslora,
        "rank_pattern": {module: value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {module: value for module, value in alphas.items() if value != alpha},
        "target_modules": sorted(ranks),
    }
    return PeftAdapter(config, tensors)


def to_host(name: str, array: Any) -> np.ndarray:
    """Returns a copy, since the trainer may go on to donate the original."""
    if isinstance(array, jax.Array):
        if array.is_deleted():
            raise ValueError(f"{name} has been deleted or donated")
        if not (array.is_fully_addressable or array.is_fully_replicated):
            raise ValueError(
                f"{name} is sharded across hosts; gather it first, with "
                "jax.experimental.multihost_utils.process_allgather"
            )
    return np.array(array)
