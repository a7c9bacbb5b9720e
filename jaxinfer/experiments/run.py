"""Executes one run: starts it, resumes it, merges its parts, or reports it if it is finished."""

import errno
import gc
import logging
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, TYPE_CHECKING, NamedTuple

from jaxinfer.config import EngineConfig
from jaxinfer.experiments.folder_lock import FolderBusy, FolderError, locked
from jaxinfer.experiments.input_hash import INPUT
from jaxinfer.experiments.manifest import (
    PROMPT_DATE,
    REASONING_PARSER,
    SCORING_VERSION,
    SPECIAL_TOKENS,
    Manifest,
    identify,
)
from jaxinfer.experiments.metrics import Metrics, compute_metrics
from jaxinfer.experiments.metrics.warnings import idle_cache_methods
from jaxinfer.experiments.model_hashes import MODEL_CONTENT, file_stamps, model_hashes
from jaxinfer.experiments.parts import Parts, part_folder
from jaxinfer.experiments.progress import Progress
from jaxinfer.experiments.prompt_date import with_date
from jaxinfer.experiments.report import write_run_report
from jaxinfer.experiments.rescore import rescored
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import MANIFEST, METRICS, RunFolder, SampleKey
from jaxinfer.experiments.scorer import Scorer
from jaxinfer.experiments.scoring_checks import check_references, require_columns
from jaxinfer.experiments.workload import Workload
from jaxinfer.tasks import Prediction, Task

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

logger = logging.getLogger(__name__)

# A part that ends locks the whole folder for a moment, so a part that starts waits this long.
TIDY_UP_SECONDS = 2


class Result(NamedTuple):
    folder: RunFolder
    manifest: Manifest
    metrics: Metrics


class Models:
    """Keeps the last model, for the next run that has the same engine settings."""

    def __init__(self) -> None:
        self._loaded: tuple[EngineConfig, LLM] | None = None

    def load(self, config: EngineConfig) -> "LLM":
        if self._loaded and self._loaded[0] == config:
            # A run's bits and speed must not depend on the runs before it.
            self._loaded[1].reset_prefix_cache()
            return self._loaded[1]
        from jaxinfer.llm import LLM  # Imported late, so that bad input does not wait for JAX.

        self._loaded = None
        gc.collect()  # Two models may not fit in memory.
        logger.info("loading %s", config.model)
        self._loaded = config, LLM(**config.model_dump())
        return self._loaded[1]


