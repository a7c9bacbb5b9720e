"""A chat template that writes today's date, in runs that go on over several days."""

import datetime
import json

import pytest

from jaxinfer.config import EngineConfig
from jaxinfer.engine.weightless import WeightlessModel
from tests.support import tokenizers
from tests.support.runs import predictions, read_json, write_predictions
from tests.support.scripted import save_scripted

# As in gpt-oss's template, a macro asks for the date.
DATED = "{% macro day() %}{{ strftime_now('%d.%m.%Y') }}{% endmacro %}{{ day() }}"
TASK = {"name": "generate", "prompts": ["a", "b"], "keep_prompt": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("dated"), ["Hi."], DATED + tokenizers.TEMPLATE)


@pytest.fixture
def set_today(monkeypatch):
    def set_today(date):
        monkeypatch.setattr("jaxinfer.experiments.prompt_date.today", lambda: date)

    set_today("2020-02-01")
    return set_today


def dates_in(folder):
    return [row["prompt"][:10] for row in predictions(folder)]


def interrupt(folder):
    write_predictions(folder, predictions(folder)[:1])
    (folder / "metrics.json").unlink()


def test_parts_resuming_and_a_repeat_keep_the_first_day(
    run_task, jaxinfer, model, set_today, tmp_path
):
    out = tmp_path / "out"
    assert run_task(model, TASK, "shard=1/2")[0] == 0
    set_today("2020-02-02")
    assert run_task(model, TASK, "shard=2/2")[0] == 0
    assert read_json(out, "manifest")["config"]["engine"]["chat_template_date"] == "2020-02-01"
    assert jaxinfer("run", "out/manifest.json", "output_dir=again")[0] == 0
    assert dates_in(out) == dates_in(tmp_path / "again") == ["01.02.2020"] * 2

    assert run_task(model, TASK, "engine.chat_template_date=2020-02-01", "output_dir=set")[0] == 0
    set_today("2020-02-01")
    assert run_task(model, TASK, "output_dir=resumed")[0] == 0
    interrupt(tmp_path / "resumed")
    set_today("2020-02-03")
    assert run_task(model, TASK, "output_dir=resumed")[0] == 0
    assert dates_in(tmp_path / "set") == dates_in(tmp_path / "resumed") == ["01.02.2020"] * 2


def test_a_run_with_no_recorded_date_resumes_with_the_right_one(
    run_task, model, set_today, tmp_path
):
    out = tmp_path / "out"
    run_task(model, TASK)
    interrupt(out)
    manifest = read_json(out, "manifest")
    del manifest["config"]["engine"]["chat_template_date"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    set_today("2020-02-02")
    assert "set engine.chat_template_date to the day" in run_task(model, TASK)[2]
    assert run_task(model, TASK, "engine.chat_template_date=2020-02-01")[0] == 0
    assert dates_in(out) == ["01.02.2020"] * 2


def test_a_template_without_a_date_records_none(run_task, model, tmp_path):
    (tmp_path / "plain.jinja").write_text(tokenizers.TEMPLATE)
    run_task(model, TASK, "engine.chat_template=plain.jinja")
    assert read_json(tmp_path / "out", "manifest")["config"]["engine"]["chat_template_date"] is None


def test_outside_a_run_the_date_follows_the_clock_unless_it_is_set(model, monkeypatch):
    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2040, 4, 3)

    chat = [{"role": "user", "content": "a"}]
    fixed = WeightlessModel(EngineConfig(model=model, chat_template_date=datetime.date(2020, 2, 1)))
    running = WeightlessModel(EngineConfig(model=model))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    assert fixed.tokenize(chat).text.startswith("01.02.2020")
    assert running.tokenize(chat).text.startswith("03.04.2040")
    with pytest.raises(ValueError, match="chat_template_date: should be a date like"):
        EngineConfig(model=model, chat_template_date="today")
