"""Checks `max_model_len` against the context length that a model declares."""

import json
from typing import Any

from jaxinfer.checkpoint.rope import RopeSettings
from jaxinfer.model.family import HFConfig

_YARN_KEYS = (
    "beta_fast",
    "beta_slow",
    "truncate",
    "mscale",
    "mscale_all_dim",
    "llama_4_scaling_beta",
)


def declared_length(config: HFConfig, ropes: list[RopeSettings]) -> int:
    return min((rope.declared_length() for rope in ropes), default=config.max_position_embeddings)


def resolve_max_length(
    config: HFConfig, ropes: list[RopeSettings], max_model_len: int | None
) -> int:
    """Returns `max_model_len` if the model allows it, and the model's limit if it is None."""
    declared = declared_length(config, ropes)
    dual_chunk = getattr(config, "dual_chunk_attention_config", None) or {}
    without_chunks = dual_chunk.get("original_max_position_embeddings", declared)
    if without_chunks < declared:
        if max_model_len is not None and max_model_len > without_chunks:
            raise ValueError(
                f"max_model_len {max_model_len} exceeds {without_chunks}, past which this model "
                "needs dual chunk attention, which is not supported"
            )
        declared = without_chunks
    if max_model_len is None or max_model_len <= declared:
        return max_model_len or declared

    if not ropes:
        raise ValueError(
            f"max_model_len {max_model_len} exceeds the {declared} positions that the model has"
        )
    overrides = _rope_scaling_overrides(config, ropes, max_model_len)
    advice = "to extend it, at some cost in quality"
    if overrides is None:
        overrides = {"max_position_embeddings": max_model_len}
        advice = "no scaling is known for it, so expect poor output, but to lift the limit"
    raise ValueError(
        f"max_model_len {max_model_len} exceeds the {declared} tokens that the model declares; "
        f"{advice}, pass hf_overrides={json.dumps(overrides)}"
    )


def _rope_scaling_overrides(
    config: HFConfig, ropes: list[RopeSettings], length: int
) -> dict[str, Any] | None:
    """Returns the `hf_overrides` that scale RoPE to this length, if any are known."""
    rope = ropes[0]
    # Phi-3 reads "yarn" as LongRoPE, whose factors must be trained.
    if any(other != rope for other in ropes) or config.model_type == "phi3":
        return None
    factor = length / rope.original
    if rope.kind in ("linear", "dynamic"):
        return {"rope_scaling": {"rope_type": rope.kind, "factor": factor}}
    if rope.kind in ("default", "yarn"):
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": rope.original,
        }
        # These belong to how the model was trained, and a new `rope_scaling` would drop them.
        scaling |= {key: rope.values[key] for key in _YARN_KEYS if key in rope.values}
        return {"max_position_embeddings": length, "rope_scaling": scaling}
    return None
