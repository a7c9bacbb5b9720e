import gzip
import json

import pytest

from jaxinfer.bench.limits import Limits
from jaxinfer.bench.machine import Ceilings
from jaxinfer.bench.workloads import parse_workload
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig

SMALL = [
    "--hf-overrides={max_position_embeddings: 400}",
    "--max-num-seqs=2",
    "--max-num-batched-tokens=16",
]


@pytest.fixture(autouse=True)
def small_ceilings(monkeypatch):
    monkeypatch.setattr("jaxinfer.bench.machine.CPU_SIZES", (64, 1 << 20))


def test_bench_prints_saves_and_traces_each_workload(jaxinfer, tiny_folder, tmp_path):
    flags = "--work 2x8x5 1x20x1 mixed:3 --rounds 2 --output-json out.json --profile trace"
    status, out, _ = jaxinfer("bench", tiny_folder, *SMALL, *flags.split())
    assert status == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert [result["work"] for result in report["results"]] == ["2x8x5", "1x20x1", "mixed:3"]
    for result in report["results"]:
        (line,) = (line for line in out.splitlines() if line.startswith(result["work"]))
        assert line.split()[1] == f"{result['measured']['tokens_per_second']:,.1f}"
        assert all(float(cell.replace(",", "")) > 0 for cell in line.split()[1:])
        assert len(result["rounds"]) == 2
        assert (result["measured"]["token_seconds"] is None) == (result["work"] == "1x20x1")
    one_token = report["results"][1]["rounds"][0]
    assert one_token["tokens_per_second"] * one_token["first_token_seconds"] == pytest.approx(1)
    (trace,) = (tmp_path / "trace").rglob("perfetto_trace.json.gz")
    assert b"mixed:3" in gzip.decompress(trace.read_bytes())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--work 8x64", "should look like 8x64x64"),
        ("--work 0x1x1", "requests: should be greater than or equal to 1"),
        ("--work 60000x1mx1", "more than 67,108,864 tokens"),
        ("--work 1x400x1", "needs 401 tokens, and max_model_len is 400"),
        ("--output-json nowhere/out.json", "its folder is missing"),
        ("--round 2", "did you mean --rounds"),
        ("--port 80", "see bench --help"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(
    jaxinfer, tiny_folder, monkeypatch, flags, cause
):
    monkeypatch.setattr("jaxinfer.bench.measure.start", None)
    status, _, error = jaxinfer("bench", tiny_folder, *SMALL, *flags.split())
    assert (status, error.count("\n")) == (1, 1)
    assert cause in error


def test_work_that_outgrows_the_pool_is_refused_before_any_is_timed(jaxinfer, tiny_folder):
    flags = "--kv-cache-memory-bytes=64k", "--work", "1x8x2", "1x8x300"
    status, out, error = jaxinfer("bench", tiny_folder, *SMALL, *flags)
    assert (status, out) == (1, "")
    assert "1x8x300 needs 308 tokens, and the KV pool ends a sequence at" in error


def test_mixed_work_follows_its_seed():
    first, again, other = (parse_workload("mixed:128", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.prompts(99, 1) == again.prompts(99, 1)
    assert max(first.prompt_lengths) > 10 * min(first.prompt_lengths)


def test_limits_of_llama_8b_follow_its_published_size():
    config = EngineConfig(model="llama-3.1-8b", max_num_seqs=256)
    parameters = 8_030_261_248
    table = 128256 * 4096
    kv_bytes = 128 << 10
    limits = Limits(Checkpoint(config).spec, config, 2 * parameters, Ceilings(3e12, 8e14))
    figures = limits.best_figures(parse_workload("1x8kx2"))
    assert figures.token_seconds == pytest.approx(
        (2 * (parameters - table) + 8193 * kv_bytes) / 3e12
    )
    attention = 32 * 4 * 4096 * 8192 * 8193 / 2
    operations = 2 * 8192 * (parameters - 2 * table) + 2 * table + attention
    assert figures.first_token_seconds == pytest.approx(operations / 8e14, rel=1e-4)
    assert figures.tokens_per_second == pytest.approx(2 / sum(figures[1:]))
