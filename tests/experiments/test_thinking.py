"""Runs of a model that thinks."""

import json

import pytest

from jaxinfer.config import EngineConfig
from jaxinfer.engine.weightless import WeightlessModel
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.experiments.requests import RequestBuilder
from tests.support.runs import contents, predictions, read_json, write_predictions
from tests.support.scripted import OPENS_THOUGHT, save_scripted

# The thought is longer than `passkey`'s cap of 24 tokens, and has a stop string and a number.
THOUGHT = [*"abcdefghijklmnopqrstuvwxyz", "Question:", "7"]
ANSWER = ["It is ", "42", "Question: more", "9"]
TASK = {"name": "generate", "prompts": [{"prompt": "x", "answer": 42}] * 2, "metric": "number"}
PASSKEY = {"name": "passkey", "lengths": 70, "samples": 1, "prompt_template": "{context}"}
GREEDY = "sampling.temperature=0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    says = [*THOUGHT, "</think>", *ANSWER]
    return save_scripted(tmp_path_factory.mktemp("thinks"), says, OPENS_THOUGHT, (), ["<think>"])


@pytest.fixture
def run(run_task, model):
    changes = ['engine.hf_overrides={"max_position_embeddings": 512}']
    return lambda task, *more: run_task(model, task, *changes, GREEDY, *more)


def test_the_answer_alone_is_stopped_and_scored(run, tmp_path):
    assert run(TASK, "sampling.stop=Question:")[0] == 0
    expected = {
        "prediction": "It is 42",
        "reasoning": "".join(THOUGHT),
        "reasoning_tokens": len(THOUGHT) + 1,
        "reasoning_ended": True,
        "score": 1,
    }
    assert predictions(tmp_path / "out")[0].items() >= expected.items()

    in_thought = ["sampling.stop=Question:", "sampling.stop_in_reasoning=true"]
    assert "sampling.stop_in_reasoning differs" in run(TASK, *in_thought)[2]
    assert run(TASK, *in_thought, "output_dir=cut")[0] == 0
    cut = predictions(tmp_path / "cut")[0]
    assert (cut["prediction"], cut["reasoning_ended"], cut["score"]) == ("", False, 0)


def test_a_tasks_cap_leaves_out_the_thought_and_the_users_does_not(run, jaxinfer, tmp_path):
    task = PASSKEY | {"lengths": 120}
    assert run(task)[0] == 0
    (line,) = predictions(tmp_path / "out")
    assert (line["prediction"], line["finish_reason"]) == ("".join(ANSWER), "stop")
    assert read_json(tmp_path / "out", "manifest")["config"]["sampling"]["max_answer_tokens"] == 24
    before = contents(tmp_path / "out")
    assert run(task)[0] == jaxinfer("run", "out/manifest.json", "output_dir=out")[0] == 0
    assert "sampling.max_tokens differs" in run(task, "sampling.max_tokens=24")[2]
    assert contents(tmp_path / "out") == before

    assert run(task, "sampling.max_tokens=24", "output_dir=total")[0] == 0
    (line,) = predictions(tmp_path / "total")
    assert (len(line["token_ids"]), line["reasoning_ended"]) == (24, False)


def test_nothing_is_put_into_an_open_thought(run, tmp_path):
    assert "would be inside a thought" in run(TASK | {"answer_prefix": "So"})[2]
    choices = TASK | {
        "name": "multiple_choice",
        "choices": ["41", "42"],
        "chat": True,
        "metric": None,
    }
    assert "scored inside a thought" in run(choices)[2]
    assert run(TASK | {"answer_prefix": "</think>It is "}, "sampling.stop=Question:")[0] == 0
    line = predictions(tmp_path / "out")[0]
    assert (line["prediction"], "reasoning" in line) == ("42", False)


@pytest.mark.parametrize("thinks", [True, False])
def test_benchmarks_drop_their_lead_in_and_leave_room_only_for_a_thought(model, tmp_path, thinks):
    engine = EngineConfig(
        model=model,
        hf_overrides={"max_position_embeddings": 2000},
        default_chat_template_kwargs={"enable_thinking": thinks},
    )

    def first_request(*changes):
        config = load_plan("passkey", changes).points[0].config
        builder = RequestBuilder(config, WeightlessModel(engine))
        return builder.prompt_text(request := builder.build(next(builder.rows()))), request.prompt

    text, _ = first_request("task.name=ruler", "task.subset=niah_single_1", "task.lengths=900")
    assert text.endswith("<think>\n") == thinks
    assert not text.endswith("</think>\n")
    record = {"context": "!" * 3000, "input": "?", "answer": "1"}
    (tmp_path / "passkey.jsonl").write_text(json.dumps(record))
    changes = ["task.name=infinitebench", "task.subset=passkey", f"task.input={tmp_path}"]
    assert len(first_request(*changes)[1].token_ids) == 2000 - 24 - (500 if thinks else 0)


def test_rows_from_before_thoughts_were_split_off_do_not_mix_with_new_ones(run, jaxinfer, tmp_path):
    out = tmp_path / "out"
    assert run(TASK, "engine.reasoning_parser=none")[0] == 0
    whole = predictions(out)
    assert whole[0]["prediction"] == "".join([*THOUGHT, "</think>", *ANSWER])
    manifest = read_json(out, "manifest")
    del manifest["config"]["engine"]["reasoning_parser"]
    del manifest["experiment"]["engine.reasoning_parser"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    write_predictions(out, whole[:1])
    assert jaxinfer("run", "out/manifest.json")[0] == 0
    assert predictions(tmp_path / "out-repeat") == whole
    assert "add engine.reasoning_parser=none" in run(TASK)[2]
    assert predictions(out) == whole[:1]
    assert run(TASK, "engine.reasoning_parser=none")[0] == 0
    assert predictions(out) == whole
