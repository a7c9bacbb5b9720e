"""pass@k, the majority vote, groups, thoughts and failed scorers, and what they cost in memory."""

import json
import random
import tracemalloc
from itertools import combinations, product
from math import comb
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from jaxinfer.experiments.formatting import breakdowns, score_table, summary_tables
from jaxinfer.experiments.intervals import RunningMean
from jaxinfer.experiments.metrics import compute_metrics
from jaxinfer.experiments.metrics.many_samples import pass_at_k
from jaxinfer.experiments.pages.listing import Entry, Listing
from tests.support.stored_runs import sample

pytestmark = pytest.mark.quick


def table_row(metrics):
    return dict(zip(*score_table("", [("all", metrics)]), strict=True))


def exact_interval(right, count):
    return pytest.approx(tuple(stats.binomtest(right, count).proportion_ci(method="exact")))


def test_a_running_mean_is_the_exact_mean():
    values = np.random.default_rng(0).random(10_000).tolist()
    assert RunningMean(values).mean == fmean(values)
    assert RunningMean(values).interval == RunningMean(sorted(values)).interval


def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples():
    for scores in product([0, 0.3, 1], repeat=5):
        for k in range(1, 6):
            assert pass_at_k(scores, k) == pytest.approx(fmean(map(max, combinations(scores, k))))
    assert pass_at_k([1.0] * 3 + [0.0] * 2045, 1024) == 1 - comb(2045, 1024) / comb(2048, 1024)


def test_several_samples_give_pass_at_k_for_powers_of_two_and_for_all():
    scores = (np.random.default_rng(0).random((40, 6)) < 0.2).astype(float).tolist()
    samples = [sample(n, i, score=x) for n, row in enumerate(scores) for i, x in enumerate(row)]
    metrics = compute_metrics(samples, None)
    assert metrics["pass_at_k"] == pytest.approx(
        {
            str(k): fmean(max(x) for row in scores for x in combinations(row, k))
            for k in (1, 2, 4, 6)
        }
    )
    solved = sum(map(any, scores))
    assert metrics["pass_at_k_interval"]["6"] == exact_interval(solved, 40)
    assert metrics["pass_at_k_interval"]["1"] == pytest.approx(metrics["score_interval"])
    assert table_row(metrics)["pass@6 (95%)"].startswith(f"{solved / 40:.3f} (")
    assert not compute_metrics(samples[::6], None).keys() & {"pass_at_k", "majority"}


RIGHT = {"score": 1.0, "extracted": "7"}
WRONG = {"score": 0.0, "extracted": "8"}
NO_ANSWER = {"score": 0.0, "extracted": None}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([WRONG, RIGHT, RIGHT], 1),
        ([RIGHT, WRONG, WRONG], 0),
        ([RIGHT, WRONG], 0.5),
        ([RIGHT, RIGHT, WRONG, *(WRONG | {"extracted": x} for x in "123")], 1),
        ([NO_ANSWER, NO_ANSWER, RIGHT], 1),
        ([NO_ANSWER, NO_ANSWER], 0),
        ([WRONG | {"finish_reason": "error"}] * 2 + [RIGHT], 1),
        ([RIGHT | {"extracted": x, "vote": "7"} for x in ("7", "7.0", "$7")] + [WRONG] * 2, 1),
        ([{"prediction": x, "score": float("y" in x)} for x in ("y", " y\n", "n", "", "", "")], 1),
    ],
)
def test_the_majority_is_the_most_common_answer(row, expected):
    samples = [sample(n, i, **fields) for n in range(5) for i, fields in enumerate(row)]
    metrics = compute_metrics(samples, None)
    assert metrics["majority"] == expected
    if expected != 0.5:
        assert metrics["majority_interval"] == exact_interval(5 * expected, 5)


def test_outputs_with_no_answer_are_counted_if_the_task_extracts_one():
    metrics = compute_metrics([sample(n, **x) for n, x in enumerate([RIGHT, NO_ANSWER] * 2)], None)
    assert (metrics["no_answer"], table_row(metrics)["no answer"]) == (0.5, "50%")
    assert metrics["warnings"][0].startswith("no answer was found in 50% of the outputs")
    plain = compute_metrics([sample(0, score=1)], None)
    assert plain["no_answer"] is None
    assert "no answer" not in table_row(plain)


