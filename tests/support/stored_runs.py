"""Run folders with made-up predictions, for tests of results that need no model."""

import json
from pathlib import Path

from jaxinfer.experiments.input_hash import INPUT, HashedInput
from jaxinfer.experiments.manifest import SCORING_VERSION
from jaxinfer.experiments.metrics import compute_metrics
from jaxinfer.experiments.report import write_run_report
from jaxinfer.experiments.run_folder import RunFolder, read_manifest
from jaxinfer.experiments.tasks import make_task
from tests.support.runs import write_predictions

RELEASED_MANIFEST = Path(__file__).parent.parent / "data" / "run-v1" / "manifest.json"


def sample(row_id, index=0, **fields):
    """Returns a line of predictions.jsonl."""
    text = fields.get("prediction", "text")
    return {
        "id": row_id,
        "index": index,
        "prediction": text,
        "token_ids": list(map(ord, text)),
        "finish_reason": "stop",
        "looping": False,
        "prompt_tokens": 9,
    } | fields


def store_run(path, samples, prompts=("unused",), **sampling):
    """Writes a finished run of the `generate` task, with its real metrics and report."""
    task = make_task({"name": "generate", "prompts": list(prompts)})
    rows = HashedInput(task)
    list(rows)
    manifest = read_manifest(RELEASED_MANIFEST)
    manifest.config["task"] = task.model_dump(mode="json")
    manifest.config["sampling"] |= sampling
    manifest.experiment[INPUT] = rows.hash
    manifest.samples = len(samples)
    manifest.scoring_version = SCORING_VERSION
    path.mkdir()
    (path / "manifest.json").write_text(manifest.model_dump_json())
    write_predictions(path, samples)
    metrics = compute_metrics(samples, None)
    write_run_report(task, RunFolder(path), manifest, metrics)
    (path / "metrics.json").write_text(json.dumps(metrics))
    return path
