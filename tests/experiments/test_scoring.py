"""Scoring in a run and after it, with the built-in metrics and with the user's code."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from jaxinfer.experiments.intervals import RunningMean
from jaxinfer.experiments.run import Models
from tests.support.runs import contents, predictions, read_json, write_predictions
from tests.support.scripted import save_scripted

VERSION_1 = Path(__file__).parent.parent / "data" / "run-v1"
SAYS = "3 boxes hold $1,000.0"
TABLE = """\
id,Question,answer,Grade Level
a,q1,"3 boxes, so
#### 1000",easy
b,q2,#### 3,hard
c,q3,"#### 1,000",hard
"""
TASK = {"name": "generate", "input": "in.csv", "prompt_template": "{question}"}
NUMBERS = TASK | {"metric": "number", "extract": "last_number", "reference_extract": "last_number"}
BY_LEVEL = """
from helper import WEIGHTS

def score(prediction, references, row):
    return WEIGHTS[row["Grade Level"]] * (references[0] in prediction)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("says"), ["3 boxes", " hold ", "$1,000.0"])


@pytest.fixture
def run(run_task, model, tmp_path):
    (tmp_path / "configs/in.csv").write_text(TABLE)
    return lambda task, *changes: run_task(model, task, "sampling.temperature=0", *changes)


@pytest.fixture
def no_model(monkeypatch):
    return lambda: monkeypatch.setattr(Models, "load", lambda *_: pytest.fail("a model loaded"))


def scores(folder):
    return [line.get("score") for line in predictions(folder)]


def test_a_line_records_what_was_scored_and_the_columns_that_were_asked_for(run, tmp_path):
    task = NUMBERS | {"keep_prompt": True, "keep_columns": "Question", "group_by": "grade level"}
    assert run(task, "sampling.n=2")[0] == 0
    expected = {
        "prediction": SAYS,
        "prompt": "<s><|user|>q1<|end|>\n<|bot|>",
        "extracted": "1,000.0",
        "vote": "1000",
        "ground_truth": ["1000"],
        "raw_ground_truth": ["3 boxes, so\n#### 1000"],
        "columns": {"Question": "q1"},
        "groups": {"grade level": "easy"},
    }
    assert predictions(tmp_path / "out")[0].items() >= expected.items()
    assert scores(tmp_path / "out") == [1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "number"}, "in.csv, line 2: the metric `number` finds no single answer"),
        ({"reference_extract": "boxed"}, "line 2: reference_extract finds nothing"),
        ({"group_by": "grade_levl"}, "did you mean 'grade_level'?"),
        ({"metric": "absent:score"}, "put the module beside the config"),
        ({"metric": "os:score"}, "has that name already, so rename your file"),
        ({"metric": "math:floor"}, "a scorer takes (prediction, references, row)"),
        ({"num_fewshot": 2}, "did you mean 'task.few_shot.count'?"),
        ({"name": "json:loads"}, "should be a subclass of jaxinfer.tasks.Task"),
    ],
)
def test_scoring_that_cannot_work_is_refused_before_the_model_loads(
    run, no_model, changes, message
):
    no_model()
    Path("os.py").touch()
    code, _, error = run(TASK | changes)
    assert code == 1
    assert message in error


def test_worked_solutions_under_exact_match_warn_before_the_model_loads(run, no_model, caplog):
    no_model()
    with pytest.raises(pytest.fail.Exception):
        run(TASK)
    assert "most references look like worked solutions" in caplog.text


def test_scoring_again_gives_the_run_that_those_settings_would_have_made(
    run, jaxinfer, tmp_path, no_model
):
    assert run(TASK | {"metric": "f1", "extract": "boxed"})[0] == 0
    assert [line["extracted"] for line in predictions(tmp_path / "out")] == [None] * 3
    assert run(NUMBERS, "output_dir=direct")[0] == 0
    before = contents(tmp_path / "out")
    no_model()
    (tmp_path / "configs/in.csv").rename(tmp_path / "moved.csv")
    changes = [f"task.{key}={NUMBERS[key]}" for key in NUMBERS.keys() - TASK.keys()]
    assert jaxinfer("score", "out", *changes, "output_dir=again")[0] == 0
    assert contents(tmp_path / "out") == before
    assert predictions(tmp_path / "again") == predictions(tmp_path / "direct")
    assert "ground truths" not in jaxinfer("compare", "out", "again")[2]
    experiments = [
        read_json(tmp_path / name, "manifest")["experiment"] for name in ("again", "direct")
    ]
    assert experiments[0] == experiments[1]

    # The first references come back from the lines, but a column needs the input.
    changes = ["task.metric=exact_match", r"task.reference_extract.regex=\d+ boxes|3$|1,000"]
    assert jaxinfer("score", "again", *changes, "task.extract.regex=3 boxes")[0] == 0
    assert scores(tmp_path / "again-rescored") == [1, 0, 0]
    grouping = ["score", "again", "task.group_by=grade_level", "output_dir=grouped"]
    assert "name a copy of it with task.input=FILE" in jaxinfer(*grouping)[2]
    assert jaxinfer(*grouping, "task.input=moved.csv")[0] == 0
    assert predictions(tmp_path / "grouped")[1]["groups"] == {"grade_level": "hard"}


