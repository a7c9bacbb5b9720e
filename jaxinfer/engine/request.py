"""A request on the host: its samples, when each one stops, and the output so far."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.outputs import CompletionOutput, FinishReason, Logprob, Prompt, RequestOutput
from jaxinfer.scheduler.batch import ScoredToken, ScoredTokens, Tally
from jaxinfer.scheduler.sequence import Caller, Sequence
from jaxinfer.text.output_text import OutputText
from jaxinfer.text.repetition import LoopDetector
from jaxinfer.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar


class Sample:
    def __init__(self, request: "Request", sequence: Sequence, grammar: "Grammar | None") -> None:
        params = sequence.params
        self._grammar = grammar and grammar.copy()
        if grammar:
            sequence.mask, sequence.may_speculate = grammar.banned, False
        self.request, self.sequence = request, sequence
        self.output = CompletionOutput(sequence.index)
        if params.logprobs is not None:
            self.output.logprobs = []
        self._text = OutputText(request.vocabulary, params)
        self._loops = LoopDetector(self.output.token_ids)
        self._eos_ids = frozenset() if params.ignore_eos else request.eos_ids
        self._stop_ids = self._eos_ids.union(params.stop_token_ids)
        self._may_end_early = bool(grammar or params.stop or params.stop_on_repetition)
        self._decoded = self._sent_tokens = 0
        self._sent_finish = False

    def add(self, sampled: ScoredTokens, row: int) -> bool:
        """Takes the next token, and returns whether it was the last. A stop outranks the limit."""
        sequence, output, token = self.sequence, self.output, sampled.token_ids[row]
        output.token_ids.append(token)
        output.cumulative_logprob += sampled.logprobs[row]
        if output.logprobs is not None:
            output.logprobs.append(self.request.describe(sampled.at(row), sequence.params.logprobs))

        if token in self._stop_ids:
            self._decode_until(len(output.token_ids) - 1)
            self._decoded += 1
            if sequence.params.include_stop_str_in_output:
                self._text.add(token, may_stop=False)
            self.finish("stop", None if token in self._eos_ids else token)
        elif self._may_end_early:
            self._add_and_look_for_an_end(token)
        if len(sequence.tokens) >= sequence.max_length and not output.finish_reason:
            self.finish("length")
        return output.finish_reason is not None

    def finish(
        self, reason: FinishReason, stop_reason: int | str | None = None, error: str | None = None
    ) -> None:
        self._decode_until(len(self.output.token_ids))
        self._text.finish()
        output = self.output
        output.looping = self._loops.looping()
        output.finish_reason, output.stop_reason, output.error = reason, stop_reason, error
        self.request.unfinished -= 1

    def take_delta(self) -> CompletionOutput | None:
        output, start = self.output, self._sent_tokens
        token_ids = output.token_ids[start:]
        if self._sent_finish or not (token_ids or output.finish_reason):
            return None
        text = self._text.take_with(output.token_ids[self._decoded :])
        self._sent_tokens = self._decoded = len(output.token_ids)
        logprobs = None if output.logprobs is None else output.logprobs[start:]
        if not output.finish_reason:
            return CompletionOutput(
                output.index, text, token_ids, logprobs, output.cumulative_logprob
            )
        self._sent_finish = True
        return dataclasses.replace(output, text=text, token_ids=token_ids, logprobs=logprobs)

    def _decode_until(self, end: int) -> None:
        self._text.extend(self.output.token_ids[self._decoded : end])
        self._decoded = end

    def _add_and_look_for_an_end(self, token: int) -> None:
        params = self.sequence.params
        may_stop = len(self.output.token_ids) > params.min_tokens
        stop = self._text.add(token, may_stop)
        self._decoded += 1
        try:
            is_complete = self._follow_grammar(token)
        except ValueError as error:
            self.finish("error", error=str(error))
            return
        if stop or is_complete:
            self.finish("stop", stop)
        elif params.stop_on_repetition and may_stop and self._loops.looping():
            self.finish("repetition")

    def _follow_grammar(self, token: int) -> bool:
        """Returns whether it allows nothing more."""
        if not self._grammar:
            return False
        self._grammar.add(token)
        self.sequence.mask = self._grammar.banned
        return self._grammar.is_complete


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        seed: int,
        max_length: int,
        eos_ids: frozenset[int],
        vocabulary: Vocabulary | None,
        cache_salt: bytes,
        caller: Caller,
        segment: int | None,
        output_so_far: Iterable[int] = (),
        grammar: "Grammar | None" = None,
    ) -> None:
        self.id, self.prompt, self.params = request_id, prompt, params
        self.caller = caller
        self.eos_ids, self.vocabulary = eos_ids, vocabulary
        self.unfinished = params.best_of or params.n
        self._chooses_best = self.unfinished > params.n
        self.reports_each_token = True  # or else only each finished sample
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self._density: float | None = None if segment else 1.0
        self._mass: list[list[float]] | None = None
        if grammar:  # a batch carries the parameters to the other hosts
            params = params.model_copy(update={"structured_outputs": None})
        tokens = [*prompt.token_ids, *output_so_far]
        leader, *followers = sequences = [
            Sequence(
                tokens,
                len(prompt.token_ids),
                max_length,
                params,
                seed,
                index,
                stop_ids=eos_ids.union(params.stop_token_ids),
                cache_salt=cache_salt,
                caller=caller,
                segment=segment,
            )
            for index in range(self.unfinished)
        ]
        leader.followers, leader.scores_prompt = followers, self.prompt_logprobs is not None
        self.samples = [Sample(self, sequence, grammar) for sequence in sequences]

    def add_prompt_scores(self, position: int, scores: list[ScoredToken]) -> None:
        """A preempted prompt is scored again from its start."""
        if self.prompt_logprobs is not None and scores:
            top = self.params.prompt_logprobs
            self.prompt_logprobs[position:] = [self.describe(scored, top) for scored in scores]

    def set_tally(self, tally: Tally) -> None:
        """Takes that of the whole prompt."""
        self._density = min(1.0, tally.pairs / tally.dense_pairs)
        if tally.mass:
            self._mass = np.minimum(np.divide(tally.mass, len(self.prompt.token_ids)), 1).tolist()

    def describe(self, scored: ScoredToken, top: int | None) -> dict[int, Logprob]:
        """The token itself first, then the likeliest ones."""

        def text(token: int) -> str:
            return (
                self.vocabulary.bytes_of(token).decode(errors="replace") if self.vocabulary else ""
            )

        entries = {scored.token: Logprob(scored.logprob, scored.rank, text(scored.token))}
        for rank, (token, logprob) in enumerate(scored.top[: top or 0], start=1):
            entries.setdefault(token, Logprob(logprob, rank, text(token)))
        return entries

    def take_delta(self) -> RequestOutput | None:
        """With `best_of` there is none until all samples have ended."""
        samples = self.samples
        if self._chooses_best:
            if self.unfinished:
                return None
            samples = self._best_samples()
        # A stream makes one of these for each token, and keywords would double its cost.
        return RequestOutput(
            self.id,
            self.prompt.text,
            self.prompt.token_ids,
            self.prompt_logprobs,
            [delta for sample in samples if (delta := sample.take_delta())],
            not self.unfinished,
            self.samples[0].sequence.cached_tokens or 0,
            self._density,
            self._mass,
        )

    def _best_samples(self) -> list[Sample]:
        """A failure ranks first, so that it is seen."""
        ranked = sorted(
            self.samples, key=lambda s: (s.output.error is None, -s.output.cumulative_logprob)
        )
        for index, sample in enumerate(ranked):
            sample.output.index = index
        return ranked[: self.params.n]
