"""Makes every run of a plan, and sums a sweep up beside its runs."""

import logging
from collections.abc import Iterator
from pathlib import Path

from jaxinfer.experiments.config_file import Plan, Point
from jaxinfer.experiments.folder_lock import FolderError, locked
from jaxinfer.experiments.manifest import FORMAT_VERSION, MODEL_FILES, Manifest
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.report import sweep_report
from jaxinfer.experiments.run import Models, Result, Run
from jaxinfer.experiments.run_folder import MANIFEST, METRICS, PREDICTIONS, REPORT, SWEEP, RunFolder

logger = logging.getLogger(__name__)

SUMMARY_WAIT_SECONDS = 60


def execute(plan: Plan) -> Iterator[tuple[Point, Result]]:
    """Checks every run's input and folder before it starts the first."""
    if top := plan.sweep_folder:
        _require_same_sweep(top, plan.points)
    runs, models = [Run(point.config) for point in plan.points], Models()
    for number, (point, run) in enumerate(zip(plan.points, runs, strict=True), start=1):
        if top:
            logger.info("run %d of %d: %s", number, len(runs), point.config.folder.name)
        if not (result := run.execute(models)):
            continue
        if plan.repeats:
            _warn_of_changes(plan.repeats, result.manifest)
        if top:
            _write_summary(top, plan.points)
        yield point, result


def _require_same_sweep(top: Path, points: list[Point]) -> None:
    """A grid may grow. Each run's own folder knows whether its settings are the same."""
    if any((top / name).exists() for name in (MANIFEST, PREDICTIONS, METRICS, PARTS)) or (
        (top / REPORT).exists() and not (top / SWEEP).exists()
    ):
        raise FolderError(top, "holds a single run or other results, not a sweep")
    planned = {point.config.folder for point in points}
    if others := [path for path in RunFolder(top).swept_folders() if path not in planned]:
        raise FolderError(top, f"holds a different sweep, with the run {others[0].name}")


def _write_summary(top: Path, points: list[Point]) -> None:
    """From what is on disk, since the parts of a split sweep finish its runs in any order."""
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
            for point in points
            if (metrics := RunFolder(point.config.folder).metrics())
        ]
        RunFolder(top).write_json(SWEEP, {"format_version": FORMAT_VERSION, "runs": entries})
        RunFolder(top).write_text(REPORT, sweep_report(top.name, entries, len(points)))


def _warn_of_changes(original: Manifest, repeat: Manifest) -> None:
    changed = original.changes_in(repeat)
    if original.prompts_hash != repeat.prompts_hash and not repeat.config["shard"]:
        changed.append("prompts")
    if original.experiment.get(MODEL_FILES) != repeat.experiment[MODEL_FILES]:
        changed.append("model files")
    if changed:
        logger.warning("warning: not as in the original run: %s", ", ".join(changed))
