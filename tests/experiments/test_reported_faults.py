"""The shipped configs of five faults in other engines, with small models in place of theirs."""

import json

import pytest

from tests.support import models, speculator, tokenizers
from tests.support.families import FAMILIES
from tests.support.runs import predictions, read_json

SMALL = ["engine.max_num_seqs=2", "engine.max_num_batched_tokens=128", "output_dir=out"]
LONG = {"max_position_embeddings": 1024}
PASSKEY = ["task.lengths=[700]", "task.samples=1"]


@pytest.fixture
def run(jaxinfer, tmp_path):
    def run(name, model, *changes):
        folder = models.save(model, tmp_path / "model")
        status, _, error = jaxinfer("run", name, f"engine.model={folder}", *SMALL, *changes)
        assert status == 0, error
        return predictions(tmp_path / "out")

    return run


@pytest.fixture
def verified(jaxinfer, tmp_path):
    """The run's own settings and prompts, against the reference."""

    def verify():
        flags = "--max-length=700", "--output-json=report.json"
        assert jaxinfer("verify", "out/manifest.json", *flags)[0] == 0
        findings = json.loads((tmp_path / "report.json").read_text())["findings"]
        return [f["values"] for f in findings if f["section"] == "answers"]

    return verify


@pytest.mark.slow
def test_four_bits_on_eight_devices_with_a_speculator_decode_a_long_context(
    run, verified, tmp_path
):
    tensors = speculator.random_tensors(models.VOCAB, 48, 16, 4, tied=False)
    draft = f"engine.speculative_config.model={speculator.save(tmp_path / 'draft', tensors)}"
    model = models.random_model(**FAMILIES["llama 3"] | LONG)
    (row,) = run("fault-long-context", model, draft, "engine.quantization=int4", *PASSKEY)
    assert [answer["token_ids"] for answer in verified()] == [row["token_ids"]]


@pytest.mark.slow
def test_seeded_samples_differ(run, tiny_model):
    rows = run("fault-same-samples", tiny_model, "sampling.max_tokens=8")
    assert len({tuple(row["token_ids"]) for row in rows}) == len(rows) == 4


def test_a_quantized_model_in_float16_stops_at_the_templates_end_of_turn(run):
    bot, answer = tokenizers.SPECIALS.index("<|bot|>"), [100, 101, tokenizers.END_OF_TURN]
    model = models.scripted_model([bot, *answer, 100])
    rows = run("fault-empty-tokens", model, "engine.quantization=int4")
    assert [(row["token_ids"], row["finish_reason"]) for row in rows] == [(answer, "stop")] * 2


@pytest.mark.slow
def test_a_prompt_of_three_windows(run, verified):
    model = models.random_model("mistral", sliding_window=200, **LONG)
    (row,) = run("fault-window", model, *PASSKEY)
    assert row["prompt_tokens"] > 600
    assert [answer["token_ids"] for answer in verified()] == [row["token_ids"]]


@pytest.mark.slow
def test_a_sparse_run_past_the_declared_length_ends_its_loop_and_says_so(run, tmp_path):
    model = models.scripted_model()
    model.lm_head.weight.data[100] = 2  # whatever comes before it
    sparse = "engine.sparse_attention={min_tokens: 256, segment: 128}"
    (row,) = run("fault-never-stops", model, sparse, "engine.max_model_len=1024", *PASSKEY)
    assert (row["finish_reason"], row["looping"]) == ("repetition", True)
    assert any("loop" in line for line in read_json(tmp_path / "out", "metrics")["warnings"])
