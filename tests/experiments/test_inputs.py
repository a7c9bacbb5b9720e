"""Configs and prompt files, as people save them."""

import json

import pytest

from jaxinfer.experiments.generate_task import GenerateTask, Row
from jaxinfer.experiments.run_config import load_run_config

CONFIG = """\
engine: {model: org/name}   # any LLM argument
sampling: {temperature: 1e-3, max_tokens: 64, stop: [no]}
task: {name: generate, prompts: [What is a KV cache?, Größe]}
"""
ENCODINGS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


def write(path, text, encoding="utf-8", newline="\n"):
    path.write_text(text, encoding, newline=newline)
    return str(path)


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
def test_config_in_any_encoding(tmp_path, encoding, newline):
    config = load_run_config(write(tmp_path / "mine.yaml", CONFIG, encoding, newline))
    assert (config.sampling.temperature, config.sampling.stop) == (0.001, ["no"])
    assert config.task.prompts == ["What is a KV cache?", "Größe"]
    assert config.output_dir == "runs/mine"


def test_paths_in_a_file_are_relative_to_it_and_overrides_are_not(tmp_path):
    (tmp_path / "model").mkdir()
    text = "engine: {model: model}\ntask: {name: generate, input: in.txt}\noutput_dir: out"
    path = write(tmp_path / "c.yaml", text)
    config = load_run_config(path)
    assert (config.engine.model, config.output_dir) == (str(tmp_path / "model"), "out")
    assert config.task.input == str(tmp_path / "in.txt")
    config = load_run_config(path, ["task.input=x.txt", "output_dir=2025", "sampling.n=2"])
    assert (config.task.input, config.output_dir, config.sampling.n) == ("x.txt", "2025", 2)
    assert load_run_config(path, ["task.prompts=[a=b]"]).task.rows() == [Row(0, "a=b")]


@pytest.mark.parametrize(
    ("typed", "stop"),
    [
        ("###", ["###"]),
        ("Q:", ["Q:"]),
        ("A #1", ["A #1"]),
        ("\n", ["\n"]),
        ('"\\n"', ["\n"]),
        ('[a, "#"]', ["a", "#"]),
        ("null", []),
    ],
)
def test_stop_strings_on_the_command_line_stay_as_typed(typed, stop):
    assert load_run_config("quickstart", [f"sampling.stop={typed}"]).sampling.stop == stop


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should have the sections"),
        (CONFIG + "samplng: {}", "did you mean 'sampling'"),
        (CONFIG + "task: {}", "line 4: the key 'task' appears twice"),
        ("engine:\n\tmodel: a", "line 2: .*not tabs"),
        (CONFIG.replace("generate", "generat"), "did you mean 'generate'"),
        (CONFIG.replace("{model: org/name}", "org/name"), "engine: should be a mapping"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: could not determine"),
        ("a: " + "[" * 40 + "]" * 40, "deeper than 32"),
        ("a: " + "[" * 100_000, "nest"),
        ("a: &a [*a]", "more than 1000000 values"),
        (BOMB, "more than 1000000 values"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_configs_name_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_run_config(write(tmp_path / "c.yaml", text))


FILES = {
    "a.txt": "one \n\nzwö\u2028lf\n",
    "a.jsonl": '{"Prompt": "one"}\n\n"zwö\u2028lf"',
    "b.JSON": json.dumps([{"prompt": "one", "note": 1}, "zwö\u2028lf"], indent=2),
}


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
@pytest.mark.parametrize("name", FILES)
def test_prompt_files(tmp_path, name, encoding, newline):
    path = write(tmp_path / name, FILES[name], encoding, newline)
    rows = GenerateTask(name="generate", input=path).rows()
    assert rows == [Row(0, "one"), Row(1, "zwö\u2028lf")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"a"\n\n{"prompt": "b"\n"c"', "line 3: not valid JSON"),
        ('"a"\n{"prompt": "b"}\noops', "line 3: not valid JSON"),
        ('"a"\n{"question": "b"}', "line 2: expected text"),
        ('{"id": 1, "prompt": "a"}\n"b"', "line 2: the id 1 is used twice"),
        ("[" * 100_000, "line 1: too deeply nested"),
        ("\n", "has no prompts"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_prompt_files_name_the_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        GenerateTask(name="generate", input=write(tmp_path / "a.jsonl", text)).rows()
