"""What the scheduler tells the device to do in a step, and what comes back.

A running sequence has a slot on the device, which keeps its page tables, its sampling settings and
its last token. A batch carries only what has changed. It is plain data, and shares no mutable
state with the scheduler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.utils.float_arrays import Float32Array

# Stands for the token that the slot sampled last, which the host may not know yet.
ON_DEVICE = -1
# Stands for the token of a row that held NaN or an infinity.
NOT_FINITE = -2
# Stands for the token of a row that follows a wrong draft.
REJECTED = -3


class History(NamedTuple):
    """What a slot's penalty counts start from."""

    prompt: list[int]
    output: list[int]


class Extras(NamedTuple):
    """What a request changes inside the model, and reads from there. Most have no such thing."""

    adapter: str | None = None  # Its digest.
    has_embeddings: bool = False  # Whether the adapter has an embedding or a head of its own.
    steering: tuple[tuple[int, bytes], ...] = ()  # Layers, each with a vector in float32.
    hidden_layers: tuple[int, ...] = ()  # It reads the outputs of these.


class LogitsProcessors(NamedTuple):
    """A row's processors, each as a function of the prompt's tokens, the output's, and logits."""

    functions: list[Callable[..., Any]]
    history: History


@dataclass(slots=True)
class NewSequence:
    """A sequence takes over a slot, when it first runs and again after a preemption."""

    slot: int
    params: SamplingParams
    prompt_length: int = 0
    num_computed_tokens: int = 0  # They are cached, or shared with its parent.
    seed: int = 0
    sample_index: int = 0
    stop_ids: frozenset[int] = frozenset()  # These are not sampled before `min_tokens`.
    history: History | None = None  # It is sent if there are penalties or biases.
    extended_rope: bool = False
    always_banned: bytes | None = None  # It is laid out as a batch's masks are.
    extras: Extras | None = None
    num_dropped: tuple[int, ...] = ()  # By pool. A fork may start from a cache that was cut.


class NewPages(NamedTuple):
    """Consecutive entries of a slot's page table in one pool."""

    slot: int
    pool: int
    first_column: int
    pages: list[int]


class PageCopy(NamedTuple):
    """Gives a fork the keys and values in its parent's last page. It goes before the step."""

    pool: int
    source: int
    destination: int


class Cut(NamedTuple):
    """Evicts tokens from a slot's cache in one pool. It follows the step."""

    slot: int
    pool: int
    position: int  # The tokens that the sequence has computed.
    length: int  # Those of them that the pool still holds.
    num_kept: int
    pages: list[int]  # The new page table, into which the kept tokens are packed.


class RowStates(NamedTuple):
    """The recurrent states that a row reads and writes."""

    source: int | None  # A sequence's first tokens have none.
    # The first is for after the row's tokens, and each further one for after a draft.
    destinations: tuple[int, ...]


@dataclass(slots=True)
class Decodes:
    """Rows that each compute one token of output, and sample the next."""

    slots: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.slots)


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens that the host knows: of a prompt, of a sequence that is computed again
    after a preemption, or a fork's first.

    A prompt's last token is always in a chunk, so that a prefix hit, which may leave only that
    token, does not change how it is rounded.
    """

    slot: int
    start: int
    token_ids: list[int]
    samples: bool = False  # Whether the token that follows it is sampled.
    sparse: bool = False  # Whether it is a whole segment of a prompt, with the step to itself.
    targets: list[int] = field(default_factory=list)  # The prompt's tokens that it scores.
    first_target: int = 0  # The position of the first of those.
    num_forks: int = 0  # The next token is also sampled for so many following sample indices.
    returns_states: bool = False  # Whether all its tokens' hidden states are wanted.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(slots=True)
class Batch:
    """A step's rows are its decodes and then its chunks."""

    decodes: Decodes = field(default_factory=Decodes)
    chunks: list[Chunk] = field(default_factory=list)
    new_sequences: list[NewSequence] = field(default_factory=list)
    new_pages: list[NewPages] = field(default_factory=list)
    page_copies: list[PageCopy] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    states: list[RowStates] = field(default_factory=list)  # A hybrid model has one for each row.
    # By slot, what a grammar bans: a bit for each token, as `numpy.packbits` lays them out.
    masks: dict[int, bytes] = field(default_factory=dict)
    # By slot. Code cannot travel, so an engine on several hosts never has any.
    processors: dict[int, LogitsProcessors] = field(default_factory=dict)
    # By slot, the tokens that the proposer has not had. It is empty without a proposer.
    new_token_ids: dict[int, list[int]] = field(default_factory=dict)
    # The decodes that want drafts. If any does, every row is a decode and has room for them.
    draft_rows: list[int] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        return len(self.decodes) + sum(len(chunk.token_ids) for chunk in self.chunks)


class ScoredToken(NamedTuple):
    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # The likeliest tokens, where a request asked for them.
    offset: float = 0.0  # Where logits are reported, adding this to a logprob gives its logit.


@dataclass(slots=True)
class ScoredTokens:
    """Scored tokens in columns, since most requests never need an object for each token."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    top: list[list[tuple[int, float]]] | None = None
    offsets: list[float] | None = None  # See `ScoredToken`.
    raw_logprobs: list[float] | None = None  # They are there if `logprobs` are processed ones.
    # By row, the [layers, hidden] states that its token was sampled from, if they are wanted.
    states: dict[int, Float32Array] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # Such a row's token is `NOT_FINITE`.

    def at(self, row: int) -> ScoredToken:
        top = self.top[row] if self.top else []
        offset = self.offsets[row] if self.offsets else 0.0
        return ScoredToken(self.token_ids[row], self.logprobs[row], self.ranks[row], top, offset)


class SparseStats(NamedTuple):
    """What sparse attention did, summed over segments."""

    pairs: float = 0  # The attended pairs of a query and a key, in all layers and heads.
    dense_pairs: float = 0
    mass: list[list[float]] | None = None  # The kept attention mass by layer and head.

    def plus(self, other: "SparseStats") -> "SparseStats":
        mass = np.add(self.mass or 0, other.mass).tolist() if other.mass else None
        return SparseStats(self.pairs + other.pairs, self.dense_pairs + other.dense_pairs, mass)


@dataclass(slots=True)
class ChunkResult:
    finite: bool
    sampled_rows: list[int] = field(default_factory=list)  # Its own, and then its forks'.
    targets: list[ScoredToken] = field(default_factory=list)
    sparse_stats: SparseStats | None = None
    states: Float32Array | None = None  # [tokens, layers, hidden], if the chunk returns them.


class DraftResult(NamedTuple):
    num_drafts: int
    accepted_rows: list[int]  # Each has the token that follows an accepted draft.


class BatchResult(NamedTuple):
    sampled: ScoredTokens  # A row for each decode, and then those that the fields below name.
    chunks: list[ChunkResult]
    drafts: list[DraftResult] | None = None  # One for each decode, if the step checked any.
