"""An LLM inference engine in JAX whose output can be trusted and repeated."""

import os
from typing import TYPE_CHECKING, Any

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.config.lora import LoRARequest
from jaxinfer.config.prompts import TextPrompt, TokensPrompt
from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    Prompt,
    RequestOutput,
    Stats,
)

if TYPE_CHECKING:
    from jaxinfer.async_llm import AsyncLLM
    from jaxinfer.llm import LLM
    from jaxinfer.modeling import register_family

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "Prompt",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "register_family",
]

# Without torch, transformers would warn that models are not available.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def __getattr__(name: str) -> Any:
    # Importing JAX takes seconds, which `jaxinfer --help` must not wait for.
    if name == "LLM":
        from jaxinfer.llm import LLM

        return LLM
    if name == "AsyncLLM":
        from jaxinfer.async_llm import AsyncLLM

        return AsyncLLM
    if name == "register_family":
        from jaxinfer.modeling import register_family

        return register_family
    raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