def test_each_group_has_the_metrics_of_its_rows_alone():
    rng = random.Random(0)
    levels = ["9", "10", None, ["a"], "easy"]
    rows = [{"level": rng.choice(levels), "length": n % 2} for n in range(60)]
    samples = [
        sample(n, i, score=rng.random(), groups=groups)
        for n, groups in enumerate(rows)
        for i in range(2)
    ]
    metrics = compute_metrics(samples, None)
    by_level = metrics["by_column"]["level"]
    assert [group["value"] for group in by_level] == ["9", "10", "easy", ["a"], None]
    for group in by_level:
        own = [x for x in samples if x["groups"]["level"] == group["value"]]
        assert group["score"] == pytest.approx(fmean(x["score"] for x in own))
        assert group.items() <= (compute_metrics(own, None) | {"value": group["value"]}).items()
    assert list(breakdowns(metrics)) == ["level", "column length", "length"]
    assert [table[0][0] for table in summary_tables(metrics)] == ["level", "column length"]


def test_a_table_of_very_many_groups_says_that_it_is_cut():
    metrics = compute_metrics([sample(n, score=1, groups={"id": n}) for n in range(201)], None)
    assert len(metrics["by_column"]["id"]) == 201
    assert len(breakdowns(metrics)["id (the first 200 of 201)"]) == 200


def test_a_failed_scorer_is_left_out_named_and_bounded():
    failed = {"score_error": "KeyError: 'x'\n\x1b[2J"}
    rows = [[RIGHT, RIGHT], [RIGHT, failed], [failed, failed], [WRONG, RIGHT]]
    samples = [sample(f"q{n}", i, **x) for n, row in enumerate(rows) for i, x in enumerate(row)]
    metrics = compute_metrics(samples, None)
    assert metrics["score"] == pytest.approx(2.5 / 3)
    assert metrics["pass_at_k"] == {"1": 0.75, "2": 1}
    assert metrics["score_bounds"] == (4 / 8, 7 / 8)
    assert metrics["score_errors"][0] == {"id": "q1", "index": 1} | failed
    assert (metrics["scorer_failed"], table_row(metrics)["scorer failed"]) == (3 / 8, "38%")
    assert metrics["warnings"] == [
        "the scorer failed on 3 of 8 samples, which the score leaves out; with them, it would be "
        "from 0.500 to 0.875. The first is row 'q1': KeyError: 'x'  [2J"
    ]
    none_scored = compute_metrics(samples[4:6], None)
    assert (none_scored["score"], none_scored["score_bounds"]) == (None, (0, 1))


def test_thoughts_are_counted_and_unfinished_ones_say_what_to_do():
    samples = [
        sample(0, reasoning="a", reasoning_tokens=10, reasoning_ended=True),
        sample(1, reasoning="b", reasoning_tokens=50, reasoning_ended=False, prediction=""),
        sample(2),
    ]
    metrics = compute_metrics(samples, None)
    expected = {"thoughts": 2, "reasoning_tokens": 60, "unfinished_thought": 0.5}
    assert metrics.items() >= expected.items()
    expected = {"unfinished thought": "50%", "tokens per thought": "30"}
    assert table_row(metrics).items() >= expected.items()
    assert metrics["warnings"][0] == (
        "1 of 2 thoughts never ended, and left no answer to score; raise sampling.max_tokens, or "
        "set sampling.thinking_token_budget"
    )
    assert compute_metrics(samples[:1], None)["warnings"] == []


def sum_up(count):
    samples = (sample(n // 2, n % 2, score=n / count, groups={"a": 1}) for n in range(count))
    json.dumps(compute_metrics(samples, None))


def pack(count):
    entries = (Entry(str(n), "", ["wrong"], [[("Output", "x" * 500)]], []) for n in range(count))
    assert sum(block.size for block in Listing(entries, []).blocks()) == count


@pytest.mark.parametrize("work", [sum_up, pack])
def test_memory_does_not_grow_with_the_rows(work):
    def peak_bytes(count):
        tracemalloc.start()
        try:
            work(count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    work(10)  # This imports SciPy.
    assert peak_bytes(6000) - peak_bytes(2000) < 30_000