class Run:
    def __init__(self, config: RunConfig, date: str) -> None:
        """Refuses bad input, and a folder that holds something else, without loading the model.

        The chat template takes `date` for today, unless the config has a date of its own.
        """
        self._config = config
        self._date = date
        self._experiment = identify(config)
        self._scorer = Scorer(config.task, config.sampling.n if config.sampling else 1)
        with self._scorer:
            self._code = self._scorer.code
            self._warnings = check_references(self._scorer, config.task.read())
        for warning in self._warnings:
            logger.warning("warning: %s", warning)
        require_columns(config.task)
        self._whole = RunFolder(config.folder)
        # This process writes its rows here: in its part's folder, if the run is split.
        self._folder = part_folder(config.folder, config.part) if config.shard else self._whole
        if not self._whole.manifest_of(self._experiment):
            self._parts()  # Reading the parts refuses those of another experiment.

    def execute(self, models: Models) -> Result | None:
        """If the model spans hosts, only the first host writes. The others return None."""
        # Only once it has joined the others does a host know whether it is the first.
        if self._config.engine.distributed:
            llm = self._load(models)
            cluster = llm.config.distributed
            if cluster and cluster.process_id:
                self._follow(llm)
                return None
        with self._scorer, _explaining_a_full_disk():
            return self._execute_part(models) if self._config.shard else self._execute_whole(models)

    def _execute_whole(self, models: Models) -> Result:
        if finished := self._finished(self._whole):
            return finished
        with locked(self._whole.path):
            parts = self._parts()
            if not parts.manifests:
                return self._complete(models)
            if unfinished := parts.unfinished():
                raise ValueError(
                    f"'{self._whole.path}' holds a split run, and {len(unfinished)} of its "
                    f"{len(parts.shards)} parts are unfinished; go on with "
                    f"shard={unfinished[0].number}/{unfinished[0].of}"
                )
            return self._merge(parts)

    def _execute_part(self, models: Models) -> Result:
        if finished := self._finished(self._whole):
            return finished
        with (
            locked(self._whole.path, shared=True, wait_seconds=TIDY_UP_SECONDS),
            locked(self._folder.path),
        ):
            if self._whole.manifest_of(self._experiment) and not self._parts().manifests:
                raise FolderError(self._whole.path, "holds this run unsplit and unfinished")
            result = self._finished(self._folder) or self._complete(models)
        parts = self._parts()
        if unfinished := parts.unfinished():
            logger.info("%d of %d parts are still to finish", len(unfinished), len(parts.shards))
        else:
            # While other parts hold the folder, the last of them will merge.
            with suppress(FolderBusy), locked(self._whole.path):
                return self._merge(parts)
        return result

    def _follow(self, llm: "LLM") -> None:
        """Makes the calls that the first host makes, which it knows from the same folder."""
        if self._finished(self._whole) or (self._folder is self._whole and self._parts().manifests):
            return
        with tempfile.TemporaryFile() as spool:
            workload = self._tokenize(llm, self._folder.whole_samples(), spool)
            for _ in workload.run(Progress(0, 0, 0)):
                pass

    def _load(self, models: Models) -> "LLM":
        """Refuses a model that is not the one that was hashed, perhaps hours ago in a sweep."""
        engine = self._config.engine
        stamps = file_stamps(engine)
        llm = models.load(with_date(engine, self._date))
        for key, digest in model_hashes(engine).items():
            if digest != self._experiment.get(key):
                raise _changed(key)
        # A file that was changed and then put back has its old hash, but the model may not.
        if edited := stamps.items() ^ file_stamps(engine).items():
            raise _changed(f"'{min(edited)[0]}'")
        return llm

    def _tokenize(self, llm: "LLM", done: Container[SampleKey], spool: IO[bytes]) -> Workload:
        workload = Workload(self._config, llm, done, spool)
        if workload.input_hash != self._experiment[INPUT]:
            raise _changed(INPUT)
        return workload

    def _parts(self) -> Parts:
        count = self._config.part.of if self._config.shard else None
        return Parts(self._whole.path, self._experiment, count)

    def _finished(self, folder: RunFolder) -> Result | None:
        """Returns the result of a folder that is already finished, without changing its files."""
        manifest = folder.manifest_of(self._experiment)
        if manifest and (metrics := folder.final_metrics(manifest)):
            if difference := manifest.difference_in_thinking(self._config):
                raise folder.different(difference)
            if manifest.code != self._code:
                raise ValueError(
                    f"the task's code has changed since the run in '{folder.path}' finished; "
                    f"to score its outputs again, use `jaxinfer score`, or delete {METRICS} and "
                    "run this again; to generate new ones, choose another output_dir"
                )
            logger.info("%s is already finished", folder.path)
            if manifest.scoring_version < SCORING_VERSION:
                predictions = map(self._config.task.upgraded, folder.predictions())
                metrics = _metrics(predictions, manifest, metrics["speed"])
                metrics["warnings"].append(
                    "these figures are scored anew, and the folder's files keep an older "
                    f"jaxinfer's; to replace those, delete {METRICS} and run this again. If the "
                    "model has LongRoPE or dynamic NTK, its outputs were wrong, so use a new folder"
                )
            return Result(folder, manifest, metrics)
        return None

    def _complete(self, models: Models) -> Result:
        """Loads the model only if predictions are missing. Deleting metrics.json thus rescores."""
        folder = self._folder
        manifest = folder.manifest_of(self._experiment)
        speed = None
        if manifest and folder.has_all_predictions(manifest) and not folder.missing_states():
            folder.tidy()
        else:
            manifest, speed = self._generate(models)
        return self._conclude(folder, manifest, speed)

    def _generate(self, models: Models) -> tuple[Manifest, Metrics | None]:
        """Writes the missing predictions, and returns the manifest and the speed."""
        folder = self._folder
        done = folder.whole_samples()
        with tempfile.TemporaryFile() as spool:
            workload = self._tokenize(self._load(models), done, spool)
            # Where there are no locks, another run may have taken the folder in the meantime.
            earlier = folder.manifest_of(self._experiment)
            manifest = workload.manifest(self._experiment, self._code)
            if earlier and done:
                manifest = self._resumed(earlier, manifest)
                logger.info("resuming after %d of %d samples", len(done), manifest.samples)
            folder.begin(manifest)
            progress = Progress(workload.pending_rows, workload.sampling.n, workload.pending_tokens)
            with progress, closing(workload.run(progress)) as samples:
                for row, prediction, states in samples:
                    folder.append(self._scorer.scored(row, prediction), states)
                speed = progress.speed(workload.engine_counts) if workload.pending_rows else None
        folder.put_in_order(workload.keys())
        return manifest, speed

    def _resumed(self, earlier: Manifest, now: Manifest) -> Manifest:
        """Checks that new rows may join the stored ones, and returns the manifest for both."""
        if now.thinks and not earlier.thinks:
            raise ValueError(
                f"the run in '{self._folder.path}' began by scoring thoughts as part of their "
                f"answers; to go on that way, add {REASONING_PARSER}=none, or else choose another "
                "output_dir"
            )
        if earlier.prompts_hash != now.prompts_hash:
            if earlier.setting(SPECIAL_TOKENS) and not now.setting(SPECIAL_TOKENS):
                raise ValueError(
                    f"the run in '{self._folder.path}' began with other tokens; if its messages "
                    f"hold special tokens, add {SPECIAL_TOKENS}=true, or else choose another "
                    "output_dir"
                )
            if now.prompt_date and not earlier.prompt_date:
                raise ValueError(
                    f"the run in '{self._folder.path}' began with other prompts, and its chat "
                    f"template writes the date; set {PROMPT_DATE} to the day on which it began, "
                    "or else choose another output_dir"
                )
            raise self._folder.different("the tokenized input")
        if difference := earlier.difference_in_model(now):
            raise self._folder.different(difference)
        if changed := earlier.changes_in(now):
            logger.warning("warning: not as when this run began: %s", ", ".join(changed))
        earlier.config["engine"]["chat_template_date"] = now.prompt_date
        earlier.note_environment(now)
        earlier.note_code(now)
        earlier.experiment.setdefault(MODEL_CONTENT, now.experiment[MODEL_CONTENT])
        return earlier

    def _merge(self, parts: Parts) -> Result:
        logger.info("merging %d parts", len(parts.shards))
        return self._conclude(self._whole, *parts.merge(self._whole, self._config.output_dir))

    def _conclude(self, folder: RunFolder, manifest: Manifest, speed: Metrics | None) -> Result:
        task = self._config.task
        if manifest.scoring_version < SCORING_VERSION or manifest.code != self._code:
            # One run's rows must not be scored in two ways.
            folder.write_predictions(rescored(folder.predictions(), self._scorer, task.read()))
            manifest.scoring_version = SCORING_VERSION
            manifest.code = self._code
            folder.write_json(MANIFEST, manifest.model_dump())
        return conclude(task, folder, manifest, speed, self._warnings)


