"""Finds the feature that causes a mismatch, by restarting the engine without each in turn."""

import gc
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax

from jaxinfer.config import EngineConfig
from jaxinfer.utils.errors import first_line
from jaxinfer.verify.findings import Finding
from jaxinfer.verify.probes import NUM_LONG_PROMPTS
from jaxinfer.verify.subject import Subject

Changes = dict[str, Any]  # These are new values for fields of `EngineConfig`.


def in_use(subject: Subject, longest_prompt: int) -> dict[str, Changes]:
    """Returns each feature that is on, with the settings that turn it off."""
    config = subject.config
    features: dict[str, Changes] = {}
    if _uses_kernels(subject):
        features["kernels"] = {"attention_backend": "xla"}
    if config.enable_prefix_caching:
        features["prefix cache"] = {"enable_prefix_caching": False}
    if (config.max_num_batched_tokens or 0) < longest_prompt:
        features["chunking"] = {"max_num_batched_tokens": NUM_LONG_PROMPTS * longest_prompt}
        if subject.layout.shapes.reference_tokens:  # A deterministic step's size is capped.
            features["chunking"]["deterministic"] = False
    if config.speculative_config:
        features["speculation"] = {"speculative_config": None}
    if config.sparse_attention:
        features["sparsity"] = {"sparse_attention": None}
    if config.tensor_parallel_size > 1:
        features["tensor parallelism"] = {"tensor_parallel_size": 1}
        if config.enable_expert_parallel:
            features["expert parallelism"] = {"enable_expert_parallel": False}
    if config.data_parallel_size > 1:
        features["data parallelism"] = {"data_parallel_size": 1}
    return features


def _uses_kernels(subject: Subject) -> bool:
    """Matmuls can have their kernel even where attention has fallen back to XLA."""
    return subject.layout.backend != "xla" or subject.layout.spec.matmul_backend != "xla"


def turn_off(
    config: EngineConfig, features: dict[str, Changes], agrees: Callable[[Subject], bool]
) -> Generator[Finding, None, bool]:
    """Turns the features off one at a time, and then all together, until the engine `agrees`.

    Returns whether it came to agree.
    """
    tried: list[str] = []

    def trials() -> Iterator[list[str]]:
        yield from ([name] for name in features)
        if len(tried) > 1:
            yield list(tried)

    for names in trials():
        check = f"without {names[0]}" if len(names) == 1 else "without any of those"
        changes = {key: value for name in names for key, value in features[name].items()}
        gc.collect()  # This frees the previous engine's device memory.
        try:
            is_fixed = agrees(Subject(_changed(config, changes)))
        except (ValueError, jax.errors.JaxRuntimeError) as error:  # It may no longer fit.
            yield Finding("cause", check, "note", f"cannot run: {first_line(error)}")
            continue
        tried += names
        yield Finding("cause", check, "note", "agrees" if is_fixed else "differs")
        if is_fixed:
            yield _blame(names, changes)
            return True
    untried = [name for name in features if name not in tried]
    suspects = ", ".join([*untried, "the model as read"])
    detail = f"none that was turned off: the fault is in {suspects}, or the dense step"
    yield Finding("cause", "feature", "FAILED", detail, {"features": untried})
    return False


def _changed(config: EngineConfig, changes: Changes) -> EngineConfig:
    values = config.model_dump(exclude_unset=True) | changes
    if "tensor_parallel_size" in changes and values.get("speculative_config"):
        values["speculative_config"].pop("draft_tensor_parallel_size", None)
    return EngineConfig(**values)


def _blame(names: list[str], changes: Changes) -> Finding:
    settings = ", ".join(f"{key}={value!r}" for key, value in changes.items())
    several = "more than one of " if len(names) > 1 else ""
    detail = f"{several}{', '.join(names)}: with {settings} the engine agrees with the reference"
    return Finding("cause", "feature", "FAILED", detail, {"features": names})
