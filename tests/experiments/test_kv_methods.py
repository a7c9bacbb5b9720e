"""Runs that keep or read less of the KV cache: their figures, reports and own code."""

import sys
from pathlib import Path

import pytest

from jaxinfer.config.merging import merged
from jaxinfer.engine.weightless import WeightlessModel
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.requests import RequestBuilder
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.scoring.user_code import import_code
from tests.support import models
from tests.support.runs import predictions, read_json

TASK = {"name": "generate", "prompts": ["a" * 39, "b" * 39], "chat": False}
QUICK = ["engine.deterministic=false", "engine.max_num_seqs=1"]
GREEDY = "sampling={temperature: 0, max_tokens: 3, ignore_eos: true}"
BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


def test_a_sweep_reports_what_is_kept_and_plots_the_score_against_it(run_task, tiny_folder):
    task = TASK | {"prompts": [{"prompt": "a" * 39, "answer": "a"}], "reference_field": "answer"}
    sweep = "sweep={engine.kv_compression: [null, {method: streaming_llm, budget: 10}]}"
    status, out, error = run_task(tiny_folder, task, *QUICK, GREEDY, sweep)
    assert status == 0, error
    assert "MiB kept" in out
    dense, cut = (run["metrics"] for run in read_json(Path("out"), "sweep")["runs"])
    assert (dense["kv_tokens_kept"], dense["kv_share_read"]) == (40, 1)
    assert (cut["kv_tokens_kept"], cut["kv_share_read"]) == (10, 0.25)
    assert (dense["kv_bytes_kept"], cut["kv_bytes_kept"]) == (
        40 * BYTES_PER_TOKEN,
        10 * BYTES_PER_TOKEN,
    )
    assert (dense["speed"]["decoded_tokens"], cut["speed"]["decoded_tokens"]) == (2, 1)
    page = Path("out/report.html").read_text()
    assert "Score against MiB of KV cache kept" in page
    assert "Score against decode milliseconds per token" in page


def test_a_scoring_function_is_found_beside_its_config_and_a_manifest_needs_trust(
    run_task, jaxinfer, tiny_folder, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = Path("configs/my_eviction.py")
    source.write_text("def latest(head):\n    return head.places\n")
    method = "engine.kv_compression={method: 'my_eviction:latest', budget: 64}"
    try:
        status, out, error = run_task(tiny_folder, TASK, *QUICK, GREEDY, method)
        assert status == 0, error
        assert "kv_compression skipped nothing" in out + error
        assert predictions(Path("out"))[0]["kv_tokens_kept"] == 40
        assert "trust_code=true" in jaxinfer("run", "out/manifest.json", "output_dir=again")[2]
        source.write_text("def latest(head):\n    return -head.places\n")
        assert "kv_compression's method" in run_task(tiny_folder, TASK, *QUICK, GREEDY, method)[2]
    finally:
        sys.modules.pop("my_eviction", None)
        import_code.cache_clear()


def test_another_method_drops_the_old_ones_defaults_and_keeps_what_was_chosen():
    old = {"method": "pyramidkv", "budget": 99, "window": 8, "kernel": 5, "beta": 3}
    for method, kept in [("snapkv", {"window": 8}), ("streaming_llm", {})]:
        found = merged({"kv_compression": old}, {"kv_compression": {"method": method}})
        assert found["kv_compression"] == {"method": method, "budget": 99} | kept


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    model = models.random_model(max_position_embeddings=1024)
    return models.save(model, tmp_path_factory.mktemp("long"))


def requests_for(folder, **task):
    task |= {"name": "several_questions", "lengths": [800], "samples": 2, "depths": [0, 0.5, 1]}
    config = RunConfig(engine={"model": str(folder)}, task=task, output_dir="out")
    builder = RequestBuilder(config, WeightlessModel(config.engine))
    requests = [builder.build(row) for row in builder.rows()]
    return requests, [builder.prompt_text(request) for request in requests]


@pytest.mark.parametrize("chat", [True, False])
def test_several_questions_share_a_context_that_ends_before_each_of_them(long_folder, chat):
    requests, texts = requests_for(long_folder, chat=chat)
    contexts = [tuple(own.prompt.token_ids[: own.params.context_tokens]) for own in requests]
    assert [contexts.index(context) for context in contexts] == [0, 0, 0, 3, 3, 3]
    assert len(requests[0].prompt.token_ids) == 800
    assert len({own.row.ground_truth[0] for own in requests}) == 6
    for request, text in zip(requests, texts, strict=True):
        question = text[text.index("What is") :]
        noun = question.split("?")[0].split()[-1]
        assert f"The code of the {noun} is {request.row.ground_truth[0]}." in text
        # This tokenizer has a token for each byte, but for the template's.
        after = len(request.prompt.token_ids) - request.params.context_tokens
        assert len(question) - 20 <= after <= len(question) + 1


def test_the_question_can_be_part_of_the_context_but_cannot_come_before_it(long_folder):
    requests, _ = requests_for(long_folder, question_in_context=True)
    assert requests[0].params.context_tokens is None
    with pytest.raises(ValueError, match="must put the question after"):
        requests_for(long_folder, prompt_template="{question} {context}")


def test_an_override_of_a_budget_leaves_the_other_runs_of_a_sweep_as_they_are():
    runs = load_plan("kv-cache", ["engine.kv_compression.budget=512"]).points
    found = [run.config.engine.kv_compression for run in runs]
    assert [own and own.budget for own in found] == [None] * 2 + [512] * 4 + [None] * 3
