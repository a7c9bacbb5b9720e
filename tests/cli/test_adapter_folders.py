"""Each command, given an adapter, a layer hook or a logprobs mode, is right or refuses it."""

import json
from pathlib import Path

import pytest
from lm_eval.api.instance import Instance

from jaxinfer.experiments.harness import HarnessModel
from tests.support import models, tokenizers
from tests.support.adapters import save_adapter

TOKENIZER = tokenizers.byte_level(tokenizers.TEMPLATE)
FLAGS = [f"--{key}={value}" for key, value in models.ENGINE.items()]


@pytest.fixture(scope="module")
def adapter(tiny_model, tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapted = save_adapter(tiny_model, folder)
    models.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny_folder))
    return folder, adapted


def test_chat_answers_as_peft_does(jaxinfer, adapter):
    folder, adapted = adapter
    tokens = TOKENIZER.encode("<s><|user|>hi<|end|>\n<|bot|>", add_special_tokens=False)
    letters = [TOKENIZER.encode(letter)[-1] for letter in "abcdefghijklmnopqrstuvwxyz"]
    for _ in range(4):
        tokens.append(letters[models.reference_logprobs(adapted, tokens)[-1, letters].argmax()])
    overrides = [f"engine.{flag[2:]}" for flag in FLAGS] + [f"sampling.allowed_token_ids={letters}"]
    _, out, _ = jaxinfer(
        "chat", folder, *overrides, "--temperature=0", "--max-tokens=4", typed="hi"
    )
    assert out == TOKENIZER.decode(tokens[-4:]) + "\n"


def test_lm_eval_scores_as_peft_does(adapter):
    folder, adapted = adapter
    harness = HarnessModel(str(folder), **models.ENGINE)
    ((found, _),) = harness.loglikelihood([Instance("loglikelihood", {}, ("one", " two"), 0)])
    tokens = TOKENIZER.encode("one two")
    rows = models.reference_logprobs(adapted, tokens)
    positions = range(len(TOKENIZER.encode("one")), len(tokens))
    assert found == pytest.approx(sum(rows[at - 1, tokens[at]] for at in positions), abs=1e-3)
    with pytest.raises(ValueError, match="leave out logprobs_mode=processed_logprobs"):
        HarnessModel(str(folder), logprobs_mode="processed_logprobs")


def test_bench_runs_with_the_adapter(jaxinfer, adapter, monkeypatch):
    monkeypatch.setattr("jaxinfer.bench.machine.CPU_SIZES", (64, 1 << 20))
    flags = "--work 1x8x2 --rounds 1 --output-json out.json"
    assert jaxinfer("bench", adapter[0], *FLAGS, *flags.split())[0] == 0
    engine = json.loads(Path("out.json").read_text())["engine"]
    assert (engine["model"], engine["enable_lora"]) == (str(adapter[0]), True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("verify ADAPTER", "verify cannot check a LoRA adapter"),
        ("verify BASE --layer-hook=mine:hook", "verify cannot check a layer_hook"),
        ("verify BASE --logprobs-mode=processed_logprobs", "unset logprobs_mode"),
        ("verify steered.yaml", "verify cannot check sampling.steering"),
        ("convert ADAPTER out", "is a LoRA adapter, and a whole model is needed"),
        ("calibrate ADAPTER", "is a LoRA adapter, and a whole model is needed"),
        ("chat BASE sampling.detokenize=false", "unset sampling.detokenize"),
        ("chat BASE sampling.hidden_states=[0]", "unset sampling.hidden_states"),
    ],
)
def test_the_rest_is_refused_by_name(jaxinfer, adapter, tiny_folder, command, message):
    config = {"engine": {"model": str(tiny_folder)}, "task": {"name": "generate", "prompts": ["a"]}}
    config["sampling"] = {"steering": [{"layer": 0, "vector": [1.0]}]}
    Path("steered.yaml").write_text(json.dumps(config))
    names = {"ADAPTER": adapter[0], "BASE": tiny_folder}
    status, _, error = jaxinfer(*(names.get(word, word) for word in command.split()))
    assert status == 1 and message in error
