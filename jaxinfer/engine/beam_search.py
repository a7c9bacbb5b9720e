"""Beam search, with the results of transformers.

Each beam is a sequence that computes one token and reports the likeliest next ones. When all have
reported, the best continuations fork from them, and so share their pages.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.engine.output_rules import OutputRules
from jaxinfer.engine.replica import Replica
from jaxinfer.engine.request import Inbox, Request
from jaxinfer.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestOutput,
)
from jaxinfer.scheduler.batch import ScoredTokens
from jaxinfer.scheduler.sequence import Sequence
from jaxinfer.text.thought import Splitter


@dataclass(frozen=True)
class _Hypothesis:
    """A continuation of the prompt."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cumulative_logprob: float = 0.0


@dataclass(eq=False)
class Beam:
    request: "BeamSearchRequest"
    sequence: Sequence
    hypothesis: _Hypothesis
    next_logprobs: dict[int, Logprob] | None = None  # Once its step is back.

    def add(self, sampled: ScoredTokens, row: int) -> bool:
        self.next_logprobs = self.request.describe(sampled.at(row), self.sequence.params.logprobs)
        self.request.on_report(self)
        # The request retires all beams itself, when the last has reported and their successors have
        # forked. That may just have happened.
        return False

    def finish(self, reason: FinishReason, *, error: str | None = None) -> None:
        self.request.fail(self, reason, error)


class _Candidate(NamedTuple):
    cumulative_logprob: float
    parent: Beam
    token: int

    def hypothesis(self) -> _Hypothesis:
        before = self.parent.hypothesis
        logprobs = [*before.logprobs, self.parent.next_logprobs or {}]
        return _Hypothesis([*before.token_ids, self.token], logprobs, self.cumulative_logprob)


