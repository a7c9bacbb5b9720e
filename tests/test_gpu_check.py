"""scripts/gpu_check.py, at toy size on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gpus import needs_kernels

SCRIPT = Path(__file__).parent.parent / "scripts" / "gpu_check.py"


def check(tmp_path, *arguments):
    output = tmp_path / "results.json"
    ended = subprocess.run([sys.executable, SCRIPT, "--output", output, *arguments])
    return ended.returncode, json.loads(output.read_text())["parts"]


@needs_kernels
@pytest.mark.slow
def test_every_part_passes_at_toy_size(tmp_path):
    code, parts = check(tmp_path, "--toy", "--seconds", "2000")
    assert code == 0
    assert all(part["ok"] and part["rows"] for part in parts.values())


def test_a_failed_part_is_recorded_and_the_rest_still_run(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "none")
    code, parts = check(tmp_path, "kernels", "attention-speed")
    assert code == 1
    assert ["backend 'none'" in part["error"] for part in parts.values()] == [True, True]


def test_parts_that_outlast_the_time_are_stopped_and_recorded(tmp_path):
    code, parts = check(tmp_path, "kernels", "tiles", "--toy", "--seconds", "0")
    assert code == 1
    assert [part["error"].startswith("stopped after") for part in parts.values()] == [True, True]
