"""The settings of `jaxinfer bench`, and the workloads that `--work` names."""

import re
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from jaxinfer.config.base import ONE_OR_MANY, Name, Positive, Settings, Size
from jaxinfer.utils.errors import brief

DEFAULT_WORK = ("1x64x64", "8x64x64", "32x64x64", "1x4096x1", "mixed:128")
# The lengths of `mixed:N` are drawn log-uniformly from these ranges.
MIXED_PROMPTS = (16, 256)
MIXED_OUTPUTS = (8, 128)
MAX_REQUESTS = 1 << 16
MAX_TOKENS = 1 << 26


class BenchSettings(Settings):
    """The flags that `jaxinfer bench` takes beside `LLM`'s arguments."""

    work: Annotated[list[str], ONE_OR_MANY] = Field(
        [],
        description="REQUESTSxPROMPTxOUTPUT in tokens, or mixed:REQUESTS; by default those of "
        f"{' '.join(DEFAULT_WORK)} that fit the model",
    )
    rounds: Annotated[Positive, Field(le=1000)] = Field(3, description="after one to compile")
    temperature: float = Field(0, ge=0, description="as in SamplingParams")
    top_p: float = Field(1, gt=0, le=1, description="likewise")
    profile: Name | None = Field(None, description="a folder for a JAX trace of one more round")
    output_json: Name | None = Field(None, description="a file for the figures")


class _Shape(Settings):
    """Validates the numbers in a workload's name."""

    requests: Annotated[Size, Field(ge=1, le=MAX_REQUESTS)]
    prompt: Positive = MIXED_PROMPTS[1]
    output: Positive = MIXED_OUTPUTS[1]


class Workload(NamedTuple):
    """The lengths of a set of requests, whose prompts are random tokens."""

    name: str
    prompt_lengths: list[int]
    output_lengths: list[int]

    @property
    def longest(self) -> int:
        return max(map(sum, zip(self.prompt_lengths, self.output_lengths, strict=True)))

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        rng = np.random.default_rng(seed % 2**64)
        return [rng.integers(vocab_size, size=length).tolist() for length in self.prompt_lengths]


def parse_workload(name: str, seed: int = 0) -> Workload:
    """Reads `8x64x64` (requests, prompt tokens, output tokens) or `mixed:128` (requests)."""
    mixed = re.fullmatch(r"mixed:(?P<requests>.+)", name.lower())
    uniform = re.fullmatch(r"(?P<requests>[^x]+)x(?P<prompt>[^x]+)x(?P<output>[^x]+)", name.lower())
    if not (match := mixed or uniform):
        raise ValueError(f"work {brief(name)} should look like 8x64x64 or mixed:128")
    numbers: dict[str, Any] = match.groupdict()
    try:
        shape = _Shape(**numbers)
    except ValueError as error:
        raise ValueError(f"work {brief(name)}: {error}") from None
    if shape.requests * (shape.prompt + shape.output) > MAX_TOKENS:
        raise ValueError(f"work {brief(name)} has more than {MAX_TOKENS:,} tokens")
    if not mixed:
        return Workload(name, [shape.prompt] * shape.requests, [shape.output] * shape.requests)
    rng = np.random.default_rng(seed % 2**64)

    def draw_lengths(shortest: int, longest: int) -> list[int]:
        lengths = np.exp(rng.uniform(np.log(shortest), np.log(longest), shape.requests))
        return lengths.round().astype(int).tolist()

    return Workload(name, draw_lengths(*MIXED_PROMPTS), draw_lengths(*MIXED_OUTPUTS))
