"""Runs with adapters, steering, hidden states and layer hooks, against PEFT and transformers."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from jaxinfer.engine.weightless import WeightlessModel
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.manifest import identify
from jaxinfer.experiments.requests import RequestBuilder
from jaxinfer.scoring.user_code import import_code
from tests.support import models, tokenizers
from tests.support.adapters import save_adapter
from tests.support.runs import predictions, read_json, write_predictions

TEXTS = ["one two", "hello", "three, or more"]
TASK = {"name": "generate", "prompts": TEXTS, "chat": False}
CHOICE = {"name": "multiple_choice", "prompts": [{"q": "a", "choices": ["x", "y"], "answer": "x"}]}
CHOICE["prompt_template"] = "{q}"
GREEDY = ["sampling={temperature: 0, max_tokens: 3, ignore_eos: true, logprobs: 0}"]
VECTOR = np.random.default_rng(0).normal(size=models.SHAPE["hidden_size"]).round(3).tolist()
STEERING = f"sampling.steering=[{{layer: 0, scale: 2, vector: {VECTOR}}}]"
OUT = Path("out")
encode = tokenizers.byte_level(tokenizers.TEMPLATE).encode


@pytest.fixture
def run_task(run_task):
    """With one row at a time, bits repeat without the deterministic steps, which compile slowly."""
    engine = "engine.deterministic=false", "engine.max_num_seqs=1"
    return lambda model, task, *changes: run_task(model, task, *engine, *changes)


def assert_logprobs_match(reference, folder):
    for text, line in zip(TEXTS, predictions(folder), strict=True):
        tokens = line["token_ids"]
        expected = models.reference_logprobs(reference, encode(text) + tokens[:-1])[-3:]
        found = [row[str(token)] for row, token in zip(line["logprobs"], tokens, strict=True)]
        np.testing.assert_allclose(found, expected[range(3), tokens], atol=1e-3)


def cut_short(folder):
    write_predictions(folder, predictions(folder)[:2])
    (folder / "metrics.json").unlink()


def steered(model):
    return model.model.layers[0].register_forward_hook(
        lambda _, __, output: output + 2 * torch.tensor(VECTOR)
    )


def adapter_of(model, base, folder, **options):
    adapted = save_adapter(model, folder, **options)
    models.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return adapted


def test_a_sweep_over_adapters_is_pefts_and_notices_a_changed_adapter_or_base(
    run_task, jaxinfer, tiny_model, copied_folder, tmp_path, caplog
):
    references = {
        name: adapter_of(tiny_model, copied_folder, tmp_path / name, seed=seed)
        for seed, name in enumerate("ab")
    }
    arguments = copied_folder, TASK, *GREEDY, "sweep.engine.model=[./a, ./b]"
    status, shown, _ = run_task(*arguments, "--dry-run")
    assert status == 0 and "one two" in shown
    assert run_task(*arguments)[0] == 0
    for name, reference in references.items():
        assert_logprobs_match(reference, OUT / f"engine.model={name}")
    folder = OUT / "engine.model=b"
    manifest = read_json(folder, "manifest")
    assert manifest["config"]["engine"]["model"] == str(tmp_path / "b")
    assert manifest["base_model"] == {"model": str(copied_folder), "revision": None}

    whole = (folder / "predictions.jsonl").read_bytes()
    cut_short(folder)
    assert run_task(*arguments)[0] == 0
    assert jaxinfer("run", folder / "manifest.json", "output_dir=again")[0] == 0
    assert "not as in the original" not in caplog.text
    for repeat in (folder, Path("again")):
        assert (repeat / "predictions.jsonl").read_bytes() == whole

    shutil.copy("b/adapter_model.safetensors", "kept")
    shutil.copy("a/adapter_model.safetensors", "b")
    assert "(the adapter differs)" in run_task(*arguments)[2]
    shutil.copy("kept", "b/adapter_model.safetensors")
    assert run_task(*arguments)[0] == 0
    models.save(models.random_model(seed=1), copied_folder)
    assert "(the model or a file of it differs)" in run_task(*arguments)[2]


def test_hidden_states_are_stored_and_survive_resuming_splitting_and_scoring(
    run_task, jaxinfer, tiny_folder, tiny_model
):
    arguments = tiny_folder, TASK, *GREEDY, STEERING, "sampling.hidden_states=[1]"

    def check(folder):
        for text, line in zip(TEXTS, predictions(folder), strict=True):
            states = []
            record = tiny_model.model.layers[1].register_forward_hook
            with steered(tiny_model), record(lambda *call: states.append(call[2][0])):  # noqa: B023
                models.reference_logprobs(tiny_model, encode(text) + line["token_ids"][:-1])
            stored = load_file(folder / line["hidden_states"])
            assert stored.keys() == {"prompt.1", "output.1"}
            np.testing.assert_allclose(stored["prompt.1"], states[0][:-2], atol=1e-3)
            np.testing.assert_allclose(stored["output.1"], states[0][-3:], atol=1e-3)

    assert run_task(*arguments)[0] == 0
    check(OUT)
    whole = (OUT / "predictions.jsonl").read_bytes()
    cut_short(OUT)
    (OUT / predictions(OUT)[0]["hidden_states"]).unlink()
    assert run_task(*arguments)[0] == 0
    check(OUT)
    assert (OUT / "predictions.jsonl").read_bytes() == whole

    split = *arguments, "output_dir=split"
    assert run_task(*split, "shard=1/2")[0] == 0
    shutil.rmtree("split/parts/1-of-2/hidden_states")
    assert "lacks the hidden states of 2 samples" in run_task(*split, "shard=2/2")[2]
    Path("split/parts/1-of-2/metrics.json").unlink()
    assert run_task(*split, "shard=1/2")[0] == 0
    shutil.rmtree("split/parts")
    check(Path("split"))
    assert jaxinfer("score", "split", "task.extract=last_number", "output_dir=scored")[0] == 0
    check(Path("scored"))


def test_steering_reaches_multiple_choice(run_task, tiny_folder, tiny_model):
    assert run_task(tiny_folder, CHOICE, STEERING)[0] == 0
    (line,) = predictions(OUT)
    for choice, found in zip("xy", line["choice_logprobs"], strict=True):
        tokens = encode(f"a {choice}")
        with steered(tiny_model):
            rows = models.reference_logprobs(tiny_model, tokens)
        positions = range(len(encode("a")), len(tokens))
        assert found == pytest.approx(sum(rows[at - 1, tokens[at]] for at in positions), abs=1e-3)


def test_token_bans_hold_and_each_setting_is_part_of_the_identity(run_task, tiny_folder):
    a, b = encode("a")[-1], encode("b")[-1]
    bans = f"sampling.allowed_token_ids=[{a}, {b}]", "sampling.bad_words=[a]"
    arguments = tiny_folder, TASK, *GREEDY, *bans, f"sampling.logit_bias={{{a}: 50}}", STEERING
    assert run_task(*arguments)[0] == 0
    assert [line["prediction"] for line in predictions(OUT)] == ["bbb"] * 3
    for change in (
        f"sampling.allowed_token_ids=[{b}]",
        "sampling.bad_words=[c]",
        "sampling.hidden_states=[0]",
        STEERING.replace(str(VECTOR[-1]), "0.5"),
    ):
        assert f"({change.partition('=')[0]} differs)" in run_task(*arguments, change)[2]


def test_steering_alone_keeps_the_models_own_sampling(copied_folder, tmp_path):
    models.edit_json(copied_folder / "generation_config.json", top_k=3)
    (file := tmp_path / "c.yaml").write_text(f"task: {TASK}\nengine: {{model: {copied_folder}}}")
    (planned,) = load_plan(str(file), [STEERING]).points
    sampling = RequestBuilder(planned.config, WeightlessModel(planned.config.engine)).sampling
    assert (sampling.top_k, list(sampling.steering[0].vector)) == (3, VECTOR)


def test_a_layer_hook_is_located_hashed_and_needs_trust(
    run_task, jaxinfer, tiny_folder, tiny_model, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("configs/hook_factor.py").write_text("FACTOR = 0.5")
    Path("configs/other_hook.py").write_text("def keep(layer, hidden, tokens): return hidden")
    Path("configs/damp_hook.py").write_text(
        "from hook_factor import FACTOR\n"
        "def damp(layer, hidden, tokens): return hidden.at[:, :9].multiply(FACTOR)"
    )
    arguments = tiny_folder, TASK, *GREEDY, "engine.layer_hook=damp_hook:damp"
    assert run_task(*arguments)[0] == 0
    factors = torch.where(torch.arange(len(VECTOR)) < 9, 0.5, 1)
    first, last = (layer.register_forward_hook for layer in tiny_model.model.layers)
    with first(lambda *call: call[2] * factors), last(lambda *call: call[2] * factors):
        assert_logprobs_match(tiny_model, OUT)

    assert "engine.layer_hook would import" in jaxinfer("run", "out/manifest.json")[2]
    (repeat,) = load_plan("out/manifest.json", ["trust_code=true"]).points
    key = "the layer hook's source"
    assert identify(repeat.config)[key] == read_json(OUT, "manifest")["experiment"][key]
    import_code(f"{Path('configs').absolute()}/other_hook:keep")  # A sweep would load it too.
    assert run_task(*arguments)[0] == 0
    Path("configs/hook_factor.py").write_text("FACTOR = 0.6")
    assert f"({key} differs)" in run_task(*arguments)[2]


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        (TASK, "sampling.logits_processors=[os:getcwd]", "a run cannot take logits_processors"),
        (TASK, "sampling.detokenize=false", "unset sampling.detokenize"),
        (CHOICE, "sampling.hidden_states=[0]", "unset sampling.hidden_states"),
        (CHOICE, "engine.logprobs_mode=raw_logits", "engine.logprobs_mode is raw_logits"),
        (
            {"name": "perplexity", "input": "c.yaml"},
            "engine.logprobs_mode=processed_logits",
            "mode",
        ),
    ],
)
def test_what_cannot_be_scored_or_stored_is_refused(run_task, tiny_folder, task, change, message):
    status, _, error = run_task(tiny_folder, task, change)
    assert status == 1 and message in error and not OUT.exists()
