"""Per-head files, `jaxinfer calibrate`, and sparse runs and their reports."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer import LLM
from jaxinfer.config.sparse import SparseAttention
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.outputs import Prompt
from jaxinfer.sparse import BLOCK, search
from jaxinfer.sparse.head_file import read_budgets
from jaxinfer.sparse.selector import Kind
from tests.support import models, tokenizers
from tests.support.runs import contents, predictions, read_json

RELEASED = Path(__file__).parent.parent / "data" / "heads-v1.json"
ENTRY = '[{"0": %s}, {}]'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = models.random_model(max_position_embeddings=1024, num_hidden_layers=1)
    return models.save(model, tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_per_head_file_has_minferences_meaning(tmp_path, encoding):
    (path := tmp_path / "heads.json").write_text(RELEASED.read_text(), encoding, newline="\r\n")
    default = (Kind.VERTICAL_SLASH, 1000, 6096)
    assert read_budgets(path, num_layers=2, num_heads=3) == [
        [(Kind.VERTICAL_SLASH, 500, 700), (Kind.A_SHAPE, 100, 800), (Kind.BLOCK_SPARSE, 100, 0)],
        [default, (Kind.VERTICAL_SLASH, 3500, 100), default],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[{}]", "for 1 layer.* this model has 2"),
        ('[{}, {"3": ["stream_llm", 1, 1, 1]}]', "layer 1, head '3': .* 0 to 2"),
        (ENTRY % '["vertical_slash", 1, 1, 1]', "did you mean 'vertical_and_slash'"),
        (ENTRY % '["stream_llm", -1, 1, 1]', "whole number .* not -1"),
        (ENTRY % '["stream_llm", NaN, 1, 1]', "whole number"),
        (ENTRY % '"stream_llm"', r"should be \[type"),
        ('[{"0": 1, "0": 2}, {}]', "'0' twice"),
        ('{"0": []}', "should list layers"),
        ("[{},\n{", "line 2: not JSON"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_per_head_file_is_refused_with_the_place(tmp_path, text, cause):
    (path := tmp_path / "heads.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_budgets(path, num_layers=2, num_heads=3)


def test_a_density_is_spent_where_it_keeps_most_mass():
    pairs = np.array([[[10, 40, 100], [10, 40, 100]]], float)
    mass = np.array([[[0.9, 0.95, 1], [0.2, 0.8, 0.999]]])
    assert search.best_within_density(pairs, mass, 0.3).tolist() == [[0, 1]]
    assert search.best_within_density(pairs, mass, 1).tolist() == [[2, 2]]
    assert search.cheapest_with_mass(pairs, mass, 0.92).tolist() == [[1, 2]]
    assert search.cheapest_with_mass(pairs, mass, 1).tolist() == [[2, 2]]
    with pytest.raises(ValueError, match=r"the least is 0\.100"):
        search.best_within_density(pairs, mass, 0.05)


@pytest.mark.slow
def test_the_engine_meets_what_calibration_promised(jaxinfer, folder, tmp_path):
    text = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 2000)))
    (tmp_path / "sample.txt").write_text(text)
    options = "calibrate", folder, "--text", "sample.txt", "--tokens", 768, "--segment", 384
    code, printed, _ = jaxinfer(*options, "--density", 0.6)
    assert code == 0
    (layer,) = json.loads((tmp_path / "heads.json").read_text())
    settings = {"config": "heads.json", "segment": 384, "min_tokens": 0, "measure_mass": True}
    llm = LLM(folder, sparse_attention=settings)
    (result,) = llm.generate(llm.tokenize(text).token_ids[:768], models.greedy(1))
    assert 0.5 < result.attention_density <= 0.6
    assert f"density {result.attention_density:.3f}" in printed
    np.testing.assert_allclose(result.attention_mass[0], [x[3] for x in layer.values()], atol=1e-3)

    assert jaxinfer(*options, "--mass", 0.7, "-o", "mass.json")[0] == 0
    (layer,) = json.loads((tmp_path / "mass.json").read_text())
    assert 0.7 <= min(entry[3] for entry in layer.values()) < 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--mass", 0.9, "--density", 0.2], "not both"),
        (["--mass", 90], "mass: should be less than or equal to 1"),
        (["-o", "short.txt"], "exists already"),
        (["-o", "nowhere/heads.json"], "folder is missing"),
        (["--text", "short.txt"], "the search needs 512"),
        (["--tokens", "2k"], "more than the model's context of 1024"),
    ],
)
def test_calibrate_refuses_bad_input(jaxinfer, folder, tmp_path, options, cause):
    (tmp_path / "short.txt").write_text("Too short.")
    code, _, error = jaxinfer("calibrate", folder, *options)
    assert code == 1
    assert cause in error
    assert contents(tmp_path) == {tmp_path / "short.txt": b"Too short."}


@pytest.mark.slow
def test_a_sweep_plots_against_density_and_knows_its_per_head_file(jaxinfer, folder, tmp_path):
    (heads := tmp_path / "configs" / "heads.json").parent.mkdir()
    heads.write_text(json.dumps([{str(n): ["stream_llm", 1, 1, 1] for n in range(6)}]))
    sparse = {"config": "heads.json", "segment": 512, "min_tokens": 0, "measure_mass": True}
    config = {
        "engine": {"model": str(folder), "max_num_seqs": 1},
        "task": {"name": "passkey", "lengths": [500], "samples": 2},
        "sampling": {"max_tokens": 1},
        "sweep": {"engine.sparse_attention": [None, sparse]},
    }
    (tmp_path / "configs" / "both.yaml").write_text(json.dumps(config))
    code, printed, _ = jaxinfer("run", "configs/both.yaml", "output_dir=out")
    assert code == 0
    assert "density" in printed
    dense, run = (
        tmp_path / "out" / x["folder"] for x in read_json(tmp_path / "out", "sweep")["runs"]
    )
    assert read_json(dense, "metrics")["attention_density"] == 1
    metrics, rows = read_json(run, "metrics"), predictions(run)
    assert metrics["attention_density"] == np.mean([row["attention_density"] for row in rows]) < 0.5
    assert 0 < metrics["speed"]["prefill_seconds"] < metrics["speed"]["seconds"]
    assert len(re.findall(r"layer 0, head \d: 0\.", (run / "report.html").read_text())) == 6
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Score against density" in page
    assert "per 1,000 tokens against density" in page

    before = contents(run)
    assert jaxinfer("run", run / "manifest.json", f"output_dir={run}")[0] == 0
    assert contents(run) == before
    longer = [str(dense / "manifest.json"), ["engine.sparse_attention={pattern: a_shape}"]]
    assert load_plan(*longer).points[0].config.engine.max_num_batched_tokens is None
    heads.write_text("[{}]")
    assert "the per-head file differs" in jaxinfer("run", "configs/both.yaml", "output_dir=out")[2]


def test_the_shipped_sweep_has_dense_beside_sparse():
    dense, *sparse = (point.config for point in load_plan("sparse").points)
    assert dense.engine.sparse_attention is None
    assert all(config.engine.sparse_attention and config.task == dense.task for config in sparse)


def test_the_shipped_sweep_asks_prefill_for_the_key_and_has_a_setting_that_cannot_see_it():
    config = load_plan("sparse").points[-1].config
    blind, tokenizer = config.engine.sparse_attention, tokenizers.byte_level()
    encoder = SimpleNamespace(
        is_chat=True,
        thinks=False,
        max_length=8192,
        tokenizer=tokenizer,
        text=lambda text: tokenizer.encode(text, add_special_tokens=False),
        prompt=lambda text, prefix: Prompt(encoder.text(text + prefix), text + prefix),
    )
    assert blind.pattern == "a_shape"
    for row in config.task.read():
        row, prompt = config.task.encode(row, encoder, seed=0)
        text = tokenizer.decode(prompt.token_ids)  # A character is a token.
        before, *_, after = text.split(row.ground_truth[0])
        # The next token is the key's first digit, as it is after the same words in the needle.
        assert text.endswith(before[before.rindex("\n") + 1 :])
        assert len(before) > blind.sinks + BLOCK
        assert len(after) > blind.local + BLOCK


def test_the_manuals_pattern_runs_by_its_module_name(folder, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "sparse-attention.md").read_text()
    (tmp_path / "my_module.py").write_text(re.search(r"(?s)python\n(import jax.*?)```", manual)[1])
    monkeypatch.syspath_prepend(tmp_path)
    llm = LLM(folder, sparse_attention={"pattern": "my_module:dilated", "min_tokens": 0})
    (result,) = llm.generate(models.random_prompt(1000), models.greedy(1))
    assert 0.4 < result.attention_density < 0.7


def test_a_run_knows_the_file_that_names_its_pattern(tmp_path, monkeypatch):
    source = "import functools; pattern = functools.partial(max, {})"
    monkeypatch.syspath_prepend(tmp_path)
    hashes = set()
    for size in (4, 40):
        (tmp_path / "partly.py").write_text(source.format(size))
        hashes.add(SparseAttention(pattern="partly:pattern").custom_pattern_hash())
    assert len(hashes) == 2


def test_settings_inside_a_swept_mapping_reach_every_sparse_run(tmp_path):
    text = "{extends: sparse, engine: {sparse_attention: {segment: 4k, slash: 7}}}"
    (path := tmp_path / "own.yaml").write_text(text)
    dense, *sparse = load_plan(str(path), ["engine.sparse_attention.min_tokens=5"]).points
    assert dense.config.engine.sparse_attention is None
    settings = [point.config.engine.sparse_attention for point in sparse]
    assert [(s.segment, s.min_tokens, s.slash) for s in settings] == [
        (4096, 5, 160),
        (4096, 5, None),
        (4096, 5, None),
    ]
    assert sparse[1].config.folder.name.endswith("=pattern_xattention_threshold_0.9")
