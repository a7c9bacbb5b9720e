"""Turns a run's rows into requests for the engine, and the engine's outputs into predictions."""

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
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput, finished_samples
from jaxinfer.tasks import Encoder, Model, Prediction, Row

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

# The engine is given this much at a time, which bounds the memory whatever the input's size.
BATCH_SAMPLES = 4096
BATCH_TOKENS = 4 << 20
# A token with logprobs takes about this many times the memory of one without.
LOGPROB_WEIGHT = 16


class RowRequest(NamedTuple):
    """A row, with the prompt and the sampling parameters that the engine gets for it."""

    row: Row
    prompt: Prompt
    params: SamplingParams


class RequestBuilder:
    """Builds the request for each row. `verify` uses it too, to ask exactly what a run would."""

    def __init__(self, config: RunConfig, llm: Model) -> None:
        self._task = config.task
        self._seed = config.seed
        sampling = config.sampling
        if sampling is None or config.samples_as_the_model_recommends:
            sampling = llm.get_default_sampling_params()
        self.sampling = sampling.model_copy(update={"seed": self._seed})
        self._encoder = Encoder(llm, config.task.uses_chat)

    def rows(self, source: HashedInput | None = None) -> Iterator[Row]:
        return self._task.rows(self._encoder, source)

    def build(self, row: Row) -> RowRequest:
        row = dataclasses.replace(row, max_tokens=self.sampling.max_tokens or row.max_tokens)
        row, prompt = self._task.encode(row, self._encoder, self._seed)
        return RowRequest(row, prompt, self.params(row))

    def prompt_text(self, request: RowRequest) -> str:
        """Returns the prompt as the model reads it, chat template included."""
        if request.prompt.text is None or "truncated_tokens" in request.row.labels:
            return self._encoder.tokenizer.decode(request.prompt.token_ids)
        return request.prompt.text

    def params(self, row: Row) -> SamplingParams:
        # The seed comes from the row's id and not its position, so a shard agrees with the whole.
        seed = int(hash_of([self._seed, str(row.id)])[:16], 16)
        return self.sampling.model_copy(update={"seed": seed, "max_tokens": row.max_tokens})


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
                    raise ValueError(f"{row.where or f'row {row.id!r}'}: {error}") from None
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
        engine = self._llm.config
        stats = self._llm.stats()
        decided = {"engine": engine, "sampling": self.sampling, "task": self._config.task.pinned()}
        resolved = self._config.model_copy(update=decided)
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
            matmul_backend=stats.matmul_backend,
            original_rope_length=stats.original_rope_length,
            left_unquantized=list(stats.left_unquantized),
            code=code,
        )

    def run(self, progress: Progress) -> Generator[tuple[Row, Prediction], None, None]:
        """Yields the samples that are not done yet, without their scores, as they finish."""
        for batch in self._batches():
            prompts = [request.prompt for request in batch]
            params = [request.params for request in batch]
            with closing(self._llm.stream(prompts, params)) as deltas:
                for output, sample in finished_samples(progress.watch(deltas)):
                    row = batch[int(output.request_id)].row
                    if (str(row.id), sample.index) not in self._done:
                        yield row, self._prediction(row, output, sample)

    def _add(self, position: int, request: RowRequest) -> None:
        row, prompt, params = request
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
        pickle.dump((self._row_to_keep(request), bare, tokens), self._spool)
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
            row, bare, tokens = pickle.load(self._spool)
            prompt = dataclasses.replace(bare, token_ids=tokens.tolist())
            batch.append(RowRequest(row, prompt, self._builder.params(row)))
            num_tokens += token_weight * len(tokens)
            if num_tokens >= BATCH_TOKENS or len(batch) * samples_per_row >= BATCH_SAMPLES:
                yield batch
                batch = []
                num_tokens = 0
        if batch:
            yield batch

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
            del logprobs["prompt_logprobs"]  # They would repeat `token_logprobs`.
        for name, positions in logprobs.items():
            if positions is not None:
                prediction[name] = [
                    {token: entry.logprob for token, entry in entries.items()} if entries else None
                    for entries in positions
                ]
        return prediction
