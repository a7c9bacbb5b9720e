"""Chooses the prompts that `verify` has the model answer, and builds them as a run would."""

from itertools import islice

import numpy as np

from jaxinfer.experiments.requests import RequestBuilder, RowRequest
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.verify.probes import NUM_LOGPROBS
from jaxinfer.verify.settings import (
    ANSWER_TOKENS,
    FIRST_ROWS,
    MAX_SAMPLES_PER_PROMPT,
    VerifySettings,
)
from jaxinfer.verify.subject import Subject


def read_questions(
    subject: Subject, settings: VerifySettings, run: RunConfig | None
) -> list[RowRequest]:
    """Returns a few of the run's requests, or the default questions if there is no run."""
    if run is None and subject.input_processor.vocabulary is None:
        return []
    builder = RequestBuilder(run or settings.run_of(subject.config, None), subject.llm)
    rows = list(islice(builder.rows(), FIRST_ROWS))
    # The chosen rows are spread evenly, since a task's rows may be in order of length.
    num_questions = min(len(rows), max(settings.samples, len(settings.prompt)))
    indices = np.linspace(0, len(rows) - 1, num_questions).round().astype(int)
    requests = [_with_logprobs(builder.build(rows[index]), settings) for index in indices]
    if run is None:
        # The user did not ask for the default questions, so one that does not fit is no error.
        return [request for request in requests if len(request.prompt.token_ids) < subject.longest]
    prompts = [request.prompt for request in requests]
    # A stream checks its input at once, and starts nothing until it is read.
    subject.llm.stream(prompts, [request.params for request in requests]).close()
    return requests


def _with_logprobs(request: RowRequest, settings: VerifySettings) -> RowRequest:
    params = request.params
    max_tokens = settings.max_tokens or params.max_tokens or max(ANSWER_TOKENS, params.min_tokens)
    changes: dict[str, object] = {
        "n": min(params.n, MAX_SAMPLES_PER_PROMPT),
        "best_of": None,
        "hidden_states": [],
        "hidden_states_pooling": None,
        "max_tokens": max_tokens,
        "min_tokens": min(params.min_tokens, max_tokens),
        "logprobs": NUM_LOGPROBS,
        "prompt_logprobs": None if params.prompt_logprobs is None else NUM_LOGPROBS,
    }
    return request._replace(params=params.model_copy(update=changes))
