"""Scores, their intervals, and what is said beside them."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

from jaxinfer.experiments.formatting import score_table
from jaxinfer.experiments.intervals import RunningMean
from jaxinfer.experiments.metrics import compute_metrics
from tests.support import models, tokenizers
from tests.support.runs import predictions, read_json


def share_interval(values):
    return RunningMean(values).interval


def difference_interval(differences):
    return RunningMean(differences, low=-1).interval


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 16), (15, 15), (3, 10), (499, 500)])
def test_right_or_wrong_scores_get_the_exact_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="exact")
    found = share_interval([1.0] * right + [0.0] * (count - right))
    assert found == pytest.approx(tuple(expected))


def test_intervals_are_the_bayesian_bootstraps_and_near_students_with_many_rows():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.2, 0.8, (2, 1000))
    weights = rng.dirichlet(np.ones(13), 100_000)
    ends = [np.quantile(weights @ [*a[:12], end], q) for end, q in ((0, 0.025), (1, 0.975))]
    assert share_interval(a[:12].tolist()) == pytest.approx(ends, abs=0.01)
    expected = stats.ttest_1samp(a, 0).confidence_interval()
    assert share_interval(a.tolist()) == pytest.approx(tuple(expected), abs=0.001)
    expected = stats.ttest_rel(b, a).confidence_interval()
    found = difference_interval((b - a).tolist())
    assert found == pytest.approx(tuple(expected), abs=0.002)


def test_a_right_sample_never_lowers_the_interval():
    scores = [[right / 64] + [0.0] * 15 for right in range(65)]
    assert (np.diff([share_interval(rows) for rows in scores], axis=0) > 0).all()


@pytest.mark.parametrize(
    ("rows", "samples", "score", "correlation"),
    [
        (10, 1, 0.3, 0.5),
        (10, 4, 0.98, 0.1),
        (10, 64, 0.5, 0.9),
        (16, 64, 0.02, 0.5),
        (30, 16, 0.05, 0.5),
        (100, 16, 0.02, 0.9),
        (300, 4, 0.9, 0.01),
    ],
)
def test_intervals_cover_the_truth(rows, samples, score, correlation):
    """Each row has its own chance of a right sample. A second run spoils one row in twenty."""
    rng = np.random.default_rng(0)
    concentration = 1 / correlation - 1
    chances = rng.beta(concentration * score, concentration * (1 - score), (1000, rows))
    first = rng.binomial(samples, chances) / samples
    second = rng.binomial(samples, chances * (rng.random(chances.shape) > 0.05)) / samples
    for interval, trials, truth in (
        (share_interval, first, score),
        (difference_interval, second - first, -0.05 * score),
    ):
        low, high = np.transpose([interval(trial) for trial in trials.tolist()])
        assert np.mean((low <= truth) & (truth <= high)) >= 0.93


@pytest.mark.parametrize(("lost", "won"), [(0.05, 0), (0.1, 0.3)])
def test_paired_intervals_cover_the_truth_with_few_rows(lost, won):
    trials = np.random.default_rng(0).choice([-1, 0, 1], (1000, 20), p=[lost, 1 - lost - won, won])
    ends = np.array([difference_interval(trial.tolist()) for trial in trials])
    assert np.mean((ends[:, 0] <= won - lost) & (won - lost <= ends[:, 1])) > 0.93


def test_empty_outputs_are_counted_and_warned_of():
    common = {"finish_reason": "stop", "looping": False, "prompt_tokens": 9}
    texts = ["", " \n", "\u200b\x00", "0", " . ", "好", "\ufffd", "yes"]
    rows = [common | {"id": n, "prediction": text} for n, text in enumerate(texts)]
    metrics = compute_metrics(rows, None)
    assert metrics["empty"] == metrics["by_length"][0]["empty"] == 3 / 8
    assert metrics["warnings"] == ["3 of 8 samples are empty: they have no visible text"]
    assert dict(zip(*score_table("", [("all", metrics)]), strict=True))["empty"] == "38%"


def test_samples_of_one_prompt_do_not_narrow_the_interval():
    def metrics(samples):
        common = {"finish_reason": "stop", "looping": False, "prompt_tokens": 9}
        rows = [common | {"id": n, "score": n % 2} for n in range(6) for _ in range(samples)]
        return compute_metrics(rows, None)

    assert metrics(50)["score_interval"] == metrics(1)["score_interval"]
    assert metrics(1)["warnings"] == []


def test_a_short_last_window_counts_for_its_tokens_only():
    common = {"finish_reason": "length", "looping": False, "prompt_tokens": 9}
    rows = [
        common | {"id": 0, "score": 0.4, "token_logprobs": [-3.0] * 995},
        common | {"id": 1, "score": 1.0, "token_logprobs": [-1.0] * 5},
    ]
    metrics = compute_metrics(rows, None)
    assert (metrics["score"], metrics["perplexity"]) == pytest.approx((0.403, np.exp(2.99)))
    assert metrics["score_interval"] is metrics["perplexity_interval"] is None


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_right_answer_that_runs_on_is_flagged_and_output_stays_text(jaxinfer, tmp_path):
    def ids(text):
        return tokenizers.byte_level().encode(text, add_special_tokens=False)

    model = models.scripted_model([*ids("?1"), tokenizers.EOS], ids("!2<q>2"), ids("#33"))
    markup = "<script>alert(1)</script>"
    rows = [
        {"prompt": "?", "reference": 1},
        {"prompt": "?", "reference": markup, "id": markup},
        {"prompt": markup + "!", "reference": 2},
        {"prompt": "#", "reference": 4},
    ]
    config = {
        "engine": {"model": str(models.save(model, tmp_path / "model")), **models.ENGINE},
        "sampling": {"temperature": 0, "max_tokens": 60},
        "task": {"name": "generate", "prompts": rows, "metric": "substring", "chat": False},
    }
    (tmp_path / "c.json").write_text(json.dumps(config))
    code, _, warnings = jaxinfer("run", "c.json", "output_dir=out")
    assert code == 0
    assert [row["score"] for row in predictions(tmp_path / "out")] == [1, 0, 1, 0]
    metrics = read_json(tmp_path / "out", "metrics")
    expected = {"score": 0.5, "strict_score": 0.25, "stopped": 0.5, "capped": 0.5, "looped": 0.5}
    assert metrics.items() >= (expected | {"ran_on": 0.25, "failed": 0}).items()

    page = Page(tmp_path / "out/report.html")
    for text in (warnings, page.text):
        assert "1 of 4 samples scored and then ran on" in text
        assert "2 of 4 samples ended in a loop" in text
    assert page.text.count(markup) >= 3
    assert "2<q>2<q>" in page.text
    assert "q" not in page.tags
    assert markup not in (tmp_path / "out/report.html").read_text()
