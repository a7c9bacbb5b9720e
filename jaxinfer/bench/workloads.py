"""What to run: batches of one shape, or seeded requests of mixed lengths."""

import re
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from jaxinfer.config.base import ONE_OR_MANY, Name, Positive, Settings, Size
from jaxinfer.utils.errors import brief

DEFAULT_WORK = ("1x64x64", "8x64x64", "32x64x64", "1x4096x1", "mixed:128")
MIXED_PROMPTS, MIXED_OUTPUTS = (16, 256), (8, 128)  # drawn evenly on a log scale
MAX_REQUESTS, MAX_TOKENS = 1 << 16, 1 << 26


class BenchSettings(Settings):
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
    requests: Annotated[Size, Field(ge=1, le=MAX_REQUESTS)]
    prompt: Positive = MIXED_PROMPTS[1]
    output: Positive = MIXED_OUTPUTS[1]


class Workload(NamedTuple):
    name: str
    prompt_lengths: list[int]
    output_lengths: list[int]

    @property
    def longest(self) -> int:
        return max(map(sum, zip(self.prompt_lengths, self.output_lengths, strict=True)))

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        rng = np.random.default_rng(seed % 2**64)
        return [rng.integers(vocab_size, size=length).tolist() for length in self.prompt_lengths]


def workload(name: str, seed: int = 0) -> Workload:
    pattern = r"mixed:(?P<requests>.+)|(?P<count>[^x]+)x(?P<prompt>[^x]+)x(?P<output>[^x]+)"
    if not (match := re.fullmatch(pattern, name.lower())):
        raise ValueError(f"work {brief(name)} should look like 8x64x64 or mixed:128")
    given: dict[str, Any] = {key: text for key, text in match.groupdict().items() if text}
    try:
        shape = _Shape(requests=given.pop("count", None) or given.pop("requests"), **given)
    except ValueError as error:
        raise ValueError(f"work {brief(name)}: {error}") from None
    if shape.requests * (shape.prompt + shape.output) > MAX_TOKENS:
        raise ValueError(f"work {brief(name)} has more than {MAX_TOKENS:,} tokens")
    if given:
        return Workload(name, [shape.prompt] * shape.requests, [shape.output] * shape.requests)
    rng = np.random.default_rng(seed % 2**64)
    prompts, outputs = (
        np.exp(rng.uniform(np.log(least), np.log(most), shape.requests))
        .round()
        .astype(int)
        .tolist()
        for least, most in (MIXED_PROMPTS, MIXED_OUTPUTS)
    )
    return Workload(name, prompts, outputs)
