"""Comparing several runs, and a sweep's table."""

import csv

import numpy as np
import pytest
from scipy import stats

from jaxinfer.experiments.compare import compare_runs, open_runs
from jaxinfer.experiments.metrics import compute_metrics
from jaxinfer.experiments.run_folder import RunFolder
from jaxinfer.experiments.sweep_csv import write_sweep_csv
from tests.support.runs import contents, predictions, write_predictions
from tests.support.stored_runs import sample, store_run

pytestmark = pytest.mark.quick


def scored(scores):
    return [sample(n, i, score=x) for n, row in enumerate(scores) for i, x in enumerate(row)]


def test_several_runs_are_each_compared_with_the_first(jaxinfer, tmp_path):
    store_run(tmp_path / "base", scored([[1], [0], [0], [0]]), seed=0)
    store_run(tmp_path / "up", scored([[0], [1], [1], [1]]), seed=0, top_k=5)
    store_run(tmp_path / "down", scored([[0], [0], [0], [0]]), seed=2)
    code, printed, warnings = jaxinfer("compare", "base", "up", "down")
    lines = [line.split() for line in printed.splitlines()]
    assert (code, warnings) == (0, "")
    assert lines[1:4] == [["A", "base"], ["B", "up"], ["C", "down"]]
    assert ["sampling.seed", "0", "0", "2"] in lines
    assert [line[1:5] for line in lines if line[:1] == ["score"]] == [
        ["4", "0.250", "0.750", "+0.500"],
        ["4", "0.250", "0.000", "-0.250"],
    ]
    assert "B scores higher on 3 of 4 rows, and lower on 1" in printed
    assert "C scores higher on 0 of 4 rows, and lower on 1" in printed


def test_differences_are_paired_by_row_whatever_the_order_of_the_lines(tmp_path):
    rng = np.random.default_rng(0)
    a, b = (rng.random((2, 600, 2)) < [[[0.3]], [[0.5]]]).astype(float)
    paths = [store_run(tmp_path / name, scored(x.tolist())) for name, x in (("a", a), ("b", b))]
    for path in paths:
        write_predictions(path, rng.permutation(predictions(path)))
    comparison = compare_runs(*open_runs(paths))
    assert list(comparison.differences) == ["score", "stopped", "pass@2", "majority"]
    for name, of_row in (("score", np.mean), ("pass@2", np.max)):
        before, after = of_row(a, axis=1), of_row(b, axis=1)
        found = comparison.differences[name]
        assert found[:3] == pytest.approx((before.mean(), after.mean(), (after - before).mean()))
        expected = stats.ttest_rel(after, before).confidence_interval()
        assert found.interval == pytest.approx(tuple(expected), abs=0.004)
    rises = (b - a).sum(axis=1)
    flipped = [(int(flip.key[0]), flip.key[1]) for flip in comparison.flips]
    assert sorted(row for row, _ in flipped) == np.flatnonzero(rises).tolist()
    assert all((b - a)[row, index] == np.sign(rises[row]) for row, index in flipped)


def test_a_pair_that_a_scorer_failed_on_is_left_out_with_a_warning(jaxinfer, tmp_path):
    store_run(tmp_path / "a", scored([[1], [0]]))
    store_run(tmp_path / "b", [sample(0, score_error="it hung"), sample(1, score=0)])
    _, printed, warnings = jaxinfer("compare", "a", "b")
    assert printed.partition("\nscore")[2].split()[:4] == ["1", "0.000", "0.000", "+0.000"]
    assert warnings == "warning: the scores leave out 1 pairs that a scorer failed on\n"


def test_a_run_compares_with_its_rescored_copy(jaxinfer, tmp_path):
    answers = ["Rome", "It is Rome.", "Oslo"]
    samples = [
        sample(n, prediction=text, ground_truth=["Rome"], score=float(text == "Rome"))
        for n, text in enumerate(answers)
    ]
    store_run(tmp_path / "exact", samples)
    assert jaxinfer("score", "exact", "task.metric=substring", "output_dir=lenient")[0] == 0
    code, printed, warnings = jaxinfer("compare", "exact", "lenient")
    lines = [line.split() for line in printed.splitlines()]
    assert (code, warnings) == (0, "")
    assert lines[1:3] == [["task.metric", "null", '"substring"'], []]
    assert lines[4][:5] == ["score", "3", "0.333", "0.667", "+0.333"]
    assert "B scores higher on 1 of 3 rows, and lower on 0\n3 of 3 paired outputs" in printed


def test_the_page_replaces_only_an_earlier_page(jaxinfer, tmp_path):
    run = store_run(tmp_path / "a", scored([[1]]))
    before = contents(run)
    for name in ("report.html", "predictions.jsonl"):
        code, printed, error = jaxinfer("compare", "a", "a", "--output", run / name)
        assert (code, printed) == (1, "")
        assert "is no page of compare" in error
    assert contents(run) == before
    assert "folder is missing" in jaxinfer("compare", "a", "a", "-o", "nowhere/page.html")[2]
    assert [jaxinfer("compare", "a", "a", "-o", "page.html")[0] for _ in range(2)] == [0, 0]


def sweep_table(folder, values, **dialect):
    metrics = compute_metrics(scored([[1, 0], [0, 0]]), {"seconds": 2.5})
    entries = [{"folder": "f", "choices": {"task.x": x}, "metrics": metrics} for x in values]
    write_sweep_csv(RunFolder(folder), entries)
    with (folder / "sweep.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


def test_a_sweeps_table_has_its_settings_and_figures(tmp_path):
    values = [-0.5, None, {"a": [1]}, 'a "b", c\nd', "好"]
    header, *rows = sweep_table(tmp_path, values)
    assert [row[1] for row in rows] == ["-0.5", "null", '{"a": [1]}', *values[3:]]
    found = dict(zip(header, rows[0], strict=True))
    expected = {"score": "0.25", "pass@2": "0.5", "speed.seconds": "2.5", "warnings": ""}
    assert found.items() >= expected.items()
    ends = float(found["pass@2_low"]), float(found["pass@2_high"])
    assert ends == pytest.approx(tuple(stats.binomtest(1, 2).proportion_ci(method="exact")))


def test_text_in_a_sweeps_table_is_never_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"]
    cells = [row[1] for row in sweep_table(tmp_path, formulas)[1:]]
    assert all(cell.startswith("'") for cell in cells)
    assert [cell.replace("'", "") for cell in cells] == [x.replace("'", "") for x in formulas]
    # Where cells end at semicolons, the quotes do not count, and a line break starts a row.
    assert sweep_table(tmp_path, ["Q:\n=1+1"])[1][1] == "Q:\n'=1+1"
    rows = sweep_table(tmp_path, ["a;=1+1;", 'a;"=1+1";'], delimiter=";")
    assert [row[1] for row in rows[1:]] == ["'=1+1", '\'""=1+1""']


def test_a_users_own_sweep_csv_is_kept(tmp_path, caplog):
    (tmp_path / "sweep.csv").write_text("my,notes")
    assert sweep_table(tmp_path, [1]) == [["my", "notes"]]
    assert "is left as it is" in caplog.text
