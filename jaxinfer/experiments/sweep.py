"""Makes every run of a plan, and sums a sweep up beside its runs."""

import logging
from collections.abc import Iterator

from jaxinfer.experiments.config_file import Plan, Point
from jaxinfer.experiments.folder_lock import FolderError
from jaxinfer.experiments.manifest import FORMAT_VERSION, MODEL_FILES, Manifest
from jaxinfer.experiments.parts import PARTS
from jaxinfer.experiments.report import sweep_report
from jaxinfer.experiments.run import Models, Result, Run
from jaxinfer.experiments.run_folder import MANIFEST, PREDICTIONS, REPORT, SWEEP, RunFolder

logger = logging.getLogger(__name__)


def execute(plan: Plan) -> Iterator[tuple[Point, Result]]:
    """Checks every run before it starts the first."""
    top = plan.sweep_folder
    if top and any((top / name).exists() for name in (MANIFEST, PREDICTIONS, PARTS)):
        raise FolderError(top, "holds a single run, not a sweep")
    runs = [Run(point.config) for point in plan.points]
    models, entries = Models(), []
    for number, (point, run) in enumerate(zip(plan.points, runs, strict=True), start=1):
        if top:
            logger.info("run %d of %d: %s", number, len(runs), point.config.folder.name)
        if not (result := run.execute(models)):
            continue
        if plan.repeats:
            _warn_of_changes(plan.repeats, result.manifest)
        if top and result.folder.path == point.config.folder:  # and not just a part of it
            entry = {"folder": result.folder.path.name, "choices": point.choices}
            entries.append(entry | {"metrics": result.metrics})
            summary = RunFolder(top)
            summary.write_json(SWEEP, {"format_version": FORMAT_VERSION, "runs": entries})
            summary.write_text(REPORT, sweep_report(top.name, entries, len(runs)))
        yield point, result


def _warn_of_changes(original: Manifest, repeat: Manifest) -> None:
    changed = original.changes_in(repeat)
    if original.prompts_hash != repeat.prompts_hash and not repeat.config["shard"]:
        changed.append("prompts")
    if original.experiment[MODEL_FILES] != repeat.experiment[MODEL_FILES]:
        changed.append("model files")
    if changed:
        logger.warning("warning: not as in the original run: %s", ", ".join(changed))