def test_a_released_run_is_scored_by_a_users_scorer_and_compared(jaxinfer, tmp_path):
    before = contents(VERSION_1)
    source = "def f(text, references, row):\n    return row['depth'] * (references[0] in text)"
    (tmp_path / "deep.py").write_text(source)
    assert jaxinfer("score", VERSION_1, "task.metric=deep:f", "output_dir=new")[0] == 0
    assert scores(tmp_path / "new") == [0.1, 0.3]
    assert contents(VERSION_1) == before
    code, printed, _ = jaxinfer("compare", VERSION_1, "new")
    assert code == 0
    assert "deep:f" in printed
    assert "-0.800" in printed
    assert "trust_code=true" in jaxinfer("score", "new")[2]
    (tmp_path / "back").mkdir()
    (tmp_path / "back/.predictions.jsonl.0.draft").touch()  # A killed attempt leaves this.
    assert jaxinfer("score", "new", "task.metric=null", "output_dir=back")[0] == 0
    assert predictions(tmp_path / "back") == predictions(VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("output_dir=old", "which scoring never alters"),
        ("output_dir=old/inner", "which scoring never alters"),
        ("output_dir=.", "is not empty"),
        ("sampling.temperature=1", "cannot change 'sampling.temperature'"),
        ("metric=f1", "did you mean 'task.metric'?"),
        ("task.metric=f1", "is unfinished"),
    ],
)
def test_scoring_again_refuses_and_writes_nothing(jaxinfer, tmp_path, change, message):
    old = shutil.copytree(VERSION_1, tmp_path / "old")
    write_predictions(old, predictions(old)[:1])
    before = contents(tmp_path)
    code, _, error = jaxinfer("score", "old", change)
    assert code == 1
    assert message in error
    assert contents(tmp_path) == before


def test_a_changed_scorer_never_mixes_with_the_old_one(run, tmp_path):
    (tmp_path / "configs/levels.py").write_text(BY_LEVEL)
    helper = tmp_path / "configs/helper.py"
    helper.write_text("WEIGHTS = {'easy': 0.1, 'hard': 0.5}")
    task = TASK | {"metric": "levels:score", "reference_extract": "last_number"}
    out = tmp_path / "out"
    assert run(task)[0] == 0
    assert scores(out) == [0, 0.5, 0.5]
    assert read_json(out, "manifest")["code"] == {
        name: hashlib.sha256((tmp_path / f"configs/{name}.py").read_bytes()).hexdigest()
        for name in ("levels", "helper")
    }
    helper.write_text("WEIGHTS = {'easy': 0.1, 'hard': 0.7}")
    assert "the task's code has changed" in run(task)[2]
    write_predictions(out, predictions(out)[:2])
    assert run(task)[0] == 0
    assert scores(out) == [0, 0.7, 0.7]


FAULTY = """
import os, pathlib

def score(prediction, references, row):
    with pathlib.Path(__file__).with_name("pids").open("a") as file:
        print(os.getpid(), file=file)
    return eval(row["does"])
"""


def test_a_scorer_that_fails_is_reported_with_its_row_and_loses_no_text(run, tmp_path):
    (tmp_path / "configs/faulty.py").write_text(FAULTY)
    faults = {
        "1 / 0": "ZeroDivisionError: division by zero (faulty.py, line 7)",
        "float('nan')": "a score is a number from 0 to 1, not nan",
        "True": None,
        "all(iter(lambda: 1, 0))": "timed out after 2 s, which is task.scorer_timeout",
        "os._exit(3)": "its process ended with status 3",
        "0.5": None,
    }
    prompts = [{"prompt": "q", "does": does} for does in faults]
    task = {"name": "generate", "prompts": prompts, "metric": "faulty:score", "scorer_timeout": 2}
    code, _, error = run(task)
    assert code == 1
    assert "the scorer failed, first on row 0: ZeroDivisionError" in error
    lines = predictions(tmp_path / "out")
    assert [line.get("score_error") for line in lines] == list(faults.values())
    assert [line["prediction"] for line in lines] == [SAYS] * 6
    assert scores(tmp_path / "out") == [None, None, 1, None, None, 0.5]
    # Only the hang and the crash cost a new process, and none is left.
    pids = set((tmp_path / "configs/pids").read_text().split())
    assert len(pids) <= 3
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


