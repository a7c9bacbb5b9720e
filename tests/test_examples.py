"""The scripts in examples/, with a small random model in place of the one that they name."""

import ast
import re
import runpy
import shlex
from pathlib import Path

import pytest
import transformers
import yaml

from jaxinfer import LLM
from tests.support import models

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs a script on the given engine, and returns the script's variables and what it printed."""

    def run(name, start_engine):
        monkeypatch.setattr("jaxinfer.LLM", lambda _, **settings: start_engine(**settings))
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        return variables, capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    model = models.random_model(max_position_embeddings=4608)
    return models.save(model, tmp_path_factory.mktemp("long"))


def test_every_example_has_a_test():
    names = {path.stem for path in EXAMPLES.glob("*.py")}
    assert [name for name in names if f"test_{name}" not in globals()] == []


def test_chat(run_example, tiny_llm):
    variables, printed = run_example("chat", lambda: tiny_llm)
    assert len(variables["results"]) == 2
    for result in variables["results"]:
        first, second = result.outputs
        assert first.token_ids != second.token_ids
        assert f"[{first.finish_reason}] {first.text}\n" in printed
        assert f"[{second.finish_reason}] {second.text}\n" in printed


def test_streaming(run_example, tiny_llm):
    variables, printed = run_example("streaming", lambda: tiny_llm)
    (result,) = tiny_llm.chat(variables["messages"], variables["params"])
    assert result.outputs[0].text
    assert printed == result.outputs[0].text + "\n"


def test_structured_output(run_example, long_folder, make_llm):
    variables, printed = run_example("structured_output", lambda: make_llm(long_folder))
    assert variables["result"].outputs[0].finish_reason == "stop"
    assert variables["review"].sentiment in ("positive", "negative")
    assert f"stars={variables['review'].stars}" in printed


def test_scoring(run_example, tiny_llm, tiny_model):
    variables, printed = run_example("scoring", lambda: tiny_llm)
    expected = {}
    for result in variables["results"]:
        tokens = result.prompt_token_ids
        logprobs = models.reference_logprobs(tiny_model, tokens[:-1])
        expected[result.prompt] = logprobs[range(len(tokens) - 1), tokens[1:]].sum()
    assert variables["scores"] == pytest.approx(expected, abs=0.01)
    assert printed.splitlines()[0].endswith(max(expected, key=expected.get))


def test_long_context(run_example, long_folder):
    variables, printed = run_example("long_context", lambda **own: LLM(long_folder, **own))
    result = variables["result"]
    assert len(result.prompt_token_ids) == pytest.approx(4000, rel=0.05)
    assert result.prompt.endswith("The pass key is ")
    assert result.outputs[0].error is None
    assert 0 < result.attention_density < 1
    assert f"attention density: {result.attention_density:.2f}" in printed


def test_many_devices(run_example, make_llm, tiny_llm):
    variables, printed = run_example("many_devices", make_llm)
    on_one_device = tiny_llm.generate(variables["prompts"], variables["params"])
    assert printed.startswith("4 devices")
    assert models.samples(variables["results"]) == models.samples(on_one_device)


@pytest.mark.slow
def test_grpo(tiny_folder, tmp_path, monkeypatch, capsys):
    flags = [
        f"--model={tiny_folder}",
        f"--output={tmp_path}",
        "--learning-rate=0.01",
        "--length=96",
    ]
    monkeypatch.setattr("sys.argv", ["", *flags])
    variables = runpy.run_path(str(EXAMPLES / "grpo.py"))
    before, after = map(float, re.findall(r"held-out reward ([\d.]+),", capsys.readouterr().out))
    assert after > before + 0.1

    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (result,) = variables["llm"].generate(models.random_prompt(20), models.greedy())
    models.assert_matches(saved, result)


def test_the_first_experiment_guide(jaxinfer, tiny_folder):
    """Saves the guide's two files and types its commands, as a reader would."""
    guide = (ROOT / "docs/guides/first-experiment.md").read_text()
    blocks = dict(re.findall(r"(?s)```(csv|yaml)\n(.*?)```", guide))
    config = yaml.safe_load(blocks["yaml"])
    # Determinism's probe would take longer than all of the runs.
    config["engine"] |= models.ENGINE | {"model": str(tiny_folder), "deterministic": False}
    Path("capitals.csv").write_text(blocks["csv"])
    Path("capitals.yaml").write_text(yaml.safe_dump(config))
    for command in re.findall(r"^\$ jaxinfer (.*)", guide, re.M):
        status, _, errors = jaxinfer(*shlex.split(command))
        assert not status, errors

    original, sampled, repeated = (
        Path("runs", name, "predictions.jsonl").read_text()
        for name in ("capitals", "sampled", "capitals-repeat")
    )
    assert original.count('"ground_truth"') == 8
    assert original == repeated != sampled


def test_own_architecture(monkeypatch, capsys, make_llm):
    """`test_new_family.py` compares its numbers."""
    monkeypatch.setattr("jaxinfer.model.families._registered", {})
    monkeypatch.setattr("jaxinfer.LLM", lambda _, **settings: make_llm(max_num_seqs=1, **settings))
    variables = runpy.run_path(str(EXAMPLES / "own_architecture.py"), run_name="__main__")
    assert isinstance(
        variables["llm"]._engine.layout.spec.layers[0].mixer, variables["ScalableAttention"]
    )
    assert len(ast.literal_eval(capsys.readouterr().out)) == 4
