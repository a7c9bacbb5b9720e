"""Configs and prompt files, as people save them."""

import csv
import io
import json
import os
import random

import pytest

from jaxinfer.experiments import records
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.manifest import identify
from jaxinfer.experiments.tasks.generate import Generate
from jaxinfer.tasks import Row

pytestmark = pytest.mark.quick

CONFIG = """\
engine: {model: org/name}   # any LLM argument
sampling: {temperature: 1e-3, max_tokens: 7.5k, stop: [no]}
task: {name: generate, prompts: [What is a KV cache?, Größe]}
"""
ENCODINGS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


def load_run_config(*arguments):
    (point,) = load_plan(*arguments).points
    return point.config


def read(path, **settings):
    return list(Generate(name="generate", input=path, **settings).read())


def write(path, text, encoding="utf-8", newline="\n"):
    path.write_text(text, encoding, newline=newline)
    return str(path)


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
def test_config_in_any_encoding(tmp_path, encoding, newline):
    config = load_run_config(write(tmp_path / "mine.yaml", CONFIG, encoding, newline))
    assert (config.sampling.temperature, config.sampling.stop) == (0.001, ["no"])
    assert config.task.prompts == ["What is a KV cache?", "Größe"]
    assert (config.sampling.max_tokens, config.output_dir) == (7680, "runs/mine")


def test_paths_in_a_file_are_relative_to_it_and_overrides_are_not(tmp_path):
    (tmp_path / "model").mkdir()
    text = "engine: {model: model}\ntask: {name: generate, input: in.txt}\noutput_dir: out"
    path = write(tmp_path / "c.yaml", text)
    config = load_run_config(path)
    assert (config.engine.model, config.output_dir) == (str(tmp_path / "model"), "out")
    assert config.task.input == str(tmp_path / "in.txt")
    config = load_run_config(path, ["task.input=x.txt", "output_dir=2025", "sampling.n=2"])
    assert (config.task.input, config.output_dir, config.sampling.n) == (
        os.path.abspath("x.txt"),
        "2025",
        2,
    )
    assert list(load_run_config(path, ["task.prompts=[a=b]"]).task.read()) == [Row(0, "a=b")]


@pytest.mark.parametrize(
    ("typed", "stop"),
    [
        ("###", ["###"]),
        ("Q:", ["Q:"]),
        ("A #1", ["A #1"]),
        ("\n", ["\n"]),
        ('"\\n"', ["\n"]),
        ('[a, "#"]', ["a", "#"]),
        ("\\n\\n", ["\n\n"]),
        ("'\\n'", ["\\n"]),
        ("[\\n\\n, a\\nb, '\\n', \"\\n\"]", ["\n\n", "a\nb", "\\n", "\n"]),
        ("null", []),
    ],
)
def test_stop_strings_on_the_command_line_stay_as_typed(typed, stop):
    assert load_run_config("quickstart", [f"sampling.stop={typed}"]).sampling.stop == stop


def test_backslash_n_is_a_newline_in_any_override_but_files_are_plain_yaml(tmp_path):
    overrides = [r"task.prompts=[a\nb, 'a \neq b']", r"sweep.sampling.stop=[\n]"]
    config = load_run_config("quickstart", overrides)
    assert (config.task.prompts, config.sampling.stop) == (["a\nb", r"a \neq b"], ["\n"])
    path = write(tmp_path / "c.yaml", CONFIG.replace("Größe", r'a \neq b, "a\nb"'))
    assert load_run_config(path).task.prompts[1:] == [r"a \neq b", "a\nb"]


def test_text_in_a_config_stays_text(tmp_path):
    texts = ["${HOME}", r"${\frac{1}{2}}$", "???", "007", "2024-01-02", "="]
    listed = "".join(f"\n  - {text}" for text in texts)
    path = write(tmp_path / "c.yaml", f"extends: quickstart\ntask:\n  prompts:{listed}")
    assert load_run_config(path).task.prompts == texts


@pytest.mark.parametrize("order", [1, -1])
def test_an_override_outranks_a_swept_mapping_wherever_it_stands(order):
    overrides = [
        "sweep.engine.sparse_attention=[null, {slash: 1, vertical: 2}]",
        "engine.sparse_attention.slash=3",
    ]
    dense, sparse = (
        point.config.engine.sparse_attention
        for point in load_plan("passkey", overrides[::order]).points
    )
    assert (dense, sparse.slash, sparse.vertical) == (None, 3, 2)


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
    "a.csv": "prompt\none\nzwö\u2028lf\n",
    "b.csv": 'sep=;\nMy prompts, v2;;\n\nNote; PROMPT ;\n1,5;one;\n;;\n;"zwö\u2028lf";',
    "a.tsv": "ID\tPrompt\n0\tone\nID\tPrompt\n1.0\tzwö\u2028lf\n",
}


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
@pytest.mark.parametrize("name", FILES)
def test_prompt_files(tmp_path, name, encoding, newline):
    path = write(tmp_path / name, FILES[name], encoding, newline)
    assert read(path) == [Row(0, "one"), Row(1, "zwö\u2028lf")]


