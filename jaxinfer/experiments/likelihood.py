"""Answers multiple-choice questions with the continuation that the model finds likeliest."""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import TYPE_CHECKING, NamedTuple

from jaxinfer.config import SamplingParams
from jaxinfer.config.steering import SteeringVector
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput

if TYPE_CHECKING:
    from jaxinfer.llm import LLM


class Continuation(NamedTuple):
    token_ids: list[int]
    divisor: int  # Its logprob is divided by this before the choices are compared.

    def after(self, context: Prompt) -> Prompt:
        return Prompt(context.token_ids + self.token_ids)


@dataclass
class ChosenOutput(CompletionOutput):
    """Its text is the letter of the likeliest choice, and its tokens are that choice's."""

    choice_logprobs: list[float] = field(default_factory=list)


def stream_choices(
    llm: "LLM",
    questions: Sequence[tuple[Prompt, Sequence[Continuation]]],
    steering: list[SteeringVector],
) -> Generator[RequestOutput, None, None]:
    """Yields one output for each question, as `LLM.stream` would if it had sampled the choice."""
    # As for a generated answer, the cache is cut or read sparsely from the question's end on.
    config = llm.config
    splits = config.kv_compression or config.sparse_decode
    owners = []  # the question and the choice of each request
    prompts = []
    params = []
    for number, (context, continuations) in enumerate(questions):
        # The engine computes what comes before `prompt_logprobs_start` once for all choices.
        scoring = SamplingParams(
            temperature=0,
            max_tokens=1,
            prompt_logprobs=0,
            prompt_logprobs_start=len(context.token_ids),
            steering=steering,
            context_tokens=len(context.token_ids) if splits else None,
        )
        for choice, continuation in enumerate(continuations):
            owners.append((number, choice))
            prompts.append(continuation.after(context))
            params.append(scoring)

    finished: dict[int, dict[int, RequestOutput]] = defaultdict(dict)
    with closing(llm.stream(prompts, params)) as deltas:
        for delta in (delta for delta in deltas if delta.finished):
            number, choice = owners[int(delta.request_id)]
            context, continuations = questions[number]
            finished[number][choice] = delta
            if len(finished[number]) == len(continuations):
                results = [result for _, result in sorted(finished.pop(number).items())]
                yield replace(
                    results[0],
                    request_id=str(number),
                    prompt_token_ids=context.token_ids,
                    prompt_logprobs=None,
                    outputs=[_chosen(results, continuations)],
                )


def _chosen(results: list[RequestOutput], continuations: Sequence[Continuation]) -> ChosenOutput:
    for result in results:
        if (sample := result.outputs[0]).finish_reason in ("error", "abort"):
            return ChosenOutput(0, finish_reason=sample.finish_reason, error=sample.error)
    logprobs = list(map(_logprob, results))
    best = max(range(len(logprobs)), key=lambda n: logprobs[n] / continuations[n].divisor)
    return ChosenOutput(
        0,
        text=ascii_uppercase[best],
        answer=ascii_uppercase[best],
        token_ids=continuations[best].token_ids,
        finish_reason="stop",
        choice_logprobs=logprobs,
    )


def _logprob(result: RequestOutput) -> float:
    positions = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
    return math.fsum(entries[token].logprob for token, entries in positions if entries)
