"""Makes a new run folder from a finished one, with other scoring. It is `jaxinfer score`."""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxinfer.config.paths import with_absolute_paths
from jaxinfer.experiments.config_code import locate_code, refuse_imports, take_trust_code
from jaxinfer.experiments.config_keys import set_key
from jaxinfer.experiments.folder_lock import LOCK, FolderError, locked
from jaxinfer.experiments.input_hash import INPUT, hash_input
from jaxinfer.experiments.manifest import SCORING_VERSION, Manifest, task_choices
from jaxinfer.experiments.overrides import parse_override
from jaxinfer.experiments.rescore import rescored, stored_row
from jaxinfer.experiments.run import Result, conclude
from jaxinfer.experiments.run_folder import MANIFEST, METRICS, SWEEP, RunFolder, read_manifest
from jaxinfer.experiments.scorer import Scorer
from jaxinfer.experiments.scoring_checks import check_references, require_columns
from jaxinfer.experiments.tasks import make_task
from jaxinfer.tasks import Prediction, Task
from jaxinfer.utils.dotted_keys import Values
from jaxinfer.utils.errors import closest

_SCORING_KEYS = ("task.metric", "task.extract", "task.reference_extract", "task.scorer_timeout")
_INPUT_KEYS = ("task.input", "task.few_shot.input")  # These say where the input is now.
_REFERENCE_KEYS = ("task.reference_field", "task.reference_is")
# A change to one of these cannot be made from the stored predictions alone.
_KEYS_THAT_READ_THE_INPUT = ("task.group_by", "task.keep_columns", *_REFERENCE_KEYS, *_INPUT_KEYS)
_KEYS = (*_SCORING_KEYS, *_KEYS_THAT_READ_THE_INPUT, "output_dir", "trust_code")


def score_run(path: Path, overrides: Iterable[str]) -> Result:
    source, manifest = _open_finished(path)
    changes = dict(map(parse_override, overrides))
    values = _changed_config(manifest, changes)
    if not take_trust_code(values):
        refuse_imports(values, manifest, typed=changes)
    task = _make_task(values)
    target = _new_folder(source, manifest, values.get("output_dir"))
    input_hash, warnings = _checked_input_hash(task, manifest, changes)

    with locked(target.path), Scorer(task, manifest.setting("sampling.n")) as scorer:
        if set(target.path.iterdir()) - {target.path / LOCK, *target.drafts()}:
            raise FolderError(target.path, "is not empty")
        target.remove_drafts()
        new_manifest = _new_manifest(manifest, source, target, scorer, input_hash)
        if input_hash:
            require_columns(task)
        rows = task.read() if input_hash else map(stored_row, source.predictions())
        warnings += check_references(scorer, rows)
        predictions = rescored(source.predictions(), scorer, task.read() if input_hash else ())
        target.write_predictions(_all_of(predictions, source, manifest))
        target.write_json(MANIFEST, new_manifest.model_dump())
        target.take_states_of(source)
        speed = (source.metrics() or {}).get("speed")
        return conclude(task, target, new_manifest, speed, warnings)


def _open_finished(path: Path) -> tuple[RunFolder, Manifest]:
    folder = RunFolder(path.parent if path.is_file() else path)
    if (folder.path / SWEEP).exists():
        raise ValueError(f"'{folder.path}' holds a sweep; name one of the runs in it")
    manifest = read_manifest(folder.path / MANIFEST)
    if not (folder.path / METRICS).exists():
        raise _unfinished(folder)
    return folder, manifest


def _changed_config(manifest: Manifest, changes: Values) -> Values:
    values = {"task": copy.deepcopy(manifest.config["task"])}
    for dotted, value in changes.items():
        if dotted not in _KEYS:
            match = closest(dotted, _KEYS, cutoff=0.8) or closest(f"task.{dotted}", _KEYS, 0.8)
            hint = f"did you mean {match!r}?" if match else f"it takes {', '.join(_KEYS)}"
            raise ValueError(f"scoring again cannot change {dotted!r}; {hint}")
        set_key(values, dotted, with_absolute_paths(dotted, value, Path.cwd()))
    for key in _REFERENCE_KEYS if values["task"].get("few_shot") else ():
        if key in changes:
            raise ValueError(
                f"{key} also gave the few-shot examples their answers, so it must stay"
            )
    return values


def _make_task(values: Values) -> Task:
    locate_code(values, [Path.cwd()])
    return make_task(values["task"], trust_code=True)


def _new_folder(source: RunFolder, manifest: Manifest, output_dir: str | None) -> RunFolder:
    run = source.path.resolve()
    path = Path(output_dir).expanduser() if output_dir else Path(f"{run}-rescored")
    if path.resolve().is_relative_to(run):
        raise FolderError(path, "is the run's own, which scoring never alters")
    if (path.resolve().parent / SWEEP).exists():
        raise FolderError(path, "would be taken for a run of the sweep beside it")
    if path.resolve().parent == run.parent and manifest.config.get("shard"):
        raise FolderError(path, "would be taken for a part of the split run beside it")
    return RunFolder(path)


def _checked_input_hash(
    task: Task, manifest: Manifest, changes: Values
) -> tuple[str | None, list[str]]:
    """Returns the hash of the task's rows, or None if they are not needed or gone, and warnings."""
    moves = {key: value for key, value in changes.items() if key in _INPUT_KEYS}
    # This task only reads, so a scorer that the manifest names is not imported.
    as_run = _make_task(_changed_config(manifest, moves))
    is_required = "name" in task.imports or not changes.keys().isdisjoint(_KEYS_THAT_READ_THE_INPUT)
    if not (is_required or task.reads_columns or as_run.reads_columns):
        return None, []
    try:
        if hash_input(as_run) != manifest.experiment[INPUT]:
            raise ValueError("it has changed since")
    except ValueError as error:
        problem = f"the run's input cannot be read again ({error})"
        if is_required:
            raise ValueError(f"{problem}; name a copy of it with task.input=FILE") from None
        return None, [f"{problem}, so a scorer's `row` has only the kept columns"]
    return hash_input(task), []


def _new_manifest(
    manifest: Manifest, source: RunFolder, target: RunFolder, scorer: Scorer, input_hash: str | None
) -> Manifest:
    """The result describes the experiment that the new settings would have run."""
    task = scorer.task
    experiment = {k: v for k, v in manifest.experiment.items() if not k.startswith("task.")}
    experiment |= task_choices(task) | {INPUT: input_hash or experiment[INPUT]}
    config = {"task": task.model_dump(mode="json"), "output_dir": str(target.path)}
    return manifest.model_copy(
        update={
            "scoring_version": SCORING_VERSION,
            "config": manifest.config | config,
            "experiment": experiment,
            "code": scorer.code,
            "rescored_from": str(source.path.absolute()),
        }
    )


def _all_of(
    predictions: Iterable[Prediction], source: RunFolder, manifest: Manifest
) -> Iterator[Prediction]:
    """Reading passes over damaged lines, and a score without them would look complete."""
    count = 0
    for prediction in predictions:
        count += 1
        yield prediction
    if count != manifest.samples:
        raise _unfinished(source)


def _unfinished(folder: RunFolder) -> ValueError:
    return ValueError(f"the run in '{folder.path}' is unfinished; `jaxinfer run` resumes it")
