"""System prompts, examples, choices and templates, and the dry run that shows them."""

import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.tasks import make_task
from jaxinfer.tasks import Row

SUMS = [{"q": f"{n}+{n}", "answer": 2 * n, "kind": n % 2} for n in range(12)]
COLORS = {"q": "Sky?", "choices": ["red", "blue", "2"]}


def task_of(prompts=SUMS, **settings):
    return make_task({"name": "generate", "prompts": prompts, "prompt_template": "{q}="} | settings)


def examples_of(**settings):
    rows = task_of(few_shot={"count": 3} | settings).read()
    return [row.content.split("\n\n")[:-1] for row in rows]


@pytest.mark.quick
@pytest.mark.parametrize("select", ["random", "random_per_row", "first"])
def test_examples_are_solved_distinct_and_never_the_row_itself(select):
    solved = [f"{row['q']}= {row['answer']}" for row in SUMS]
    twins = [*SUMS, *({"id": f"twin {n}"} | row for n, row in enumerate(SUMS[:1]))]
    for seed in range(20):
        for own, shown in zip(solved, examples_of(select=select, seed=seed), strict=True):
            assert len(set(shown)) == 3
            assert set(shown) <= set(solved) - {own}
        first = next(task_of(twins, few_shot={"count": 9, "select": select, "seed": seed}).read())
        assert solved[0] not in first.content.split("\n\n")


@pytest.mark.quick
def test_the_seed_decides_the_examples_which_rows_share_unless_told_otherwise():
    assert examples_of(seed=1) == examples_of(seed=1) != examples_of(seed=2)
    assert len(set(map(tuple, examples_of()))) == 4  # Three rows have to skip themselves.
    assert len(set(map(tuple, examples_of(select="random_per_row")))) > 8
    assert examples_of(select="first", match="kind")[1] == ["3+3= 6", "5+5= 10", "7+7= 14"]
    few_shot = {"count": 3, "select": "random_per_row"}
    assert (
        list(task_of(few_shot=few_shot, samples=2).read())
        == [*task_of(few_shot=few_shot).read()][:2]
    )


@pytest.mark.quick
def test_examples_as_turns_and_the_whole_prompt_in_the_report():
    pool = [{"q": "a", "why": "Because.", "answer": "b"}]
    few_shot = {"prompts": pool, "count": 1, "format": "chat", "answer_template": "{why} {answer}"}
    task = task_of(SUMS[1:2], few_shot=few_shot, system=r"Use \boxed{}.", answer_prefix="So:")
    (row,) = task.read()
    assert task.describe(row) == (
        "[system]\nUse \\boxed{}.\n\n[user]\na=\n\n[assistant]\nSo: Because. b\n\n[user]\n1+1=So:"
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "choices",
    [["red", "{q}"], '["red", "{q}"]', "['red', '{q}']", "['red'\n '{q}']"],
    ids=["list", "json", "python", "numpy"],
)
def test_templates_index_and_lay_out_lists(choices):
    template = "{c[0]} {c[-1]} {meta[tags][1]} {size [m]}\n{c:letters}\n{c:lines}"
    record = {"C": choices, "meta": {"tags": [1, 2]}, "Size [m]": 3}
    (row,) = task_of([record], prompt_template=template).read()
    assert row.content == "red {q} 2 3\nA. red\nB. {q}\nred\n{q}"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("answer", "reference_is", "letter"),
    [
        ("b", None, "B"),
        ("blue", None, "B"),
        ("2", "text", "C"),
        (2, "index_from_1", "B"),
        ("0.0", "index_from_0", "A"),
    ],
)
def test_a_reference_becomes_its_choices_letter(answer, reference_is, letter):
    task = task_of(
        [COLORS | {"answer": answer}], choices_field="choices", reference_is=reference_is
    )
    assert next(task.read()).ground_truth == [letter]


@pytest.mark.quick
def test_choices_in_columns_may_be_fewer_in_some_rows(tmp_path):
    (tmp_path / "a.csv").write_text("q,A,B,C,answer\nx,1,2,3,C\ny,no,yes,,yes\n")
    settings = {"choices_field": ["a", "b", "c"], "prompt_template": "{q}\n{choices:letters}"}
    assert list(task_of(None, input=tmp_path / "a.csv", **settings).read()) == [
        Row(0, "x\nA. 1\nB. 2\nC. 3", ["C"]),
        Row(1, "y\nA. no\nB. yes", ["B"]),
    ]


CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (SUMS, {"few_shot": {"count": 12}}, "only 11 examples beside the row"),
        (SUMS, {"few_shot": {"count": 1, "split": "train"}}, "few_shot: `split` is for a hub"),
        (SUMS, {"few_shot": {"count": 1, "match": "knd"}}, "did you mean 'kind'"),
        ([CHAT], {"prompt_template": None, "system": "t"}, "and so has task.system"),
        ([COLORS], {"prompt_template": "{choices}"}, "write .*{choices:letters}"),
        ([COLORS], {"prompt_template": "{choices[3]}"}, r"no text for .*{choices\[3\]}"),
        ([COLORS], {"prompt_template": "{q:letters}"}, "needs a list"),
        ([COLORS], {"prompt_template": "{q.__class__}"}, "no text for"),
        ([COLORS], {"choices_field": "q"}, "from 2 to 26 choices"),
        ([COLORS | {"answer": 1}], {"choices_field": "choices"}, "names no choice.*index_from_0"),
        ([{"q": "x", "answer": "A"}], {"choices": ["B", "A"]}, "could be the choice A or B"),
        ([{"q": "x", "answer": ["a"]}], {"prompt_template": "{answer[0]}"}, "put the reference"),
    ],
)
def test_prompts_that_cannot_be_made_name_the_cause(prompts, settings, message):
    with pytest.raises(ValueError, match=message):
        list(task_of(prompts, **settings).read())


def test_parquet_gives_the_values_that_json_would(tmp_path):
    columns = {
        "Q": ["a", "b"],
        "answer": pyarrow.array([0.1, float("nan")], "float32"),
        "day": [datetime.date(2024, 1, 2), None],
        "choices": [["x", "y"], []],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=1)
    rows = list(task_of(None, input=tmp_path / "a.parquet").read())
    assert rows == [Row(0, "a=", ["0.1"]), Row(1, "b=")]
    assert json.dumps(rows[0].columns) == json.dumps(
        {"Q": "a", "answer": 0.1, "day": "2024-01-02", "choices": ["x", "y"]}
    )
    (tmp_path / "b.parquet").write_text("q,answer")
    with pytest.raises(ValueError, match=r"b\.parquet: not a valid Parquet file"):
        list(task_of(None, input=tmp_path / "b.parquet").read())


@pytest.fixture
def dry_run(jaxinfer, copied_folder, tmp_path):
    (copied_folder / "model.safetensors").unlink()
    prompts = [{"prompt": "1+1", "answer": "1+1=2\n#### 2"}, {"prompt": "x" * 90, "answer": "3"}]
    task = {"name": "generate", "prompts": prompts, "reference_extract": "last_number"}
    config = {"engine": {"model": str(copied_folder)}, "task": task}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    return lambda *changes: jaxinfer("run", "c.yaml", "--dry-run", *changes)


def test_a_dry_run_shows_each_run_of_a_sweep_without_weights(dry_run, tmp_path):
    code, printed, _ = dry_run("task.system=Add.", "sweep.task.chat=[true, false]")
    assert code == 0
    chat, plain = printed.split("=== run 2 of 2: task.chat=false")
    # The tokenizer has a token for each byte, and one for each marker.
    shown = "15 tokens\n<s><|user|>Add.<|end|>\n<|user|>1+1<|end|>\n<|bot|>\n--- reference: 2\n"
    assert shown in chat
    assert "10 tokens\nAdd.\n\n1+1\n" in plain
    assert "prompt tokens: 10 to 97, median 10, 107 in all\nevery prompt fits" in plain
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ("engine.max_model_len=64", 1, "1 of 2 prompts cannot run; the first is task.prompts.1"),
        ("sampling.max_tokens=50", 0, "task.prompts.1: room for 33 of 50 tokens"),
        (
            "task.max_prompt_tokens=90",
            0,
            "lose their middle; the first is task.prompts.1: 5 tokens",
        ),
    ],
)
def test_a_dry_run_says_what_does_not_fit(dry_run, change, status, message):
    code, printed, _ = dry_run(change)
    assert code == status
    assert message in printed


@pytest.mark.quick
def test_a_file_in_place_of_a_hub_data_set_drops_its_split():
    changes = ["task.input=test.jsonl", "task.few_shot.input=train.jsonl"]
    task = load_plan("gsm8k", changes).points[0].config.task
    assert (task.subset, task.split, task.few_shot.split) == (None, None, None)
    assert task.few_shot.count == 5


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("temperature: 0", [], "c.yaml: unknown key 'temperature'; did you mean 'sampling.temp"),
        ("task: {max_tokens: 5}", [], "did you mean 'sampling.max_tokens'?"),
        ("task: {output_dir: x}", [], "did you mean 'output_dir'?"),
        ("sampling: {metric: f1}", [], "did you mean 'task.metric'?"),
        ("", ["--temperature", "0.5"], "so write sampling.temperature=0.5"),
        ("", ["--max-model-len=4k"], "so write engine.max_model_len=4k"),
        ("", ["--task.samples", "3"], "so write task.samples=3"),
        ("task: {name: hellaswag}", [], "lm-eval --model_args pretrained=MODEL --tasks hellaswag"),
        ("task: {name: gsm8k}", [], "write `extends: gsm8k`"),
        (None, [], "--tasks arc_easy"),
    ],
)
def test_a_setting_in_the_wrong_place_is_pointed_to_the_right_one(
    jaxinfer, tmp_path, text, arguments, message
):
    (tmp_path / "c.yaml").write_text(f"extends: quickstart\n{text}")
    code, _, error = jaxinfer("run", "arc_easy" if text is None else "c.yaml", *arguments)
    assert code == 1
    assert message in error
