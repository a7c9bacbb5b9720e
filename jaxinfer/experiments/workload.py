"""A run's prompts: tokenized and checked before any is run, and kept on disk until their turn."""

import dataclasses
import hashlib
import pickle
from collections.abc import Container, Generator, Iterator
from contextlib import closing
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxinfer.config import SamplingParams
from jaxinfer.experiments.hashes import add_hashes, hash_of
from jaxinfer.experiments.input_hash import HashedInput
from jaxinfer.experiments.manifest import SCORING_VERSION, Experiment, Manifest, package_versions
from jaxinfer.experiments.progress import ENGINE_COUNTS, Progress
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import SampleKey
from jaxinfer.experiments.tasks.base import Encoder, Prediction, Row
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput, finished_samples

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

# The engine is given this much at a time, which bounds the memory whatever the input's size.
BATCH_SAMPLES, BATCH_TOKENS = 4096, 4 << 20
# A token with logprobs takes about this many times the memory of one without.
LOGPROB_WEIGHT = 16


class Job(NamedTuple):
    row: Row
    prompt: Prompt
    params: SamplingParams


class Jobs:
    """From a run's rows to what the engine is asked."""

    def __init__(self, config: RunConfig, llm: "LLM") -> None:
        self._task, self._seed, sampling = config.task, config.seed, config.sampling
        if sampling is None or config.samples_as_the_model_recommends:
            sampling = llm.get_default_sampling_params()
        self.sampling = sampling.model_copy(update={"seed": self._seed})
        self._encoder = Encoder(llm, config.task.uses_chat)

    def rows(self, source: HashedInput | None = None) -> Iterator[Row]:
        return self._task.rows(self._encoder, source)

    def make(self, row: Row) -> Job:
        row = dataclasses.replace(row, max_tokens=self.sampling.max_tokens or row.max_tokens)
        row, prompt = self._task.encode(row, self._encoder, self._seed)
        return Job(row, prompt, self.params(row))

    def params(self, row: Row) -> SamplingParams:
        # From the row's id and not its position, so that a part of a run agrees with the whole.
        seed = int(hash_of([self._seed, str(row.id)])[:16], 16)
        return self.sampling.model_copy(update={"seed": seed, "max_tokens": row.max_tokens})


class Workload:
    def __init__(
        self, config: RunConfig, llm: "LLM", done: Container[SampleKey], spool: IO[bytes]
    ) -> None:
        self._config, self._llm, self._done, self._spool = config, llm, done, spool
        self._jobs = Jobs(config, llm)
        self.sampling = self._jobs.sampling
        self._ids: list[str] = []
        self._caps: dict[int | None, None] = {}
        self._hash = "0" * 64
        self._stats_before = llm.stats()
        self.pending_rows = self.pending_tokens = 0

        source = HashedInput(config.task)
        rows = tqdm(self._jobs.rows(source), "tokenizing", unit="row", disable=None, leave=False)
        for position, row in enumerate(rows):
            if config.part.holds(position):
                try:
                    self._add(position, *self._jobs.make(row))
                except ValueError as error:
                    raise ValueError(f"{row.where or f'row {row.id!r}'}: {error}") from None
        self.input_hash = source.hash

    @property
    def engine_counts(self) -> list[float]:
        now = self._llm.stats()
        return [getattr(now, name) - getattr(self._stats_before, name) for name in ENGINE_COUNTS]

    def keys(self) -> Iterator[SampleKey]:
        """In input order."""
        return ((row_id, index) for row_id in self._ids for index in range(self.sampling.n))

    def manifest(self, experiment: Experiment) -> Manifest:
        engine, stats = self._llm.config, self._llm.stats()
        resolved = self._config.model_copy(update={"engine": engine, "sampling": self.sampling})
        return Manifest(
            scoring_version=SCORING_VERSION,
            config=resolved.model_dump(mode="json"),
            experiment=experiment,
            model_revision=engine.revision,
            prompts_hash=self._hash,
            samples=len(self._ids) * self.sampling.n,
            token_caps=list(self._caps),
            versions=package_versions(),
            devices=list(stats.devices),
            attention_backend=stats.attention_backend,
            original_rope_length=stats.original_rope_length,
        )

    def run(self, progress: Progress) -> Generator[Prediction, None, None]:
        """Yields the samples that are not done yet, as they finish."""
        for jobs in self._batches():
            deltas = self._llm.stream([job.prompt for job in jobs], [job.params for job in jobs])
            with closing(deltas):
                for request, sample in finished_samples(progress.watch(deltas)):
                    row = jobs[int(request.request_id)].row
                    if (str(row.id), sample.index) not in self._done:
                        yield self._prediction(row, request, sample)

    def _add(self, position: int, row: Row, prompt: Prompt, params: SamplingParams) -> None:
        tokens = np.array(prompt.token_ids, "<i4")
        content = [position, row.id, row.ground_truth, hashlib.sha256(tokens.data).hexdigest()]
        self._hash = add_hashes(self._hash, hash_of(content))
        self._ids.append(str(row.id))
        self._caps[row.max_tokens] = None
        if all((str(row.id), index) in self._done for index in range(self.sampling.n)):
            return
        # A stream checks its input at once, and starts nothing until it is read.
        self._llm.stream(prompt, params.model_copy(update={"n": 1})).close()
        bare = dataclasses.replace(prompt, token_ids=[], text=None)
        pickle.dump((dataclasses.replace(row, content=None), bare, tokens), self._spool)
        self.pending_rows += 1
        self.pending_tokens += len(tokens)

    def _batches(self) -> Iterator[list[Job]]:
        self._spool.seek(0)
        drawn = self.sampling.best_of or self.sampling.n
        weight = drawn + LOGPROB_WEIGHT * (self.sampling.prompt_logprobs is not None)
        jobs, size = [], 0
        for left in reversed(range(self.pending_rows)):
            row, bare, tokens = pickle.load(self._spool)
            prompt = dataclasses.replace(bare, token_ids=tokens.tolist())
            jobs.append(Job(row, prompt, self._jobs.params(row)))
            size += weight * len(tokens)
            if not left or size >= BATCH_TOKENS or len(jobs) * drawn >= BATCH_SAMPLES:
                yield jobs
                jobs, size = [], 0

    def _prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        prediction: Prediction = {
            "id": row.id,
            "index": sample.index,
            "prediction": sample.text,
            "token_ids": sample.token_ids,
            "finish_reason": sample.finish_reason,
            "looping": sample.looping,
            "prompt_tokens": len(request.prompt_token_ids),
            **row.labels,
            **self._config.task.prediction(row, request, sample),
        }
        if self._config.engine.sparse_attention:
            density = request.attention_density
            prediction["attention_density"] = density and round(density, 6)
        if request.attention_mass:
            prediction["attention_mass"] = np.round(request.attention_mass, 4).tolist()
        if sample.error:
            prediction["error"] = sample.error
        logprobs = {"logprobs": sample.logprobs, "prompt_logprobs": request.prompt_logprobs}
        if "token_logprobs" in prediction and not self.sampling.prompt_logprobs:
            del logprobs["prompt_logprobs"]  # it would say the same again
        for name, positions in logprobs.items():
            if positions is not None:
                prediction[name] = [
                    {token: entry.logprob for token, entry in entries.items()} if entries else None
                    for entries in positions
                ]
        return prediction
