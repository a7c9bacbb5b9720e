"""A request for `n` samples: when each one stops, and its text and logprobs so far."""

import dataclasses
from collections import deque
from typing import TYPE_CHECKING

from jaxinfer.config import SamplingParams
from jaxinfer.engine.request import Request
from jaxinfer.outputs import CompletionOutput, FinishReason, Prompt, RequestOutput
from jaxinfer.scheduler.batch import ScoredTokens
from jaxinfer.scheduler.sequence import Sequence
from jaxinfer.text.output_text import OutputText
from jaxinfer.text.repetition import LoopDetector
from jaxinfer.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar


class SamplingRequest(Request):
    """The first sample's sequence runs the prompt, and the others fork from it."""

    params: SamplingParams
    completions: list["Sample"]

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        first: Sequence,
        vocabulary: Vocabulary | None,
        eos_ids: frozenset[int],
        grammar: "Grammar | None",
    ) -> None:
        super().__init__(request_id, prompt, first, vocabulary)
        self.params = params
        self.eos_ids = eos_ids
        self.num_unfinished = params.best_of or params.n
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
            first.needs_prompt_logprobs = True
        indices = range(1, self.num_unfinished)
        siblings = [first.make_sibling(index, first.max_length) for index in indices]
        first.pending_forks = deque(siblings) if siblings else None
        self.completions = [Sample(self, sequence, grammar) for sequence in (first, *siblings)]

    @property
    def is_finished(self) -> bool:
        return not self.num_unfinished

    def take_delta(self) -> RequestOutput | None:
        """With `best_of` there is none until all samples have ended."""
        samples = self.completions
        if len(samples) > self.params.n:
            if self.num_unfinished:
                return None
            samples = self._best_samples()
        return self._output([delta for sample in samples if (delta := sample.take_delta())])

    def _best_samples(self) -> list["Sample"]:
        """A failure ranks first, so that it is seen."""

        def rank(sample: Sample) -> tuple[bool, float]:
            return sample.output.error is None, -sample.output.cumulative_logprob

        ranked = sorted(self.completions, key=rank)
        for index, sample in enumerate(ranked):
            sample.output.index = index
        return ranked[: self.params.n]


class Sample:
    """Text is decoded only when it is asked for, unless something in it could end the sample."""

    def __init__(
        self, request: SamplingRequest, sequence: Sequence, grammar: "Grammar | None"
    ) -> None:
        params = sequence.params
        self.request = request
        self.sequence = sequence
        self.output = CompletionOutput(sequence.index)
        if params.logprobs is not None:
            self.output.logprobs = []
        self._grammar = grammar and grammar.copy()
        if grammar:
            sequence.grammar_mask = grammar.banned
        self._text = OutputText(request.vocabulary, params)
        self._loops = LoopDetector(self.output.token_ids)
        self._eos_ids = frozenset() if params.ignore_eos else request.eos_ids
        self._stop_ids = self._eos_ids.union(params.stop_token_ids)
        self._may_end_early = bool(grammar or params.stop or params.stop_on_repetition)
        self._num_decoded = 0
        self._num_sent = 0
        self._has_sent_finish = False

    def add(self, sampled: ScoredTokens, row: int) -> bool:
        """Takes the next token, and returns whether it was the last. A stop outranks the limit."""
        sequence = self.sequence
        output = self.output
        token = sampled.token_ids[row]
        output.token_ids.append(token)
        output.cumulative_logprob += sampled.logprobs[row]
        if output.logprobs is not None:
            output.logprobs.append(self.request.describe(sampled.at(row), sequence.params.logprobs))

        if token in self._stop_ids:
            self._decode_until(len(output.token_ids) - 1)
            self._num_decoded += 1
            if sequence.params.include_stop_str_in_output:
                self._text.add(token, may_stop=False)
            self.finish("stop", stop_reason=None if token in self._eos_ids else token)
        elif self._may_end_early:
            self._add_and_look_for_an_end(token)
        if len(sequence.token_ids) >= sequence.max_length and not output.finish_reason:
            self.finish("length")
        return output.finish_reason is not None

    def finish(
        self,
        reason: FinishReason,
        *,
        stop_reason: int | str | None = None,
        error: str | None = None,
    ) -> None:
        output = self.output
        if output.finish_reason:
            return
        self._decode_until(len(output.token_ids))
        self._text.finish()
        output.looping = self._loops.looping()
        output.finish_reason = reason
        output.stop_reason = stop_reason
        output.error = error
        self.request.num_unfinished -= 1

    def take_delta(self) -> CompletionOutput | None:
        output = self.output
        start = self._num_sent
        token_ids = output.token_ids[start:]
        if self._has_sent_finish or not (token_ids or output.finish_reason):
            return None
        text = self._text.extend_and_take(output.token_ids[self._num_decoded :])
        self._num_sent = self._num_decoded = len(output.token_ids)
        logprobs = None if output.logprobs is None else output.logprobs[start:]
        if not output.finish_reason:
            return CompletionOutput(
                output.index, text, token_ids, logprobs, output.cumulative_logprob
            )
        self._has_sent_finish = True
        return dataclasses.replace(output, text=text, token_ids=token_ids, logprobs=logprobs)

    def _decode_until(self, end: int) -> None:
        self._text.extend(self.output.token_ids[self._num_decoded : end])
        self._num_decoded = end

    def _add_and_look_for_an_end(self, token: int) -> None:
        params = self.sequence.params
        may_stop = len(self.output.token_ids) > params.min_tokens
        stop = self._text.add(token, may_stop)
        self._num_decoded += 1
        try:
            is_complete = self._follow_grammar(token)
        except ValueError as error:
            self.finish("error", error=str(error))
            return
        if stop or is_complete:
            self.finish("stop", stop_reason=stop)
        elif params.stop_on_repetition and may_stop and self._loops.looping():
            self.finish("repetition")

    def _follow_grammar(self, token: int) -> bool:
        """Returns whether the grammar allows nothing more."""
        if not self._grammar:
            return False
        self._grammar.add(token)
        self.sequence.grammar_mask = self._grammar.banned
        return self._grammar.is_complete
