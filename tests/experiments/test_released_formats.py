"""Run folders that a release wrote must open for ever. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.metrics import compute_metrics
from jaxinfer.experiments.run_folder import RunFolder
from tests.support.runs import contents, read_json

VERSION_1 = Path(__file__).parent.parent / "data" / "run-v1"


def test_version_1_compares_repeats_and_gives_its_metrics(jaxinfer):
    code, printed, warnings = jaxinfer("compare", VERSION_1, VERSION_1)
    assert (code, warnings) == (0, "")
    assert "2 of 2 paired outputs have the same tokens" in printed
    (point,) = load_plan(str(VERSION_1 / "manifest.json")).points
    assert (point.config.task.lengths, point.config.sampling.max_tokens) == ([200], 24)
    stored = read_json(VERSION_1, "metrics")
    found = compute_metrics(RunFolder(VERSION_1).predictions(), None)
    for name in ("score", "stopped"):
        assert found[name] == pytest.approx(stored[name])
    # The stored interval is Wilson's. The exact one for 2 of 2 starts where p² is 0.025.
    assert found["score_interval"] == pytest.approx((0.025**0.5, 1))


@pytest.mark.real_model
def test_version_1_is_known_as_its_own_experiment(jaxinfer, tmp_path):
    before = contents(shutil.copytree(VERSION_1, tmp_path / "out"))
    assert jaxinfer("run", "out/manifest.json", "output_dir=out")[0] == 0
    assert contents(tmp_path / "out") == before
