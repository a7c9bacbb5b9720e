"""After a mismatch: turning the engine's features off, until it agrees."""

import gc
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax

from jaxinfer.config import EngineConfig
from jaxinfer.runner.devices import on_cpu
from jaxinfer.utils.errors import first_line
from jaxinfer.verify.findings import Finding
from jaxinfer.verify.numbers import BATCH
from jaxinfer.verify.subject import Subject

Changes = dict[str, Any]


def in_use(subject: Subject, longest: int) -> dict[str, Changes]:
    """Each with the settings that turn it off."""
    config = subject.config
    budget = config.max_num_batched_tokens or 0
    # The quantized matmul's kernel is chosen apart from attention's.
    may_multiply = subject.checkpoint.quantization and not on_cpu(subject.layout.meshes[0])
    has_kernels = subject.layout.backend != "xla" or (
        may_multiply and config.attention_backend != "xla"
    )
    unchunked: Changes = {"max_num_batched_tokens": BATCH * longest}
    if subject.layout.shapes.reference_tokens:  # a deterministic step's size is capped
        unchunked["deterministic"] = False
    every: dict[str, tuple[Any, Changes]] = {
        "kernels": (has_kernels, {"attention_backend": "xla"}),
        "prefix cache": (config.enable_prefix_caching, {"enable_prefix_caching": False}),
        "chunking": (budget < longest, unchunked),
        "speculation": (config.speculative_config, {"speculative_config": None}),
        "sparsity": (config.sparse_attention, {"sparse_attention": None}),
        "tensor parallelism": (config.tensor_parallel_size > 1, {"tensor_parallel_size": 1}),
        "data parallelism": (config.data_parallel_size > 1, {"data_parallel_size": 1}),
    }
    return {name: changes for name, (is_on, changes) in every.items() if is_on}


def turn_off(
    config: EngineConfig, features: dict[str, Changes], agrees: Callable[[Subject], bool]
) -> Generator[Finding, None, bool]:
    """Each in turn, and if none is enough, all that can be at once. Returns whether that helped."""
    tried: list[str] = []

    def trials() -> Iterator[list[str]]:
        yield from ([name] for name in features)
        if len(tried) > 1:
            yield list(tried)

    for names in trials():
        check = f"without {names[0]}" if len(names) == 1 else "without any of those"
        changes = {key: value for name in names for key, value in features[name].items()}
        gc.collect()
        try:
            is_cured = agrees(Subject(_changed(config, changes)))
        except (ValueError, jax.errors.JaxRuntimeError) as error:  # it may no longer fit
            yield Finding("cause", check, "note", f"cannot run: {first_line(error)}")
            continue
        tried += names
        yield Finding("cause", check, "note", "agrees" if is_cured else "differs")
        if is_cured:
            yield _verdict(names, changes)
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


def _verdict(names: list[str], changes: Changes) -> Finding:
    settings = ", ".join(f"{key}={value!r}" for key, value in changes.items())
    several = "more than one of " if len(names) > 1 else ""
    detail = f"{several}{', '.join(names)}: with {settings} the engine agrees with the reference"
    return Finding("cause", "feature", "FAILED", detail, {"features": names})
