"""Fixtures for the quantized checkpoints in tests/data."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.models import greedy
from tests.support.quantized import DATA


@pytest.fixture
def check(make_llm):
    def run(name, folder=None, tolerance=1e-3, **settings):
        """The 20 likeliest tokens' logprobs at each position; the last comes from a decode step."""
        expected = np.load(DATA / name / "expected.npz")
        tokens = expected["tokens"].tolist()
        settings = {"dtype": "float32", "max_num_seqs": 1, "max_model_len": 32} | settings
        llm = make_llm(folder or DATA / name, **settings)
        forced = greedy(2, prompt_logprobs=20, logprobs=20, logit_bias={tokens[-1]: 100})
        (result,) = llm.generate(tokens[:-1], forced)
        rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        for row, wanted in zip(rows, expected["logprobs"], strict=True):
            found = [entry.logprob for entry in row.values()]
            np.testing.assert_allclose(found, wanted[list(row)], atol=tolerance, rtol=0)
        return llm

    return run


@pytest.fixture
def copy(tmp_path):
    return lambda name: Path(shutil.copytree(DATA / name, tmp_path / name))
