"""What the scheduler tells the device to do in a step, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxinfer.config import SamplingParams

# Stands for the token that the previous step sampled, which only the device knows yet.
ON_DEVICE = -1


class Draw(NamedTuple):
    """Sample the token that follows the chunk."""

    seed: int
    sample_index: int
    output_position: int
    banned: frozenset[int]


class History(NamedTuple):
    """What a slot's penalty counts start from."""

    prompt: list[int]
    output: list[int]


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. It shares no mutable state with the scheduler."""

    slot: int
    start: int
    tokens: list[int]
    page_tables: list[list[int]]  # one for each pool
    params: SamplingParams
    # One token of output. A prompt's last token is never this, so that a prefix hit, which may
    # leave only that token, does not change how it is rounded.
    decoding: bool = False
    draw: Draw | None = None
    history: History | None = None
    targets: list[int] = field(default_factory=list)  # tokens to score, from position start + 1

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class ScoredToken(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest tokens, where a request asked for them


@dataclass(slots=True)
class ChunkResult:
    finite: bool
    drawn: ScoredToken | None = None
    targets: list[ScoredToken] = field(default_factory=list)