@pytest.mark.parametrize("seed", range(8))
def test_records_are_what_json_and_csv_wrote_wherever_reading_pauses(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(records.json_values, "PIECE_CHARACTERS", seed + 1)
    rng = random.Random(seed)

    def text():
        return "x" + "".join(rng.choices(',;"\n\\[]{} é𝄞', k=rng.randrange(20))) + "x"

    rows = [{"id": n, "prompt": text(), "reference": text()} for n in range(9)]
    table = io.StringIO()
    writer = csv.DictWriter(table, rows[0], delimiter=",;\t"[seed % 3], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    for name, content in {
        "a.json": json.dumps(rows, indent=seed % 3 or None),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.csv": table.getvalue(),
    }.items():
        write(tmp_path / name, content)
        assert [record for _, record in records.read_records(tmp_path / name, ["prompt"])] == rows


def test_messages_references_and_templates(tmp_path):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    sloppy = [{"Role": "System ", "Content": "s"}, chat[1]]
    lines = [chat, {"messages": sloppy, "Answer": 7}, {"prompt": "p", "references": ["a", "b"]}]
    path = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, lines)))
    assert read(path) == [Row(0, chat), Row(1, chat, ["7"]), Row(2, "p", ["a", "b"])]
    path = write(
        tmp_path / "a.tsv", 'Prompt\tmy set\nprompt\treference\tanswer\n"Hi" in French?\t\tb'
    )
    assert read(path) == [Row(0, '"Hi" in French?', ["b"])]
    path = write(tmp_path / "a.csv", "Long Question,gold\n{x} y,z")
    settings = {"prompt_template": "{{Q}} {long_question}", "reference_field": "Gold"}
    assert read(path, **settings) == [Row(0, "{Q} {x} y", ["z"])]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("jsonl", '"a"\n\n{"prompt": "b"\n"c"', "line 3: not valid JSON"),
        ("jsonl", '"a"\n{"prompt": "b"}\noops', "line 3: not valid JSON"),
        ("jsonl", '"a"\n{"question": "b"}', "line 2: expected text.*prompt_template"),
        ("jsonl", '{"id": 1, "prompt": "a"}\n"b"', "line 2: the id 1 is used twice"),
        ("jsonl", '[{"role": "user"}]', "line 1: the message .* has no 'content'"),
        ("jsonl", "[" * 100_000, "line 1: too deeply nested"),
        ("jsonl", '{"prompt": "a", "b": ' + "[" * 40 + "]" * 40 + "}", "the limit is 32"),
        ("jsonl", '"a"\n"' + "b" * (5 << 20), "line 2: longer than 2,097,152"),
        ("jsonl", "\n", "has no prompts"),
        ("json", '[\n"a",\n"b"', "line 3: not valid JSON"),
        ("txt", "a\nb\0", "line 2: not UTF-8"),
        ("txt", "a\n" + "b" * (5 << 20), "line 2: longer than"),
        ("csv", "prompt\na\nHello, world", "line 3: 2 cells under 1 headings"),
        ("csv", 'prompt,id\n"a\nb",1\n"c,2\nd,3', "line 4: not valid CSV"),
        ("csv", "prompt,id\n,1", "line 2: expected text"),
        ("tsv", 'prompt\tid\n"To be\t1\nor not"\t2', "line 2: a quote that opens a cell"),
        ("csv", "prompt\na\nprompt,answer\nb,c", "lines 1 and 3 could both be the header"),
        ("csv", "prompt,Prompt\na,b", "two columns are called 'prompt'"),
        ("csv", "question\na", "no header with a column 'prompt'"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_prompt_files_name_the_line(tmp_path, monkeypatch, suffix, text, message):
    for module in (records, records.json_values):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 2 << 20)
    path = write(tmp_path / f"a.{suffix}", text)
    with pytest.raises(ValueError, match=message):
        identify(load_run_config("quickstart", [f"task.input={path}"]))


