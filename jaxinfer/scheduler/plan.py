"""What the scheduler tells the device to do in a step, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxinfer.config import SamplingParams

# Stands for the token that the previous step sampled, which only the device knows yet.
ON_DEVICE = -1


class Draw(NamedTuple):
    """Sample the token that follows the chunk."""

    seed: int
    sample_index: int
    output_position: int
    banned: frozenset[int]
    mask: bytes | None = None  # bans more: a bit for each token, as `numpy.packbits` lays them out

    def ahead(self, count: int, min_tokens: int) -> "Draw":
        position = self.output_position + count
        banned = self.banned if position < min_tokens else frozenset()
        return self._replace(output_position=position, banned=banned)


class News(NamedTuple):
    """A sequence's tokens that its proposer has not had. A start of 0 means a new owner."""

    start: int
    tokens: list[int]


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
    sparse: bool = False  # a whole segment of a prompt, which has its step to itself
    draw: Draw | None = None
    history: History | None = None
    targets: list[int] = field(default_factory=list)  # tokens to score, from position start + 1
    news: News | None = None
    wants_drafts: bool = False  # if any does, every chunk of the step has room for them

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Plan(NamedTuple):
    """To repeat a slot is to decode the token that it last drew, with its last chunk's pages and
    settings. Most rows of most steps are repeats, which cost the host almost nothing."""

    repeats: list[int]  # slots
    chunks: list[Chunk]


class ScoredToken(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # the likeliest tokens, where a request asked for them


class Tally(NamedTuple):
    """What sparse attention did, summed over segments."""

    pairs: float = 0  # of a query and a key, in all layers and heads
    dense_pairs: float = 0
    mass: list[list[float]] | None = None  # by layer and head, summed over queries

    def plus(self, other: "Tally") -> "Tally":
        mass = np.add(self.mass or 0, other.mass).tolist() if other.mass else None
        return Tally(self.pairs + other.pairs, self.dense_pairs + other.dense_pairs, mass)


@dataclass(slots=True)
class ChunkResult:
    finite: bool
    drawn: ScoredToken | None = None
    targets: list[ScoredToken] = field(default_factory=list)
    tally: Tally | None = None
    drafted: int | None = None  # None if its step checked no drafts at all
    bonus: list[ScoredToken] = field(default_factory=list)  # one for each accepted draft


class Results(NamedTuple):
    repeats: list[ScoredToken | None]  # None where the step was not finite
    chunks: list[ChunkResult]
