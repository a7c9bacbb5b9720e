"""The counts of `make gpu-report` that come from the scheduler, the runner and the sampler."""

import json

import pytest

from jaxinfer import SamplingParams
from jaxinfer.scheduler.step_size import StepSize
from scripts.gpu import report as gpu_report
from scripts.gpu import step_counts
from scripts.gpu.compiler import matmul_counts, sampler
from scripts.gpu.report import COUNTS, Count
from tests.support.gpus import needs_compiler
from tests.support.tiers import ci_runs

MATMUL_COUNTS = [
    "moe_launches_per_layer",
    "w4_loop_instructions",
    "moe_loops",
    "fp8_weight_copies",
    "w4_launches_per_layer",
    "deterministic_step_tokens",
]


@pytest.mark.slow
def test_steps_with_prompts_hold_little_padding(monkeypatch):
    assert 1 <= step_counts.prefill_padding(400) <= COUNTS["prefill_padding"].limit
    # The load does show the padding of whole chunks in buckets of powers of two.
    monkeypatch.setattr(step_counts, "MEDIAN_PROMPTS", [250])
    monkeypatch.setattr("jaxinfer.runner.shapes.FINER_PREFILL_FROM", 1 << 20)
    monkeypatch.setattr(StepSize, "trim", lambda self, num_tokens, num_decodes: num_tokens)
    assert step_counts.prefill_padding(400) > 1.15


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.05}], ids=["plain", "penalty"])
def test_a_decode_step_is_two_programs_and_three_transfers(settings):
    assert step_counts.decode_step_counts(**settings) == (2, 3)


def test_warmup_compiles_few_programs():
    assert 40 < step_counts.warmup_programs() <= COUNTS["warmup_programs"].limit


@needs_compiler
@pytest.mark.optimized
def test_top_k_and_top_p_take_few_passes_over_the_logits():
    # Finding top-p's cut-off alone takes eight.
    assert 8 < gpu_report.sampler_passes() <= COUNTS["sampler_passes"].limit


@needs_compiler
@pytest.mark.slow
def test_a_greedy_batch_pays_for_no_filter():
    assert sampler.sampler_passes(SamplingParams(temperature=0)) < 6


@needs_compiler
@pytest.mark.slow
def test_a_deterministic_step_and_its_sampler_sort_nothing():
    assert gpu_report.deterministic_sorts() == 0


@needs_compiler
@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("name", ci_runs(MATMUL_COUNTS[:2], MATMUL_COUNTS))
def test_the_matmuls_counts_hold(name, monkeypatch):
    monkeypatch.setattr(matmul_counts, "DECODE_ROWS", [32])
    measure, limit, is_minimum = COUNTS[name]
    found = measure()
    assert found >= limit if is_minimum else limit / 2 <= found <= limit


def test_the_report_is_written_whole_and_fails_on_a_missed_count(tmp_path, monkeypatch, capsys):
    counts = {"few": Count(lambda: 1.23456, 2), "many": Count(lambda: 3, 2)}
    counts["small"] = Count(lambda: 1, 2, is_minimum=True)
    monkeypatch.setattr(gpu_report, "COUNTS", counts)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="many, small"):
        gpu_report.main([])
    gpu_report.main(["few"])
    assert json.loads(gpu_report.OUTPUT.read_text()) == {"few": 1.235, "many": 3, "small": 1}
    assert "MISSED" in capsys.readouterr().out
