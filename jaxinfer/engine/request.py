"""A request on the host, whether it samples or searches: one prompt, and its output so far."""

import abc
import collections.abc
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.engine.extras_input import NamedAdapter
from jaxinfer.engine.output_rules import OutputRules
from jaxinfer.outputs import (
    CacheUse,
    CompletionOutput,
    FinishReason,
    LayerStates,
    Logprob,
    RequestOutput,
)
from jaxinfer.scheduler.batch import ScoredToken, ScoredTokens, SparseStats
from jaxinfer.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from jaxinfer.engine.replica import Replica

# A caller's requests that have new output, in order. It is a dict used as an ordered set.
Inbox = dict["Request", None]


class Completion(Protocol):
    """The output side of one sequence: a sample, or a beam."""

    @property
    def request(self) -> "Request": ...

    @property
    def sequence(self) -> Sequence: ...

    def add(self, sampled: ScoredTokens, row: int) -> bool:
        """Takes the sequence's next token, and returns whether that ends it."""

    def finish(self, reason: FinishReason, *, error: str | None = None) -> None:
        """Ends it from outside, as an abort or a failed step does."""


class Request(abc.ABC):
    params: SamplingParams | BeamSearchParams
    completions: collections.abc.Sequence[Completion]  # The first one's sequence runs the prompt.

    def __init__(self, request_id: str, first: Sequence, rules: OutputRules) -> None:
        self.id = request_id
        self.prompt = rules.prompt
        self.caller = first.caller
        self.rules = rules
        self.inbox: Inbox = {}
        self.reports_each_token = True  # If not, it comes into its inbox only as samples finish.
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.adapter: NamedAdapter | None = None  # Holding it keeps it loaded.
        self.cache_use = CacheUse()
        self._prompt_states = rules.new_states(first.params)
        self._prompt_hidden_states: LayerStates | None = None
        self._first = first
        self._attention_density: float | None = None if first.segment_size else 1.0
        self._attention_mass: list[list[float]] | None = None

    @property
    @abc.abstractmethod
    def is_finished(self) -> bool: ...

    @abc.abstractmethod
    def take_delta(self) -> RequestOutput | None:
        """Returns the output that is new since the last call, if any is to be shown yet."""

    def start(self, replica: "Replica", inbox: Inbox) -> None:
        self.inbox = inbox
        replica.add(self.completions)

    def record_prompt_logprobs(self, position: int, scores: list[ScoredToken]) -> None:
        """A preempted prompt is scored again from its start, so later entries are replaced."""
        if self.prompt_logprobs is not None and scores:
            num_top = self._first.params.prompt_logprobs
            self.prompt_logprobs[position:] = [self.describe(scored, num_top) for scored in scores]

    def record_prompt_states(self, position: int, states: np.ndarray) -> None:
        """Takes consecutive tokens' states. A preempted prompt is computed again from its start."""
        if not self._prompt_states:
            return
        if position == 0:
            self._prompt_states.clear()
        self._prompt_states.add(states)
        if position + len(states) == len(self.prompt.token_ids):
            self._prompt_hidden_states = self._prompt_states.take()
            self._prompt_states = None

    def record_sparse_stats(self, stats: SparseStats) -> None:
        """Stores the prompt's attention density after its last segment."""
        self._attention_density = min(1.0, stats.pairs / stats.dense_pairs)
        if stats.mass:
            mean_mass = np.divide(stats.mass, self._first.context_length)
            self._attention_mass = np.minimum(mean_mass, 1).tolist()

    def describe(self, scored: ScoredToken, num_top: int | None) -> dict[int, Logprob]:
        """The logprobs at one position: the token's own first, and then the likeliest tokens'."""
        offset = scored.offset
        own = Logprob(scored.logprob + offset, scored.rank, self._text_of(scored.token))
        entries = {scored.token: own}
        top = scored.top if num_top == ALL_LOGPROBS else scored.top[: num_top or 0]
        for rank, (token, logprob) in enumerate(top, start=1):
            entries.setdefault(token, Logprob(logprob + offset, rank, self._text_of(token)))
        return entries

    def _text_of(self, token: int) -> str:
        vocabulary = self.rules.vocabulary
        return vocabulary.bytes_of(token).decode(errors="replace") if vocabulary else ""

    def _output(self, outputs: list[CompletionOutput]) -> RequestOutput:
        # A stream makes one of these for each token, and keywords would double its cost.
        return RequestOutput(
            self.id,
            self.prompt.text,
            self.prompt.token_ids,
            self.prompt_logprobs,
            outputs,
            self.is_finished,
            self._first.num_cached_tokens or 0,
            self._attention_density,
            self._attention_mass,
            self._prompt_hidden_states,
            *self.cache_use,
        )
