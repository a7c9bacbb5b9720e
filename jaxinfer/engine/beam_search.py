"""Beam search, as transformers does it, over requests for one token each.

Beams share their full pages through the prefix cache, as the samples of one prompt do.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.config.sampling import MAX_LOGPROBS
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.replica import Layout
from jaxinfer.engine.request import Request
from jaxinfer.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    Prompt,
    RequestOutput,
)
from jaxinfer.scheduler.sequence import Caller
from jaxinfer.text.output_text import OutputText


@dataclass(frozen=True)
class _Beam:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    total: float = 0.0


class Search:
    """One prompt's beams. The constructor refuses what cannot be searched."""

    def __init__(
        self,
        input_processor: InputProcessor,
        prompt: Prompt,
        params: BeamSearchParams,
        caller: Caller,
    ) -> None:
        self._input_processor, self._prompt, self._params = input_processor, prompt, params
        self._caller = caller
        self.width = params.beam_width
        self._stop_ids = frozenset() if params.ignore_eos else input_processor.eos_ids(prompt)
        self._stop_words = [] if params.ignore_eos else list(prompt.stop_words)
        # So many of a beam's tokens may be needed, if its likeliest ones all end it.
        wanted = params.beam_width + len(self._stop_ids)
        if wanted > MAX_LOGPROBS:
            raise ValueError(
                f"beam_width is {params.beam_width}, and can be at most "
                f"{MAX_LOGPROBS - len(self._stop_ids)} with {len(self._stop_ids)} stop tokens"
            )
        if self._stop_words:  # Any number of tokens might complete one.
            wanted = MAX_LOGPROBS
        step = SamplingParams(temperature=0, seed=0, max_tokens=1, logprobs=wanted, ignore_eos=True)
        self._step = input_processor.check(prompt, step)
        self._most_tokens = min(params.max_tokens, input_processor.longest_output(prompt))
        self._salt = input_processor.cache_salt(prompt, caller.client)
        self._running: list[_Beam] = [_Beam()]
        self._finished: list[_Beam] = []
        self._error: str | None = None

    def most_pages(self, page_size: int) -> int:
        shared = len(self._prompt.token_ids) // page_size
        return shared + self.width * (self._most_tokens // page_size + 2)

    def requests(self, first_id: int) -> list[Request]:
        return [
            self._input_processor.make_request(
                str(number), self._prompt, self._step, beam.tokens, self._salt, self._caller
            )
            for number, beam in enumerate(self._running, first_id)
        ]

    def advance(self, outputs: Iterator[CompletionOutput]) -> None:
        """Takes one output for each of its requests."""
        width, candidates = self.width, []
        for beam, output in [(beam, next(outputs)) for beam in self._running]:
            if not output.logprobs:
                self._error, self._running, self._finished = output.error, [], [beam]
                return
            for token, entry in output.logprobs[0].items():
                candidates.append((beam.total + entry.logprob, beam, token, output.logprobs[0]))
        candidates.sort(key=lambda candidate: -candidate[0])
        self._running = []
        for rank, (total, beam, token, entries) in enumerate(candidates):
            if len(self._running) == width:
                break
            longer = _Beam([*beam.tokens, token], [*beam.logprobs, entries], total)
            if not self._has_stopped(longer) and len(longer.tokens) < self._most_tokens:
                self._running.append(longer)
            elif rank < width:
                self._finished.append(longer)
        self._finished = sorted(self._finished, key=lambda beam: -self._score(beam))[:width]
        if self._running and len(self._finished) == width and not self._may_improve():
            self._running = []

    def output(self) -> BeamSearchOutput:
        return BeamSearchOutput([self._describe(beam) for beam in self._finished])

    def _score(self, beam: _Beam, length: int | None = None) -> float:
        return beam.total / (length or len(beam.tokens) or 1) ** self._params.length_penalty

    def _may_improve(self) -> bool:
        early_stopping = self._params.early_stopping
        if early_stopping is True:
            return False
        may_grow = early_stopping == "never" and self._params.length_penalty > 0
        best = self._score(self._running[0], self._most_tokens if may_grow else None)
        return best > self._score(self._finished[-1])

    def _has_stopped(self, beam: _Beam) -> bool:
        return beam.tokens[-1] in self._stop_ids or bool(self._stop_words and self._decode(beam)[1])

    def _decode(self, beam: _Beam) -> tuple[str, bool]:
        """Its text, and whether that reaches one of the chat template's stop words."""
        shows_stop = self._params.include_stop_str_in_output
        params = SamplingParams(stop=self._stop_words, include_stop_str_in_output=shows_stop)
        text = OutputText(self._input_processor.vocabulary, params)
        shown = [token for token in beam.tokens if shows_stop or token not in self._stop_ids]
        has_stop_word = any(text.add(token) for token in shown)
        text.finish()
        return text.take_settled(), has_stop_word

    def _describe(self, beam: _Beam) -> BeamSearchSequence:
        stopped = not self._error and self._has_stopped(beam)
        output_text, _ = self._decode(beam)
        return BeamSearchSequence(
            tokens=self._prompt.token_ids + beam.tokens,
            text=(self._prompt.text or "") + output_text,
            output_text=output_text,
            logprobs=beam.logprobs,
            cum_logprob=beam.total,
            score=self._score(beam),
            finish_reason="error" if self._error else "stop" if stopped else "length",
            error=self._error,
        )


def in_batches(searches: list[Search], layout: Layout) -> list[list[Search]]:
    """Between steps only the prefix cache keeps a beam's pages, so a batch has to fit the pool."""
    pages, shapes = min(layout.pages_by_window.values()), layout.shapes
    batches: list[list[Search]] = []
    room = 0
    for search in searches:
        needed, most = search.most_pages(shapes.page_size), shapes.max_sequences // search.width
        if (room := room - needed) < 0 or len(batches[-1]) >= most:
            batches.append([])
            room = pages - needed
        batches[-1].append(search)
    return batches


def next_requests(searches: Iterable[Search]) -> list[Request]:
    """One for each beam that is still running."""
    requests: list[Request] = []
    for search in searches:
        requests += search.requests(len(requests))
    return requests


def advance_all(searches: Iterable[Search], results: list[RequestOutput]) -> None:
    """Takes the results of `next_requests`."""
    outputs = (result.outputs[0] for result in results)
    for search in searches:
        search.advance(outputs)
