import pytest
import yaml

from jaxinfer.experiments.run import Models
from tests.support import models


@pytest.fixture(scope="module")
def kept_models():
    return Models()


@pytest.fixture
def run_task(jaxinfer, tmp_path, monkeypatch, kept_models):
    """Saves a task as configs/c.yaml and runs it. Tests of one model load it once."""
    monkeypatch.setattr("jaxinfer.experiments.sweep.Models", lambda: kept_models)
    (tmp_path / "configs").mkdir()

    def run(model, task, *changes):
        config = {"engine": {"model": str(model), **models.ENGINE}, "task": task}
        (tmp_path / "configs/c.yaml").write_text(yaml.safe_dump(config))
        return jaxinfer("run", "configs/c.yaml", "output_dir=out", *changes)

    return run