class BeamSearchRequest(Request):
    """Its only output comes at the end, with the best beams as samples."""

    params: BeamSearchParams
    completions: list[Beam]

    def __init__(
        self,
        request_id: str,
        params: BeamSearchParams,
        first: Sequence,
        rules: OutputRules,
        max_tokens: int,
    ) -> None:
        """`first` asks for one token, with as many top logprobs as a beam may need."""
        super().__init__(request_id, first, rules)
        self.params = params
        self.completions = [Beam(self, first, _Hypothesis())]
        self.reports_each_token = False
        self._max_tokens = max_tokens
        self._ended: list[_Hypothesis] = []  # The best first.
        self._outputs: list[CompletionOutput] | None = None

    @property
    def is_finished(self) -> bool:
        return self._outputs is not None

    def most_pages(self, page_size: int) -> int:
        shared = len(self.prompt.token_ids) // page_size
        return shared + self.params.beam_width * (self._max_tokens // page_size + 2)

    def start(self, replica: Replica, inbox: Inbox) -> None:
        self._replica = replica
        super().start(replica, inbox)

    def take_delta(self) -> RequestOutput | None:
        return None if self._outputs is None else self._output(self._outputs)

    def on_report(self, beam: Beam) -> None:
        # It gives up its slot, so that a search can be wider than the batch.
        self._replica.suspend(beam.sequence)
        parents = self.completions
        if any(parent.next_logprobs is None for parent in parents):
            return
        survivors = self._select(parents)
        self.completions = [self._fork(*survivor) for survivor in reversed(survivors)][::-1]
        if not survivors:
            self._outputs = [self._describe(*ranked) for ranked in enumerate(self._ended)]
        for parent in parents:
            self._replica.retire(parent.sequence)

    def fail(self, beam: Beam, reason: FinishReason, error: str | None) -> None:
        """One beam that fails ends the search, since the result would not be the true one."""
        if self._outputs is None:
            output = self._describe(0, beam.hypothesis)
            output.finish_reason = reason
            output.error = error
            self._outputs = [output]

    def _select(self, parents: list[Beam]) -> list[tuple[Beam, _Hypothesis]]:
        """Returns the continuations that go on, the best first, and keeps those that end."""
        width = self.params.beam_width
        candidates = [
            _Candidate(parent.hypothesis.cumulative_logprob + entry.logprob, parent, token)
            for parent in parents
            for token, entry in (parent.next_logprobs or {}).items()
        ]
        candidates.sort(key=lambda candidate: -candidate.cumulative_logprob)
        survivors: list[tuple[Beam, _Hypothesis]] = []
        for rank, candidate in enumerate(candidates):
            if len(survivors) == width:
                break
            longer = candidate.hypothesis()
            if not self._has_stopped(longer) and len(longer.token_ids) < self._max_tokens:
                survivors.append((candidate.parent, longer))
            elif rank < width:
                self._ended.append(longer)
        self._ended = sorted(self._ended, key=lambda ended: -self._score(ended))[:width]
        if survivors and len(self._ended) == width and not self._may_improve(survivors[0][1]):
            return []
        return survivors

    def _fork(self, parent: Beam, hypothesis: _Hypothesis) -> Beam:
        max_length = len(self.prompt.token_ids) + len(hypothesis.token_ids) + 1
        beam = Beam(self, parent.sequence.make_sibling(0, max_length), hypothesis)
        self._replica.fork(parent.sequence, beam, hypothesis.token_ids[-1])
        return beam

    def _score(self, hypothesis: _Hypothesis, length: int | None = None) -> float:
        length = length or len(hypothesis.token_ids)
        return _score(hypothesis.cumulative_logprob, length, self.params)

    def _may_improve(self, best_running: _Hypothesis) -> bool:
        early_stopping = self.params.early_stopping
        if early_stopping is True:
            return False
        may_grow = early_stopping == "never" and self.params.length_penalty > 0
        best = self._score(best_running, self._max_tokens if may_grow else None)
        return best > self._score(self._ended[-1])

    def _has_stopped(self, hypothesis: _Hypothesis) -> bool:
        if not self.rules.eos_ids.isdisjoint(hypothesis.token_ids[-1:]):
            return True
        return bool(self.rules.stop_words) and self._decode(hypothesis)[1]

    def _decode(self, hypothesis: _Hypothesis, thought: Splitter | None = None) -> tuple[str, bool]:
        """Returns the text, and whether it reaches one of the chat template's stop words."""
        shows_stop = self.params.include_stop_str_in_output
        text = self.rules.new_text(SamplingParams(include_stop_str_in_output=shows_stop), thought)
        shown = [id_ for id_ in hypothesis.token_ids if shows_stop or id_ not in self.rules.eos_ids]
        has_stop_word = any(text.add(token) for token in shown)
        text.finish()
        return text.take_settled(), has_stop_word

    def _describe(self, index: int, hypothesis: _Hypothesis) -> CompletionOutput:
        thought = self.rules.new_thought()
        text = self._decode(hypothesis, thought)[0]
        output = CompletionOutput(
            index,
            text=text,
            answer=text,
            token_ids=hypothesis.token_ids,
            logprobs=hypothesis.logprobs,
            cumulative_logprob=hypothesis.cumulative_logprob,
            finish_reason="stop" if self._has_stopped(hypothesis) else "length",
        )
        if thought:
            thought.describe(output)
        return output


def in_waves(
    searches: list[BeamSearchRequest], num_pages: int, page_size: int, max_sequences: int
) -> Iterator[list[BeamSearchRequest]]:
    """Groups that fit the pool and the batch. A beam that waits for a slot keeps its pages only
    until another needs them, so searches that do not fit together would evict each other."""
    wave: list[BeamSearchRequest] = []
    room = num_pages
    for search in searches:
        needed = search.most_pages(page_size)
        if wave and (needed > room or len(wave) >= max_sequences // search.params.beam_width):
            yield wave
            wave = []
            room = num_pages
        wave.append(search)
        room -= needed
    if wave:
        yield wave


def as_beam_search_output(result: RequestOutput, params: BeamSearchParams) -> BeamSearchOutput:
    """A search's result in vLLM's form."""
    sequences = [
        BeamSearchSequence(
            tokens=result.prompt_token_ids + beam.token_ids,
            text=(result.prompt or "") + beam.text,
            output_text=beam.text,
            logprobs=beam.logprobs or [],
            cum_logprob=beam.cumulative_logprob,
            score=_score(beam.cumulative_logprob, len(beam.token_ids), params),
            finish_reason=beam.finish_reason or "error",
            error=beam.error,
            reasoning=beam.reasoning,
            answer=beam.answer,
        )
        for beam in result.outputs
    ]
    return BeamSearchOutput(sequences)


def _score(cumulative_logprob: float, length: int, params: BeamSearchParams) -> float:
    return cumulative_logprob / max(length, 1) ** params.length_penalty