OWN_TASK = """
from jaxinfer.tasks import Row, Task, score

class Boxes(Task):
    temperature: int = 1

    def read(self):
        for n in range(3):
            yield Row(n, f"Take {n}.", [str(500 * n * self.temperature)])

    def score(self, row, text):
        right = score(text, row.ground_truth, metric="number", extract="last_number")
        return right if row.content.startswith("Take") else None
"""


def test_a_task_of_the_users_own_runs_and_is_scored_again(run, jaxinfer, tmp_path):
    (tmp_path / "configs/boxes.py").write_text(OWN_TASK)
    assert run({"name": "boxes:Boxes", "temperature": 2})[0] == 0
    assert scores(tmp_path / "out") == [0, 1, 0]
    assert read_json(tmp_path / "out", "manifest")["code"].keys() == {"boxes"}
    assert jaxinfer("run", "out/manifest.json", "trust_code=true")[0] == 0
    assert jaxinfer("score", "out", "trust_code=true")[0] == 0
    for name in ("out-repeat", "out-rescored"):
        assert predictions(tmp_path / name) == predictions(tmp_path / "out")


@pytest.mark.parametrize("key", ["name", "metric", "extract", "reference_extract"])
def test_no_command_imports_a_manifests_code_unasked(jaxinfer, tmp_path, key):
    old = shutil.copytree(VERSION_1, tmp_path / "old")
    (old / "theirs.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    manifest = read_json(old, "manifest")
    manifest["config"]["task"][key] = f"{old}/theirs:thing"
    manifest["config"]["trust_code"] = True
    (old / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "c.yaml").write_text("extends: old/manifest.json")
    for command in (["run", "old/manifest.json"], ["run", "c.yaml", "--dry-run"], ["score", "old"]):
        assert f"task.{key} would import and run" in jaxinfer(*command)[2]
    jaxinfer("compare", "old", "old")
    assert not (tmp_path / "imported").exists()


LATE_TRUTH = """
import dataclasses
from jaxinfer.tasks import Row, Task

class Late(Task):
    def read(self):
        self._state = 1
        yield Row(0, "q", columns={"level": 1})

    def encode(self, row, encoder, seed):
        row = dataclasses.replace(row, ground_truth=["3"], labels={"unit": "boxes"})
        return row, encoder.prompt(row.content)

    def score(self, row, text):
        return f"{row.ground_truth[0]} {row.labels['unit']}" in text
"""


def test_scoring_again_keeps_what_a_tasks_encode_found(run, jaxinfer, tmp_path):
    (tmp_path / "configs/late.py").write_text(LATE_TRUTH)
    assert run({"name": "late:Late", "group_by": "level"})[0] == 0
    assert jaxinfer("score", "out", "trust_code=true", "task.group_by=null")[0] == 0
    (line,) = predictions(tmp_path / "out-rescored")
    assert (line["score"], line["ground_truth"], "groups" in line) == (1, ["3"], False)


def test_a_module_in_the_working_directory_is_not_run_by_accident(run, jaxinfer, tmp_path):
    assert run(NUMBERS)[0] == 0
    Path("signal.py").write_text("open('ran', 'w')")
    assert jaxinfer("score", "out", "task.extract.regex=[0-9]")[0] == 0
    assert not Path("ran").exists()


def test_a_part_is_not_scored_into_its_runs_folder(run, jaxinfer):
    assert run(NUMBERS, "shard=1/2")[0] == 0
    assert "would be taken for a part" in jaxinfer("score", "out/parts/1-of-2")[2]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (
            {"prompt_template": "{q} {a[text][0]}", "reference_field": "a[text]"},
            "would put the reference into the prompt",
        ),
        (
            {"choices": ["yes", "no"], "reference_field": "b", "few_shot": {"count": 1}},
            "does not show the choices",
        ),
        ({"choices": ["1", "2"], "reference_field": "c"}, "could be the choice A or B"),
    ],
)
def test_references_that_would_mislead_are_refused(run, no_model, task, message):
    no_model()
    record = {"q": "what", "a": {"text": ["Paris"]}, "b": "yes", "c": 1}
    assert (
        message
        in run(
            {
                "name": "generate",
                "prompts": [record, record | {"q": "who"}],
                "prompt_template": "{q}",
            }
            | task
        )[2]
    )


def test_scores_that_differ_by_rounding_have_an_interval():
    assert RunningMean([1.0, 0.7 + 0.2 + 0.1, 1.0]).interval[1] == 1
