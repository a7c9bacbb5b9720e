import json
import subprocess
import sys

import pytest
import yaml

from jaxinfer import SamplingParams
from jaxinfer.cli import COMMANDS
from tests.support import models
from tests.support.models import edit_json
from tests.support.runs import predictions


@pytest.fixture
def config(tiny_folder, tmp_path):
    values = {
        "engine": {"model": str(tiny_folder), **models.ENGINE},
        "sampling": {"n": 2, "max_tokens": 6},
        "task": {"name": "generate", "prompts": ["long " * 12, {"id": "b", "prompt": "hi"}, "hi"]},
        "output_dir": "out",
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(values))
    return "c.yaml"


def test_run_writes_what_the_engine_says(jaxinfer, config, tmp_path, tiny_llm):
    for chat, call in (("true", lambda p: tiny_llm.chat([{"role": "user", "content": "hi"}], p)),
                       ("false", lambda p: tiny_llm.generate("hi", p))):  # fmt: skip
        overrides = ["sampling.temperature=0", f"task.chat={chat}", f"output_dir={chat}"]
        assert jaxinfer("run", config, *overrides)[0] == 0
        (result,) = call(SamplingParams(temperature=0, max_tokens=6))
        assert predictions(tmp_path / chat)[-1] == {
            "id": 2,
            "index": 1,
            "prediction": result.outputs[0].text,
            "token_ids": result.outputs[0].token_ids,
            "finish_reason": "length",
            "looping": False,
            "prompt_tokens": len(result.prompt_token_ids),
            "kv_tokens_kept": len(result.prompt_token_ids),
            "kv_bytes_kept": len(result.prompt_token_ids) * 2 * 2 * 2 * 16 * 4,
            "kv_share_read": 1,
        }
    manifest = json.loads((tmp_path / "true/manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["config"]["engine"]["dtype"] == "float32"
    assert manifest["config"]["sampling"]["seed"] == 0
    assert manifest["devices"] == ["cpu"]


def test_rows_are_ordered_independent_and_repeatable(jaxinfer, config, tmp_path):
    jaxinfer("run", config)
    first, rows = (tmp_path / "out/predictions.jsonl").read_bytes(), predictions(tmp_path / "out")
    assert [(row["id"], row["index"]) for row in rows] == [
        (i, n) for i in (0, "b", 2) for n in (0, 1)
    ]
    assert len({tuple(row["token_ids"]) for row in rows}) == 6
    assert jaxinfer("run", config, "output_dir=again")[0] == 0
    assert (tmp_path / "again/predictions.jsonl").read_bytes() == first
    jaxinfer("run", config, "task.prompts=[{id: b, prompt: hi}]", "output_dir=part")
    assert predictions(tmp_path / "part") == rows[2:4]


def test_run_without_a_sampling_section_uses_the_models(jaxinfer, config, copied_folder, tmp_path):
    edit_json(copied_folder / "generation_config.json", temperature=0.3, max_new_tokens=2)
    jaxinfer("run", config, "sampling=null", "sampling.seed=1", f"engine.model={copied_folder}")
    sampling = json.loads((tmp_path / "out/manifest.json").read_text())["config"]["sampling"]
    assert (sampling["temperature"], sampling["max_tokens"]) == (0.3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quikstart"], "did you mean 'quickstart'?"),
        (["c.yml"], "did you mean 'c.yaml'?"),
        (["quickstart", "sampling.temprature=1"], "did you mean 'temperature'?"),
        (["quickstart", "engine.model=SmolLM2-135M-Instrct"], f"did you mean '{models.SMOL}'?"),
        (["quickstart", "task.input=none.jsonl"], "none.jsonl'; check the path"),
        (["quickstart", "temperature=1"], "did you mean 'sampling.temperature'?"),
        (["quickstart", "sampling.dtype=half"], "did you mean 'engine.dtype'?"),
        (["quickstart", "sampling.max_tokens="], "write null to unset it"),
        (["quickstart", "--output_dir", "out"], "unknown argument '--output-dir'"),
        (
            ["c.yaml", "task.prompts=[a, {id: doc-7, prompt: bb}]", "engine.max_model_len=7"],
            "task.prompts.1: the prompt has 7",
        ),
        (["passkey", "task.name=vt"], "write {name: ruler, subset: vt}"),
        (["passkey", "task.lenghts=[1k]"], "did you mean 'lengths'?"),
        (["passkey", "task.samples=1M", "task.lengths=[1,2,3,4,5,6]"], "limit of 5,000,000"),
        (["passkey", "task.prompt_template={context.__class__}"], "unknown field"),
        (["passkey", "task.prompt_template={input}"], "must have {context} once"),
        (["passkey", "shard=5/4"], "write it like 2/4"),
        (["ruler", "task.subset=all"], "name a text file with task.haystack"),
        (["passkey", "task={name: infinitebench, subset: passkey}"], "copy with task.input=FILE"),
        (["quickstart", "seed"], "write it like sampling.seed=1"),
        (["c.yaml", "engine.max_model_len=20"], "65 tokens, but max_model_len is 20"),
    ],
)
def test_a_mistake_gets_one_line(jaxinfer, config, arguments, message, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, printed, error = jaxinfer("run", *arguments)
    assert (code > 0, printed, error.count("\n")) == (True, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_chat_remembers_until_it_is_cleared(jaxinfer, tiny_folder, tiny_llm):
    from jaxinfer.cli.terminal import printable

    def reply(*texts):
        roles = ["system", "user", "assistant", "user"]
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return tiny_llm.chat(chat, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].text

    options = ["--system=s", "--temperature=0", "--max-tokens=5", "engine.max_num_seqs=4"]
    typed = f"a\n{'long ' * 50}\nb\n/clear\nb\n/exit\nunread\n"
    code, printed, error = jaxinfer("chat", tiny_folder, *options, typed=typed)
    first = reply("s", "a")
    assert printed == printable(f"{first}\n{reply('s', 'a', first, 'b')}\n{reply('s', 'b')}\n")
    assert code == 0
    assert "max_model_len is 128" in error


def test_convert_writes_a_folder_that_runs(jaxinfer, config, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert jaxinfer("convert", tiny_folder, "orbax")[0] == 0
    jaxinfer("run", config)
    jaxinfer("run", config, "engine.model=orbax", "output_dir=again")
    assert predictions(tmp_path / "again") == predictions(tmp_path / "out")


def test_a_models_escape_codes_stay_text():
    from jaxinfer.cli.terminal import printable

    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "uses_experiments"),
    [([], False), (["serve"], False), (["run"], True), (["compare"], True)],
)
def test_help_imports_only_what_its_command_needs(arguments, uses_experiments):
    command = [sys.executable, "-X", "importtime", "-m", "jaxinfer", *arguments, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage: jaxinfer" in done.stdout
    assert "jaxinfer.cli.terminal" in imported
    assert ("jaxinfer.experiments" in imported) == uses_experiments
    assert not imported & {"jax", "transformers"}


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "lm-eval"])
def test_every_command_has_help_and_refuses_an_unknown_flag(jaxinfer, command):
    status, printed, _ = jaxinfer(command, "-h")
    assert (status, printed.startswith(f"Usage: jaxinfer {command}")) == (0, True)
    status, _, error = jaxinfer(command, "--no-such-flag")
    assert (status, error.count("\n")) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serv"], "did you mean 'serve'?"),
        (["compare", "a"], "required: B"),
        (["convert", "m", "out", "c"], "unknown argument 'c'"),
        (["convert", "m", "out", "--quantise=int4"], "did you mean --quantize?"),
        (["chat", "--temperature", "hot"], "temperature: should be a valid number"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(jaxinfer, arguments, message):
    assert message in jaxinfer(*arguments)[2]