@pytest.mark.parametrize(
    ("field", "record", "settings"),
    [
        ("answer", {"answer": 42}, {}),
        ("Answers", {"answers": ["42", "forty-two"]}, {}),
        ("answer", {"reference": "42", "answer": "42"}, {}),
        ("gold", {"gold": "42"}, {"reference_field": "Gold"}),
    ],
)
def test_a_template_may_not_show_the_reference(tmp_path, field, record, settings):
    path = write(tmp_path / "a.jsonl", json.dumps({"question": "6 x 7?"} | record))
    with pytest.raises(ValueError, match=r"line 1: .* the reference into the prompt") as refusal:
        read(path, prompt_template=r"{question} \boxed{" + field + "}", **settings)
    escaped = "{{" + field.lower() + "}}"
    assert escaped in str(refusal.value).lower()
    (row,) = read(path, prompt_template=r"{question} \boxed" + escaped, **settings)
    assert row.content == r"6 x 7? \boxed{" + field.lower() + "}"


def test_a_template_may_show_an_answer_that_is_not_the_reference(tmp_path):
    path = write(tmp_path / "a.jsonl", json.dumps({"answer": "41", "reference": "no"}))
    assert read(path, prompt_template="Is it {answer}?") == [Row(0, "Is it 41?", ["no"])]


def test_references_keep_their_meaning(tmp_path):
    text = '{"prompt": "a", "reference": 2.50}\n{"prompt": "b", "reference": NaN}'
    assert [x.ground_truth for x in read(write(tmp_path / "a.jsonl", text))] == [["2.50"], None]
    text = "prompt;reference\na;['x', \"y's\"]\nb;[1, 2]\nc;unread"
    rows = read(write(tmp_path / "a.csv", text), samples=2)
    assert [row.ground_truth for row in rows] == [["x", "y's"], ["[1, 2]"]]


def test_another_task_takes_new_wording_but_not_the_old():
    assert load_run_config("runs-on", ["task.name=kv_retrieval"]).task.prompt_template is None
    overrides = ["task.prompt_template=[A] {context}\\n[/A]", "task.name=kv_retrieval"]
    assert load_run_config("runs-on", overrides).task.prompt_template == "[A] {context}\n[/A]"


def test_extends_merges_and_keeps_each_files_paths(tmp_path):
    (tmp_path / "base").mkdir()
    base = "extends: passkey\nengine: {model: ./m}\ntask: {seed: 3, lengths: null}\n"
    base += "output_dir: taken\n"
    write(tmp_path / "base/b.yaml", base + "sweep: {engine.dtype: [half, float]}")
    assert load_plan(str(tmp_path / "base/b.yaml")).points[0].config.task.lengths == [1024, 4096]
    text = "extends: base/b.yaml\nengine: {dtype: bf16}\ntask: {name: perplexity, input: t.txt}"
    config = load_run_config(write(tmp_path / "c.yaml", text))
    assert (config.engine.model, config.engine.dtype) == (str(tmp_path / "base/m"), "bfloat16")
    assert (config.task.input, config.task.samples) == (str(tmp_path / "t.txt"), 5)
    assert config.output_dir == "runs/c"
    write(tmp_path / "base/b.yaml", "extends: ../c.yaml")
    with pytest.raises(ValueError, match="goes in a circle"):
        load_plan(str(tmp_path / "c.yaml"))


def test_a_sweep_changes_the_engine_slowest_and_keeps_inside_its_folder(tmp_path):
    sweep = "sweep: {sampling: {stop: [../a, ../../a]}, engine.max_model_len: [2k, 4k]}"
    path = write(tmp_path / "c.yaml", CONFIG + sweep)
    configs = [point.config for point in load_plan(path).points]
    assert [(config.engine.max_model_len, *config.sampling.stop) for config in configs] == [
        (length, stop) for length in (2048, 4096) for stop in ("../a", "../../a")
    ]
    assert {str(config.folder.parent) for config in configs} == {"runs/c"}
    assert len({config.folder for config in configs}) == 4
    assert len(load_plan(path, ["sampling.stop=b", "sweep.sampling.n=[1,2,3]"]).points) == 6
    with pytest.raises(ValueError, match="has 4000 runs"):
        load_plan(path, [f"sweep.sampling.seed={list(range(1000))}"])


def test_a_benchmark_is_greedy_and_capped_unless_told_otherwise():
    def sampling(*overrides):
        params = load_run_config("passkey", overrides).sampling
        return params.temperature, params.max_tokens

    assert sampling() == (0, 24)
    assert sampling("sampling.max_tokens=99") == (0, 99)
    assert sampling("sampling.temperature=1") == (1, 24)