def conclude(
    task: Task, folder: RunFolder, manifest: Manifest, speed: Metrics | None, warnings: list[str]
) -> Result:
    """Writes the report, and then the metrics, which mark the run as finished."""
    metrics = _metrics(folder.predictions(), manifest, speed)
    metrics["warnings"] += warnings
    write_run_report(task, folder, manifest, metrics)
    folder.write_json(METRICS, metrics)
    return Result(folder, manifest, metrics)


def _metrics(
    predictions: Iterable[Prediction], manifest: Manifest, speed: Metrics | None
) -> Metrics:
    metrics = compute_metrics(predictions, speed)
    if manifest.config["engine"].get("sparse_attention") and metrics["attention_density"] == 1:
        metrics["warnings"].append(
            "sparse attention skipped nothing: the prompts are below its min_tokens, or its "
            "budgets cover them"
        )
    metrics["warnings"] += idle_cache_methods(manifest.config, metrics)
    if manifest.other_environments:
        metrics["warnings"].append("the rows come from different devices or package versions")
    return metrics


def _changed(what: str) -> ValueError:
    return ValueError(
        f"{what} changed while the run was starting, so it has added no rows; run the command again"
    )


@contextmanager
def _explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"{error.strerror}, in the run's folder or in {tempfile.gettempdir()}. Finished rows "
            "are kept: make room, and the same command resumes"
        ) from None
