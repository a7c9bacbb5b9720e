"""Executes every run of a plan, and writes a sweep's summary beside its runs."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxinfer.config import EngineConfig
from jaxinfer.experiments.config_file import Plan, PlannedRun
from jaxinfer.experiments.folder_lock import FolderError, locked
from jaxinfer.experiments.formatting import saves_cache
from jaxinfer.experiments.manifest import FORMAT_VERSION, Manifest
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.prompt_date import date_of
from jaxinfer.experiments.report import write_sweep_report
from jaxinfer.experiments.run import Models, Result, Run
from jaxinfer.experiments.run_folder import (
    MANIFEST,
    METRICS,
    PREDICTIONS,
    REPORT,
    SWEEP,
    RunFolder,
    read_manifest,
)
from jaxinfer.experiments.sweep_csv import write_sweep_csv

logger = logging.getLogger(__name__)

SUMMARY_WAIT_SECONDS = 60


def execute(plan: Plan) -> Iterator[tuple[PlannedRun, Result]]:
    """Checks every run's input and folder before it starts the first."""
    if top := plan.sweep_folder:
        _require_same_sweep(top, plan.points)
    planned_runs = _as_begun(plan.points)
    date = date_of(_stored_manifests(planned_runs))
    runs = [Run(planned.config, date) for planned in planned_runs]
    models = Models()
    reported: dict[Path, Metrics] = {}
    for number, (planned, run) in enumerate(zip(planned_runs, runs, strict=True), start=1):
        if top:
            logger.info("run %d of %d: %s", number, len(runs), planned.config.folder.name)
        if not (result := run.execute(models)):
            continue
        if plan.repeats:
            _warn_of_changes(plan.repeats, result.manifest)
        if top:
            reported[result.folder.path] = result.metrics
            _write_summary(top, planned_runs, reported)
        yield planned, result


def _as_begun(planned_runs: list[PlannedRun]) -> list[PlannedRun]:
    """Keeps `deterministic` off for a stored run from a release in which that was the default.

    Its parts and swept runs that have not started keep it off too, so that their rows compare.
    """
    defaulted = [planned for planned in planned_runs if not planned.sets_deterministic]
    if not any(stored.predates_deterministic_default for stored in _stored_manifests(defaulted)):
        return planned_runs
    logger.info("this run began with engine.deterministic=false, and keeps that")
    return [
        planned if planned.sets_deterministic else _not_deterministic(planned)
        for planned in planned_runs
    ]


def _stored_manifests(planned_runs: list[PlannedRun]) -> Iterator[Manifest]:
    for folder in (planned.config.folder for planned in planned_runs):
        for path in (folder / MANIFEST, *folder.glob(f"{PARTS}/*/{MANIFEST}")):
            # A missing manifest is normal, and `Run` reports a damaged one.
            with suppress(ValueError):
                yield read_manifest(path)


def _not_deterministic(planned: PlannedRun) -> PlannedRun:
    """The key is unset and not false, so that new manifests mark the run as the old ones did."""
    engine = EngineConfig(
        **planned.config.engine.model_dump(exclude_unset=True, exclude={"deterministic"})
    )
    return dataclasses.replace(planned, config=planned.config.model_copy(update={"engine": engine}))


def _require_same_sweep(top: Path, planned_runs: list[PlannedRun]) -> None:
    """A grid may grow. Each run's own folder knows whether its settings are the same."""
    if any((top / name).exists() for name in (MANIFEST, PREDICTIONS, METRICS, PARTS)) or (
        (top / REPORT).exists() and not (top / SWEEP).exists()
    ):
        raise FolderError(top, "holds a single run or other results, not a sweep")
    planned = {planned.config.folder for planned in planned_runs}
    if others := [path for path in RunFolder(top).swept_folders() if path not in planned]:
        raise FolderError(top, f"holds a different sweep, with the run {others[0].name}")


def _write_summary(
    top: Path, planned_runs: list[PlannedRun], reported: dict[Path, Metrics]
) -> None:
    """Reads metrics from disk too, since other parts of a split sweep may have finished a run."""
    folders = [RunFolder(planned.config.folder) for planned in planned_runs]
    with locked(top, wait_seconds=SUMMARY_WAIT_SECONDS):
        entries = [
            {
                "folder": planned.config.folder.name,
                "choices": planned.choices,
                "metrics": {
                    key: value
                    for key, value in metrics.items()
                    if not key.startswith(("by_", "attention_mass"))
                },
            }
            for planned, folder in zip(planned_runs, folders, strict=True)
            if (metrics := reported.get(folder.path) or folder.metrics())
        ]
        RunFolder(top).write_json(SWEEP, {"format_version": FORMAT_VERSION, "runs": entries})
        with_cache = any(saves_cache(vars(planned.config.engine)) for planned in planned_runs)
        write_sweep_report(RunFolder(top), entries, len(planned_runs), with_cache)
        write_sweep_csv(RunFolder(top), entries)


def _warn_of_changes(original: Manifest, repeat: Manifest) -> None:
    changed = original.changes_in(repeat)
    if original.prompts_hash != repeat.prompts_hash and not repeat.config["shard"]:
        changed.append("prompts")
    changed += [name.replace("_", " ") for name in original.different_files(repeat)]
    if changed:
        logger.warning("warning: not as in the original run: %s", ", ".join(changed))
