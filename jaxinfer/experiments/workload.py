"""Turns a run's rows into requests for the engine, and the engine's outputs into predictions."""

import dataclasses
import hashlib
import pickle
from collections.abc import Container, Generator, Iterator
from contextlib import closing
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxinfer.config.sampling import ALL_LOGPROBS
from jaxinfer.experiments import hidden_states, prompt_date
from jaxinfer.experiments.adapters import describe_base
from jaxinfer.experiments.hashes import add_hashes, hash_of
from jaxinfer.experiments.input_hash import HashedInput
from jaxinfer.experiments.likelihood import stream_choices
from jaxinfer.experiments.manifest import SCORING_VERSION, Experiment, Manifest, package_versions
from jaxinfer.experiments.metrics.outcome import CACHE_FIGURES
from jaxinfer.experiments.progress import ENGINE_COUNTS, Progress
from jaxinfer.experiments.requests import RequestBuilder, RowRequest
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import SampleKey
from jaxinfer.experiments.thinking import thought_fields
from jaxinfer.outputs import CompletionOutput, RequestOutput, finished_samples
from jaxinfer.tasks import Prediction, Row

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

# The engine is given this much at a time, which bounds the memory whatever the input's size.
BATCH_SAMPLES = 4096
BATCH_TOKENS = 4 << 20
# A token with logprobs takes about this many times the memory of one without.
LOGPROB_WEIGHT = 16
# This lets a batch have 65,536 hidden states, which take 1 GiB at a hidden size of 4,096.
HIDDEN_STATE_WEIGHT = 64
UNCAPPED_OUTPUT_TOKENS = 1024  # An output without a cap is taken to be this long.


class FinishedSample(NamedTuple):
    row: Row
    prediction: Prediction  # It has no score yet.
    states: bytes | None  # the content of its file of hidden states


