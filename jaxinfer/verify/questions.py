"""The prompts to answer, each as a run would ask it."""

from itertools import islice

import numpy as np

from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.workload import Job, Jobs
from jaxinfer.verify.numbers import TOP
from jaxinfer.verify.settings import ANSWER_TOKENS, FIRST_ROWS, MOST_SAMPLES, VerifySettings
from jaxinfer.verify.subject import Subject


def read_questions(subject: Subject, settings: VerifySettings, run: RunConfig | None) -> list[Job]:
    if run is None and subject.input_processor.vocabulary is None:
        return []
    jobs = Jobs(run or settings.run_of(subject.config, None), subject.llm)
    rows = list(islice(jobs.rows(), FIRST_ROWS))
    # Spread out, since a task's rows may be in order of length.
    count = min(len(rows), max(settings.samples, len(settings.prompt)))
    places = np.linspace(0, len(rows) - 1, count).round().astype(int)
    chosen = [_with_logprobs(jobs.make(rows[place]), settings) for place in places]
    if run is None:
        return [job for job in chosen if len(job.prompt.token_ids) < subject.longest]
    # A stream checks its input at once, and starts nothing until it is read.
    subject.llm.stream([job.prompt for job in chosen], [job.params for job in chosen]).close()
    return chosen


def _with_logprobs(job: Job, settings: VerifySettings) -> Job:
    params = job.params
    most = settings.max_tokens or params.max_tokens or max(ANSWER_TOKENS, params.min_tokens)
    changes = {
        "n": min(params.n, MOST_SAMPLES),
        "best_of": None,
        "max_tokens": most,
        "min_tokens": min(params.min_tokens, most),
        "logprobs": TOP,
        "prompt_logprobs": None if params.prompt_logprobs is None else TOP,
    }
    return job._replace(params=params.model_copy(update=changes))
