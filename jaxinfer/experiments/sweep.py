"""Makes every run of a plan, and sums a sweep up beside its runs."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxinfer.config import EngineConfig
from jaxinfer.experiments.config_file import Plan, PlannedRun
from jaxinfer.experiments.folder_lock import FolderError, locked
from jaxinfer.experiments.manifest import FORMAT_VERSION, Manifest
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.report import sweep_report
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

logger = logging.getLogger(__name__)

SUMMARY_WAIT_SECONDS = 60


def execute(plan: Plan) -> Iterator[tuple[PlannedRun, Result]]:
    """Checks every run's input and folder before it starts the first."""
    if top := plan.sweep_folder:
        _require_same_sweep(top, plan.points)
    points = _as_begun(plan.points)
    runs = [Run(point.config) for point in points]
    models = Models()
    reported: dict[Path, Metrics] = {}
    for number, (point, run) in enumerate(zip(points, runs, strict=True), start=1):
        if top:
            logger.info("run %d of %d: %s", number, len(runs), point.config.folder.name)
        if not (result := run.execute(models)):
            continue
        if plan.repeats:
            _warn_of_changes(plan.repeats, result.manifest)
        if top:
            reported[result.folder.path] = result.metrics
            _write_summary(top, points, reported)
        yield point, result


def _as_begun(points: list[PlannedRun]) -> list[PlannedRun]:
    """What began before runs were deterministic by default goes on as it began.

    So do its parts and swept runs that have not started, or their rows would not be comparable.
    """
    defaulted = [point for point in points if not point.sets_deterministic]
    if not any(_predates_deterministic_default(point.config.folder) for point in defaulted):
        return points
    logger.info("this run began with engine.deterministic=false, and keeps that")
    return [point if point.sets_deterministic else _not_deterministic(point) for point in points]


def _predates_deterministic_default(folder: Path) -> bool:
    for path in (folder / MANIFEST, *folder.glob(f"{PARTS}/*/{MANIFEST}")):
        # A missing manifest is normal, and `Run` reports a damaged one.
        with suppress(ValueError):
            if read_manifest(path).predates_deterministic_default:
                return True
    return False


def _not_deterministic(point: PlannedRun) -> PlannedRun:
    """The key is unset and not false, so that new manifests mark the run as the old ones did."""
    engine = EngineConfig(
        **point.config.engine.model_dump(exclude_unset=True, exclude={"deterministic"})
    )
    return dataclasses.replace(point, config=point.config.model_copy(update={"engine": engine}))


def _require_same_sweep(top: Path, points: list[PlannedRun]) -> None:
    """A grid may grow. Each run's own folder knows whether its settings are the same."""
    if any((top / name).exists() for name in (MANIFEST, PREDICTIONS, METRICS, PARTS)) or (
        (top / REPORT).exists() and not (top / SWEEP).exists()
    ):
        raise FolderError(top, "holds a single run or other results, not a sweep")
    planned = {point.config.folder for point in points}
    if others := [path for path in RunFolder(top).swept_folders() if path not in planned]:
        raise FolderError(top, f"holds a different sweep, with the run {others[0].name}")


def _write_summary(top: Path, points: list[PlannedRun], reported: dict[Path, Metrics]) -> None:
    """Also from what is on disk, since the parts of a split sweep finish its runs in any order."""
    folders = [RunFolder(point.config.folder) for point in points]
    with locked(top, wait_seconds=SUMMARY_WAIT_SECONDS):
        entries = [
            {
                "folder": point.config.folder.name,
                "choices": point.choices,
                "metrics": {
                    key: value
                    for key, value in metrics.items()
                    if not key.startswith(("by_", "attention_mass"))
                },
            }
            for point, folder in zip(points, folders, strict=True)
            if (metrics := reported.get(folder.path) or folder.metrics())
        ]
        RunFolder(top).write_json(SWEEP, {"format_version": FORMAT_VERSION, "runs": entries})
        RunFolder(top).write_text(REPORT, sweep_report(top.name, entries, len(points)))


def _warn_of_changes(original: Manifest, repeat: Manifest) -> None:
    changed = original.changes_in(repeat)
    if original.prompts_hash != repeat.prompts_hash and not repeat.config["shard"]:
        changed.append("prompts")
    changed += [name.replace("_", " ") for name in original.different_files(repeat)]
    if changed:
        logger.warning("warning: not as in the original run: %s", ", ".join(changed))