class Workload:
    """Tokenizes and checks every prompt before any runs, so that a bad row costs no generation.

    The tokens wait in `spool`, a temporary file, until their batch is due.
    """

    def __init__(
        self, config: RunConfig, llm: "LLM", done: Container[SampleKey], spool: IO[bytes]
    ) -> None:
        self._config = config
        self._llm = llm
        self._done = done
        self._spool = spool
        self._builder = RequestBuilder(config, llm)
        self.sampling = self._builder.sampling
        self._ids: list[str] = []
        self._caps: dict[int | None, None] = {}  # an ordered set
        self._hash = "0" * 64
        self._stats_before = llm.stats()
        self.pending_rows = 0
        self.pending_tokens = 0

        source = HashedInput(config.task)
        rows = tqdm(self._builder.rows(source), "tokenizing", unit="row", disable=None, leave=False)
        for position, row in enumerate(rows):
            if config.part.holds(position):
                try:
                    self._add(position, self._builder.build(row))
                except ValueError as error:
                    raise ValueError(f"{row.place}: {error}") from None
        self.input_hash = source.hash

    @property
    def engine_counts(self) -> list[float]:
        """Says how much each of ENGINE_COUNTS has grown during this workload."""
        now = self._llm.stats()
        return [getattr(now, name) - getattr(self._stats_before, name) for name in ENGINE_COUNTS]

    def keys(self) -> Iterator[SampleKey]:
        """Yields the key of every sample, in input order."""
        return ((row_id, index) for row_id in self._ids for index in range(self.sampling.n))

    def manifest(self, experiment: Experiment, code: dict[str, str]) -> Manifest:
        engine = prompt_date.as_recorded(self._llm, self._config.engine)
        stats = self._llm.stats()
        decided = {"engine": engine, "sampling": self.sampling, "task": self._config.task.pinned()}
        resolved = self._config.model_copy(update=decided)
        return Manifest(
            scoring_version=SCORING_VERSION,
            config=resolved.model_dump(mode="json"),
            experiment=experiment,
            model_revision=engine.revision,
            base_model=describe_base(self._config.engine),
            prompts_hash=self._hash,
            samples=len(self._ids) * self.sampling.n,
            token_caps=list(self._caps),
            versions=package_versions(),
            devices=list(stats.devices),
            attention_backend=stats.attention_backend,
            matmul_backend=stats.matmul_backend,
            original_rope_length=stats.original_rope_length,
            left_unquantized=list(stats.left_unquantized),
            code=code,
        )

    def run(self, progress: Progress) -> Generator[FinishedSample, None, None]:
        """Yields the samples that are not done yet, without their scores, as they finish."""
        for batch in self._batches():
            with closing(self._stream(batch)) as deltas:
                for output, sample in finished_samples(progress.watch(deltas)):
                    row = batch[int(output.request_id)].row
                    if (str(row.id), sample.index) not in self._done:
                        states = hidden_states.file_content(output, sample)
                        yield FinishedSample(row, self._prediction(row, output, sample), states)

    def _stream(self, batch: list[RowRequest]) -> Generator[RequestOutput, None, None]:
        if batch[0].continuations:
            questions = [(request.prompt, request.continuations) for request in batch]
            return stream_choices(self._llm, questions, self.sampling.steering)
        prompts = [request.prompt for request in batch]
        return self._llm.stream(prompts, [request.params for request in batch])

    def _add(self, position: int, request: RowRequest) -> None:
        row, prompt, params, continuations = request
        tokens = np.array(prompt.token_ids, "<i4")
        content = [position, row.id, row.ground_truth, hashlib.sha256(tokens.data).hexdigest()]
        self._hash = add_hashes(self._hash, hash_of([*content, *continuations]))
        self._ids.append(str(row.id))
        self._caps[row.max_tokens] = None
        if all((str(row.id), index) in self._done for index in range(self.sampling.n)):
            return
        # A stream checks its input at once, and starts nothing until it is read.
        self._llm.stream(request.longest_prompt, params.model_copy(update={"n": 1})).close()
        bare = dataclasses.replace(prompt, token_ids=[], text=None)
        pickle.dump((self._row_to_keep(request), bare, tokens, continuations), self._spool)
        self.pending_rows += 1
        self.pending_tokens += len(tokens)

    def _row_to_keep(self, request: RowRequest) -> Row:
        """Drops what scoring will not need, since a row's content can be a whole book."""
        task = self._config.task
        row = request.row
        prompt = {"prompt": self._builder.prompt_text(request)} if task.keep_prompt else {}
        return dataclasses.replace(
            row,
            content=row.content if "name" in task.imports else None,
            labels=row.labels | prompt,
            columns=row.columns if task.reads_columns else {},
        )

    def _batches(self) -> Iterator[list[RowRequest]]:
        self._spool.seek(0)
        samples_per_row = self.sampling.best_of or self.sampling.n
        token_weight = samples_per_row
        if self.sampling.prompt_logprobs is not None:
            token_weight += LOGPROB_WEIGHT
        batch = []
        num_tokens = 0
        for _ in range(self.pending_rows):
            row, bare, tokens, continuations = pickle.load(self._spool)
            prompt = dataclasses.replace(bare, token_ids=tokens.tolist())
            batch.append(RowRequest(row, prompt, self._builder.params(row, prompt), continuations))
            num_tokens += token_weight * len(tokens) * (len(continuations) or 1)
            num_tokens += self._weight_of_arrays(len(tokens), row.max_tokens)
            if num_tokens >= BATCH_TOKENS or len(batch) * samples_per_row >= BATCH_SAMPLES:
                yield batch
                batch = []
                num_tokens = 0
        if batch:
            yield batch

    def _weight_of_arrays(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Counts a row's hidden states and whole-vocabulary logprobs as so many plain tokens."""
        sampling = self.sampling
        output_tokens = (sampling.best_of or sampling.n) * (max_tokens or UNCAPPED_OUTPUT_TOKENS)
        weight = 0
        if not sampling.hidden_states_pooling:
            num_states = len(sampling.hidden_states) * (prompt_tokens + output_tokens)
            weight += HIDDEN_STATE_WEIGHT * num_states
        positions = prompt_tokens * (sampling.prompt_logprobs == ALL_LOGPROBS)
        positions += output_tokens * (sampling.logprobs == ALL_LOGPROBS)
        if positions:
            weight += positions * len(self._llm.get_tokenizer())
        return weight

    def _prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        prediction: Prediction = {
            "id": row.id,
            "index": sample.index,
            "prediction": sample.answer,
            "token_ids": sample.token_ids,
            "finish_reason": sample.finish_reason,
            "looping": sample.looping,
            "prompt_tokens": len(request.prompt_token_ids),
            **thought_fields(sample),
            **row.labels,
            **self._config.task.prediction(row, request, sample),
        }
        if self._config.engine.sparse_attention:
            density = request.attention_density
            prediction["attention_density"] = density and round(density, 6)
        if request.kv_bytes_kept is not None:
            prediction |= {name: round(getattr(request, name), 6) for name in CACHE_FIGURES}
        if request.attention_mass:
            prediction["attention_mass"] = np.round(request.attention_mass, 4).tolist()
        if sample.error:
            prediction["error"] = sample.error
        logprobs = {"logprobs": sample.logprobs, "prompt_logprobs": request.prompt_logprobs}
        if "token_logprobs" in prediction and not self.sampling.prompt_logprobs:
            del logprobs["prompt_logprobs"]  # They would repeat `token_logprobs`.
        for name, positions in logprobs.items():
            if positions is not None:
                prediction[name] = [
                    {token: entry.logprob for token, entry in entries.items()} if entries else None
                    for entries in positions
                ]
        return prediction
