"""Reading and editing run folders."""

import json


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def read_json(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_old(folder, rows=None):
    """Leaves a run as the first release wrote it, cut off after so many rows if they are given."""
    manifest = read_json(folder, "manifest")
    assert not manifest["config"]["engine"]["deterministic"]
    manifest.pop("scoring_version", None)
    manifest.pop("original_rope_length", None)
    manifest.pop("left_unquantized", None)
    manifest["config"]["engine"].pop("special_tokens_in_messages", None)
    content = "the content of the model or a file of it"
    for key in ("engine.deterministic", "engine.special_tokens_in_messages", content):
        manifest["experiment"].pop(key, None)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    if rows is not None:
        write_predictions(folder, predictions(folder)[:rows])
        (folder / "metrics.json").unlink()


def write_predictions(folder, rows):
    (folder / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
