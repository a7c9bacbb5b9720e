"""Resuming, splitting, sweeping, repeating and comparing runs."""

import csv
import errno
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from jaxinfer.experiments import run_folder, workload
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.folder_lock import locked
from jaxinfer.experiments.manifest import identify
from jaxinfer.experiments.run import Models
from jaxinfer.experiments.run_folder import RunFolder
from jaxinfer.experiments.sweep import execute
from tests.support import models
from tests.support.runs import contents, make_old, predictions, read_json, write_predictions

pytestmark = pytest.mark.optimized
ROWS = 7


@pytest.fixture
def run(jaxinfer, tiny_folder, tmp_path, monkeypatch, kept_models):
    """Runs one experiment, with changes. The model is loaded once for all tests."""
    values = {
        "engine": {"model": str(tiny_folder), **models.ENGINE},
        "sampling": {"n": 2, "max_tokens": 6, "logprobs": 1},
        "task": {"name": "generate", "input": "in.jsonl", "metric": "substring"},
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(values))
    rows = [{"prompt": "word " * (ROWS - n), "reference": list("abcdefgh")} for n in range(ROWS)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr("jaxinfer.experiments.sweep.Models", lambda: kept_models)
    return lambda folder, *changes: jaxinfer("run", "c.yaml", f"output_dir={folder}", *changes)


@pytest.fixture
def whole(run, tmp_path):
    assert run("whole")[0] == 0
    return (tmp_path / "whole/predictions.jsonl").read_bytes()


@pytest.fixture
def forbid_loading(monkeypatch):
    return lambda: monkeypatch.setattr(Models, "load", lambda *_: pytest.fail("a model loaded"))


def fail_on_call(patch, owner, name, number, error):
    original, calls = getattr(owner, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise error
        return original(*arguments)

    patch.setattr(owner, name, failing)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(run, tmp_path):
    longer = "sampling.max_tokens=60", "sampling.n=12", "sampling.ignore_eos=true"
    run("whole", *longer)
    command = [sys.executable, "-m", "jaxinfer", "run", "c.yaml", "output_dir=out", *longer]
    path, deadline = tmp_path / "out/predictions.jsonl", time.monotonic() + 240
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (path.exists() and b"\n" in path.read_bytes()) and time.monotonic() < deadline:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    kept = path.read_bytes().count(b"\n")
    assert (process.returncode, 0 < kept < 12 * ROWS) == (-signal.SIGKILL, True)
    assert run("out", *longer)[0] == 0
    assert path.read_bytes() == (tmp_path / "whole/predictions.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("owner", "name", "number", "error"),
    [
        (RunFolder, "append", 1, KeyboardInterrupt()),
        (RunFolder, "append", 6, KeyboardInterrupt()),  # between two samples of one row
        (RunFolder, "append", 9, OSError(errno.ENOSPC, "No space left on device")),
        *((run_folder.os, "fsync", n, OSError(errno.ENOSPC, "No space")) for n in range(1, 5)),
    ],
)
def test_a_run_resumes_after_a_fault_at_any_write(
    run, whole, tmp_path, monkeypatch, owner, name, number, error
):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        fail_on_call(patch, owner, name, number, error)
        code, _, message = run("out")
    assert code > 0
    assert "the same command resumes" in message
    kept = predictions(out) if (out / "predictions.jsonl").exists() else []
    if kept:
        with (out / "predictions.jsonl").open("ab") as file:
            file.write(whole[:40])  # a line cut short

    appended, append = [], RunFolder.append
    monkeypatch.setattr(RunFolder, "append", lambda *x: (appended.append(x), append(*x)))
    assert run("out")[0] == 0
    assert len(kept) + len(appended) == 2 * ROWS
    assert (out / "predictions.jsonl").read_bytes() == whole
    assert {path.name for path in out.iterdir()} == {
        path.name for path in (tmp_path / "whole").iterdir()
    }


def test_deleting_the_metrics_scores_again_without_the_model(run, whole, tmp_path, forbid_loading):
    out = tmp_path / "whole"
    before = read_json(out, "metrics")
    (out / "metrics.json").unlink()
    (out / "predictions.jsonl").write_bytes(whole + whole[:40])
    forbid_loading()
    assert run("whole")[0] == 0
    assert (out / "predictions.jsonl").read_bytes() == whole
    assert read_json(out, "metrics") == before | {"speed": None}


def test_a_row_that_is_made_again_goes_to_its_place_despite_a_crash(
    run, whole, tmp_path, monkeypatch
):
    path = tmp_path / "whole/predictions.jsonl"
    path.write_bytes(whole.partition(b"\n")[2])
    with monkeypatch.context() as patch:
        fail_on_call(patch, RunFolder, "put_in_order", 1, KeyboardInterrupt())
        assert run("whole")[0] == 130
    assert run("whole")[0] == 0
    assert path.read_bytes() == whole


def test_input_goes_to_the_engine_a_little_at_a_time(run, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "BATCH_SAMPLES", 4)
    run("out")
    assert (tmp_path / "out/predictions.jsonl").read_bytes() == whole
    speed = read_json(tmp_path / "out", "metrics")["speed"]
    rows = predictions(tmp_path / "out")
    assert speed["prompt_tokens"] == sum(row["prompt_tokens"] for row in rows[::2])
    assert speed["output_tokens"] == sum(len(row["token_ids"]) for row in rows)


def test_a_folder_is_never_overwritten(
    run, whole, tmp_path, forbid_loading, tiny_folder, tmp_path_factory
):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/metrics.json").write_text("{}")
    (tmp_path / "other.txt").write_text("another prompt")
    before = contents(tmp_path)
    forbid_loading()
    moved = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("moved") / "model")
    for same in ("engine.dtype=float32", f"engine.model={moved}"):
        assert run("whole", same)[0] == 0
    for folder, change, message in [
        ("whole", "sampling.seed=1", "(sampling.seed differs)"),
        ("whole", "sampling.logprobs=null", "(sampling.logprobs differs)"),
        ("whole", "task.prompts=[{prompt: a, reference: b}]", "(the input differs)"),
        ("whole", "sweep.sampling.n=[1]", "holds a single run"),
        ("theirs", "sweep.sampling.n=[1]", "or other results"),
        ("theirs", "sampling.n=2", "holds results of an unknown run"),
    ]:
        assert message in run(folder, change)[2]
    with locked(tmp_path / "busy"):
        assert "written by another run" in run("busy")[2]
        assert "written by another run" in run("busy", "shard=1/2")[2]
    assert contents(tmp_path) == before


def test_a_new_draft_under_an_old_name_is_another_experiment(run, copied_folder):
    (point,) = load_plan("c.yaml", [f"engine.speculative_config.model={copied_folder}"]).points
    before = identify(point.config)
    assert identify(point.config) == before
    models.save(models.random_model(seed=1), copied_folder)
    assert identify(point.config) != before


def test_new_weights_under_an_old_name_are_another_experiment(run, copied_folder):
    changes = f"engine.model={copied_folder}", "engine.deterministic=false"
    assert run("out", *changes)[0] == 0
    models.save(models.random_model(seed=1), copied_folder)
    assert "a file of it differs" in run("out", *changes)[2]


def test_parts_merge_into_the_whole_run(run, whole, tmp_path, forbid_loading):
    run("out", "shard=0/3")
    run("out", "shard=1/3")
    assert "go on with shard=2/3" in run("out")[2]
    assert "of another split" in run("out", "shard=1/2")[2]
    assert "different experiment" in run("out", "shard=2/3", "sampling.seed=5")[2]
    assert not (tmp_path / "out/predictions.jsonl").exists()
    run("out", "shard=2/3")

    shutil.copytree(tmp_path / "out/parts", tmp_path / "copied/parts")
    forbid_loading()
    assert run("copied")[0] == 0
    for merged in (tmp_path / "out", tmp_path / "copied"):
        assert (merged / "predictions.jsonl").read_bytes() == whole
        for name, key in (("manifest", "prompts_hash"), ("metrics", "score_interval")):
            assert read_json(merged, name)[key] == read_json(tmp_path / "whole", name)[key]


def test_more_parts_than_rows(run, tmp_path):
    one_row = "task.prompts=[{prompt: a, reference: b}]"
    assert [run("out", one_row, f"shard={n}/2")[0] for n in (2, 1)] == [0, 0]
    assert len(predictions(tmp_path / "out")) == 2


def test_a_sweep_loads_its_model_once_and_equals_single_runs(run, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.llm.LLM", lambda **_: pytest.fail("loaded again"))
    assert run("out", "sweep={sampling.seed: [1, 0], task.chat: [false, true]}")[0] == 0
    runs = read_json(tmp_path / "out", "sweep")["runs"]
    files = [(tmp_path / "out" / x["folder"] / "predictions.jsonl").read_bytes() for x in runs]
    assert runs[3]["choices"] == {"sampling.seed": 0, "task.chat": True}
    assert (files[3], len(set(files))) == (whole, 4)
    with (tmp_path / "out/sweep.csv").open(newline="") as file:
        table = [(row["run_folder"], float(row["score"])) for row in csv.DictReader(file)]
    assert table == [(x["folder"], x["metrics"]["score"]) for x in runs]
    before = contents(tmp_path / "out")
    assert "holds a sweep" in run("out")[2]
    assert "holds a different sweep" in run("out", "sweep.sampling.top_k=[3]")[2]
    assert contents(tmp_path / "out") == before


def test_a_split_sweep_sums_up_runs_that_other_parts_merged(run, tmp_path):
    first, second = (
        execute(load_plan("c.yaml", ["sweep.sampling.seed=[1,2]", f"shard={n}/2"])) for n in (1, 2)
    )
    for part in (first, second, second, first):
        next(part)
    runs = read_json(tmp_path / "runs/c", "sweep")["runs"]
    assert [entry["metrics"]["samples"] for entry in runs] == [2 * ROWS] * 2


def test_parts_run_at_the_same_time(run, whole, tmp_path):
    def part(number):
        return list(execute(load_plan("c.yaml", [f"shard={number}/5"])))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(part, range(5)))
    assert (tmp_path / "runs/c/predictions.jsonl").read_bytes() == whole


def test_compare(jaxinfer, run, whole, tmp_path):
    run("other", "sampling.temperature=0.8")
    code, printed, _ = jaxinfer("compare", "whole", "other")
    lines = [line.split() for line in printed.splitlines()]
    assert code == 0
    assert ["sampling.temperature", "1.0", "0.8"] in lines

    pairs = list(zip(predictions(tmp_path / "whole"), predictions(tmp_path / "other"), strict=True))
    differing = [(a, b) for a, b in pairs if a["token_ids"] != b["token_ids"]]
    assert 0 < len(differing) < len(pairs)
    for (a, b), line in zip(differing, lines[1:], strict=False):
        at = int(line[2])
        assert line[:2] == [str(a["id"]), str(a["index"])]
        assert a["token_ids"][:at] == b["token_ids"][:at]
        assert a["token_ids"][at] != b["token_ids"][at]
    change = sum(b["score"] - a["score"] for a, b in pairs) / len(pairs)
    assert next(line for line in lines if line[:1] == ["score"])[4] == f"{change:+.3f}"
    assert f"{len(pairs) - len(differing)} of {len(pairs)} paired outputs" in printed


def test_a_manifest_repeats_its_run(jaxinfer, whole, tmp_path):
    (tmp_path / "c.yaml").unlink()
    assert jaxinfer("run", "whole/manifest.json")[0] == 0
    assert (tmp_path / "whole-repeat/predictions.jsonl").read_bytes() == whole
    assert "the settings are the same" in jaxinfer("compare", "whole", "whole-repeat")[1]
    (changed,) = load_plan("whole/manifest.json", ["engine.seed=7", "engine.model=a/b"]).points
    sampling, engine = changed.config.sampling, changed.config.engine
    assert (sampling.seed, sampling.max_tokens, engine.dtype) == (None, 6, "auto")
    models.edit_json(tmp_path / "whole/manifest.json", format_version=2)
    assert "needs a newer jaxinfer" in jaxinfer("run", "whole/manifest.json")[2]


NOT_DETERMINISTIC = "engine.deterministic=false"


def is_deterministic(folder):
    return read_json(folder, "manifest")["config"]["engine"]["deterministic"]


def test_a_run_is_deterministic_unless_it_says_otherwise(run, whole, tmp_path):
    assert is_deterministic(tmp_path / "whole")
    assert "engine.deterministic differs" in run("whole", NOT_DETERMINISTIC)[2]
    points = load_plan("c.yaml", ["sweep.engine.deterministic=[null,false,true]"]).points
    assert [point.config.engine.deterministic for point in points] == [True, False, True]


def test_an_input_that_changes_while_the_model_loads_is_refused(run, tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("Some words to score.")
    perplexity = ["task={name: perplexity, input: text.txt}", "sampling=null"]
    load = Models.load

    def edit_and_load(*arguments):
        for path in (tmp_path / "in.jsonl", tmp_path / "text.txt"):
            path.write_text(path.read_text().replace("word", "sword"))
        return load(*arguments)

    monkeypatch.setattr(Models, "load", edit_and_load)
    for changes in ([], perplexity, ["shard=1/2"], ["sweep.sampling.seed=[1,2]"]):
        assert "the input changed while the run was starting" in run("out", *changes)[2]
        assert not contents(tmp_path / "out")


def test_a_report_shows_no_prompts_from_an_input_that_changed(run, whole, tmp_path, monkeypatch):
    assert "word word" in (tmp_path / "whole/report.html").read_text()
    source, append = tmp_path / "in.jsonl", RunFolder.append

    def edit_and_append(*arguments):
        source.write_text(source.read_text().replace("word", "edited"))
        append(*arguments)

    monkeypatch.setattr(RunFolder, "append", edit_and_append)
    assert run("out")[0] == 0
    assert (tmp_path / "out/predictions.jsonl").read_bytes() == whole
    assert "edited" not in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("rows", [0, 5])
def test_an_old_run_resumes_as_it_began(jaxinfer, run, tmp_path, monkeypatch, rows):
    out = tmp_path / "out"
    run("out", NOT_DETERMINISTIC)
    assert "engine.deterministic differs" in run("out")[2]  # since this one was a choice
    make_old(out, rows)
    assert "engine.deterministic differs" in run("out", "engine.deterministic=true")[2]
    with monkeypatch.context() as patch:
        fail_on_call(patch, RunFolder, "append", 3, KeyboardInterrupt())
        run("out")
    assert run("out")[0] == run("out")[0] == 0
    assert (len(predictions(out)), is_deterministic(out)) == (2 * ROWS, False)
    assert "the content of the model or a file of it" in read_json(out, "manifest")["experiment"]
    assert jaxinfer("run", "out/manifest.json")[0] == 0
    assert not is_deterministic(tmp_path / "out-repeat")


def test_an_old_run_with_special_tokens_says_how_to_resume(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a<|end|>b", "reference": "c"}')
    parsed = "engine.special_tokens_in_messages=true"
    run("out", NOT_DETERMINISTIC, parsed)
    make_old(tmp_path / "out", rows=1)
    assert parsed in run("out")[2]
    assert run("out", parsed)[0] == 0
    assert len(predictions(tmp_path / "out")) == 2


@pytest.mark.slow
def test_rows_from_the_wrong_rope_are_not_mixed_with_new_ones(jaxinfer, run, tmp_path):
    rope = "engine.hf_overrides={rope_scaling: {rope_type: dynamic, factor: 2.0}}"
    assert run("out", NOT_DETERMINISTIC, rope)[0] == 0
    make_old(shutil.copytree(tmp_path / "out", tmp_path / "finished"))
    assert "dynamic NTK, its outputs were wrong" in run("finished", rope)[2]
    assert "extend RoPE at different lengths" in "".join(jaxinfer("compare", "finished", "out")[1:])
    (tmp_path / "finished/metrics.json").unlink()
    assert run("finished", rope)[0] == 0
    assert read_json(tmp_path / "finished", "metrics")["samples"] == 2 * ROWS

    make_old(tmp_path / "out", rows=3)
    (tmp_path / "out/report.html").unlink()
    before = contents(tmp_path / "out")
    assert "RoPE for short sequences" in run("out", rope)[2]
    assert contents(tmp_path / "out") == before


def test_an_old_split_sweep_goes_on_as_it_began(run, tmp_path):
    run("out", NOT_DETERMINISTIC, "sweep.sampling.seed=[1]", "shard=1/2")
    make_old(tmp_path / "out/sampling.seed=1/parts/1-of-2")
    for shard in ("shard=2/2", "shard=1/2"):
        assert run("out", "sweep.sampling.seed=[1,2]", shard)[0] == 0
    folders = [path.parent for path in (tmp_path / "out").rglob("manifest.json")]
    assert [is_deterministic(folder) for folder in folders] == [False] * 6


def test_old_scores_are_never_mixed_with_new_ones(jaxinfer, run, tmp_path):
    run("new", NOT_DETERMINISTIC)
    rows = predictions(tmp_path / "new")
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    write_predictions(old, [row | {"score": 0.75} for row in rows])
    models.edit_json(old / "metrics.json", score=0.75)
    make_old(old)
    before = contents(old)
    printed = jaxinfer("compare", "old", "new")[1]
    assert re.search(r"^score .* \+0\.000 ", printed, re.MULTILINE)
    _, printed, warnings = run("old")
    assert "0.750" not in printed
    assert "scored anew" in warnings
    assert contents(old) == before

    make_old(old, rows=5)
    assert "scored anew" not in run("old")[2] + run("old")[2]
    assert predictions(old)[:5] == rows[:5]
