"""A request for `n` samples: when each one stops, and its text and logprobs so far."""

import dataclasses
import sys
from collections import deque

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.engine.extras_input import needs_prompt_states
from jaxinfer.engine.output_rules import OutputRules
from jaxinfer.engine.request import Request
from jaxinfer.engine.state_collector import StateCollector
from jaxinfer.outputs import CompletionOutput, FinishReason, RequestOutput
from jaxinfer.scheduler.batch import ScoredTokens
from jaxinfer.scheduler.sequence import Sequence
from jaxinfer.text.harmony.constraint import ChannelConstraint
from jaxinfer.text.repetition import LoopDetector
from jaxinfer.text.thought import Phase
from jaxinfer.text.thought_constraint import ThoughtConstraint


class SamplingRequest(Request):
    """The first sample's sequence runs the prompt, and the others fork from it."""

    params: SamplingParams
    completions: list["Sample"]

    def __init__(
        self, request_id: str, params: SamplingParams, first: Sequence, rules: OutputRules
    ) -> None:
        super().__init__(request_id, first, rules)
        self.params = params
        self.num_unfinished = params.best_of or params.n
        if params.prompt_logprobs is not None:
            num_unscored = min(max(1, params.prompt_logprobs_start), first.prompt_length)
            self.prompt_logprobs = [None] * num_unscored
            first.needs_prompt_logprobs = True
        first.needs_prompt_states = needs_prompt_states(params)
        indices = range(1, self.num_unfinished)
        siblings = [first.make_sibling(index, first.max_length) for index in indices]
        first.pending_forks = deque(siblings) if siblings else None
        self.completions = [Sample(self, sequence) for sequence in (first, *siblings)]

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
    """Text is decoded only when it is asked for, unless it could end the sample or its thought."""

    def __init__(self, request: SamplingRequest, sequence: Sequence) -> None:
        params = sequence.params
        rules = request.rules
        self.request = request
        self.sequence = sequence
        self.output = CompletionOutput(sequence.index)
        if params.logprobs is not None:
            self.output.logprobs = []
        self._thought = rules.new_thought()
        self._text = rules.new_text(params, self._thought)
        self._constraint = rules.new_constraint(params, self._thought)
        self._bans = rules.bans if rules.bans and rules.bans.depends_on_output else None
        self._states = rules.new_states(params)
        self._raw_logprob = 0.0  # The sum so far, if `cumulative_logprob` is of processed logits.
        self._set_mask()
        self._loops = LoopDetector(self.output.token_ids)
        self._eos_ids = rules.eos_ids
        self._stop_ids = self._eos_ids.union(params.stop_token_ids)
        may_end_early = (
            rules.grammar or rules.stop_words or params.stop or params.stop_on_repetition
        )
        self._reads_every_token = bool(
            may_end_early or (self._thought and self._thought.reads_whole_output)
        )
        self._max_length = sequence.max_length
        self._awaits_answer = self._thought is not None
        if not self._awaits_answer:
            self._limit_answer(num_earlier_tokens=0)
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
        if sampled.raw_logprobs:
            self._raw_logprob += sampled.raw_logprobs[row]
        else:
            self._raw_logprob = output.cumulative_logprob
        if self._states:
            self._add_states(self._states, sampled.states[row][None])

        if token in self._stop_ids:
            self._decode_until(len(output.token_ids) - 1)
            self._num_decoded += 1
            if sequence.params.include_stop_str_in_output:
                self._text.add(token, may_stop=False)
            self.finish("stop", stop_reason=None if token in self._eos_ids else token)
        elif self._reads_every_token or self._awaits_answer:
            self._add_and_look_for_an_end(token)
        if len(sequence.token_ids) >= self._max_length and not output.finish_reason:
            self.finish("length")
        if (self._constraint or self._bans) and not output.finish_reason:
            self._set_mask()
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
        if output.finish_reason:
            self._has_sent_finish = True
            delta = dataclasses.replace(output, text=text, token_ids=token_ids, logprobs=logprobs)
        else:
            delta = CompletionOutput(
                output.index, text, token_ids, logprobs, output.cumulative_logprob
            )
        delta.answer = text
        if self._thought:
            self._thought.describe(delta)
        if self._states and (output.finish_reason or not self._states.is_pooled):
            delta.hidden_states = self._states.take()
        if not self.sequence.params.detokenize:  # A grammar or a budget may have needed the text.
            delta.text = delta.answer = ""
            delta.reasoning = None
        return delta

    def _add_states(self, collector: StateCollector, states: np.ndarray) -> None:
        collector.add(states)
        if len(self.output.token_ids) == 1:  # It was sampled from the prompt's last token.
            self.request.record_prompt_states(self.sequence.prompt_length - 1, states)

    def _decode_until(self, end: int) -> None:
        self._text.extend(self.output.token_ids[self._num_decoded : end])
        self._num_decoded = end

    def _add_and_look_for_an_end(self, token: int) -> None:
        params = self.sequence.params
        may_stop = len(self.output.token_ids) > params.min_tokens
        stop = self._text.add(token, may_stop)
        self._num_decoded += 1
        if self._awaits_answer:
            self._look_for_the_answer()
        try:
            is_complete = self._follow_constraint(token)
        except ValueError as error:
            self.finish("error", error=str(error))
            return
        if stop or is_complete:
            self.finish("stop", stop_reason=stop)
        elif params.stop_on_repetition and may_stop and self._loops.looping():
            self.finish("repetition")

    def _look_for_the_answer(self) -> None:
        if self._thought and self._thought.phase is Phase.ANSWER:
            self._awaits_answer = False
            self._limit_answer(len(self.output.token_ids) - 1 if self._thought.has_lead_in else 0)

    def _limit_answer(self, num_earlier_tokens: int) -> None:
        if limit := self.sequence.params.max_answer_tokens:
            end = self.sequence.prompt_length + num_earlier_tokens + limit
            self._max_length = min(self._max_length, end)

    def _follow_constraint(self, token: int) -> bool:
        """Returns whether a grammar allows nothing more."""
        if not self._constraint:
            return False
        if isinstance(self._constraint, ThoughtConstraint | ChannelConstraint):
            self._constraint.add(token, self._raw_logprob)
        else:
            self._constraint.add(token)
        return self._constraint.is_complete

    def _set_mask(self) -> None:
        sequence = self.sequence
        constraint = self._constraint
        mask = constraint.banned if constraint else None
        num_free_tokens = constraint.num_free_tokens if constraint else sys.maxsize
        if self._bans:
            mask = self._bans.after(self.output.token_ids, mask)
        if self._bans or sequence.params.logits_processors:
            num_free_tokens = 0
        position = sequence.prompt_length + len(self.output.token_ids)
        sequence.token_mask = mask
        sequence.first_masked_position = min(position + num_free_tokens, sys.maxsize)
