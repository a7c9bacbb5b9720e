"""lm-eval through this engine, against lm-eval through transformers."""

import json
import random
import sys
from functools import partial, partialmethod
from itertools import islice

import numpy as np
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from jaxinfer.experiments.harness import HarnessModel
from tests.support import models, scripted, tokenizers

DOCUMENTS = [
    {"question": "What is two and two?", "choices": ["four", "a fish", "x"], "label": 0},
    {"question": "Name a colour. " * 7, "choices": ["the sea", "red", "no"], "label": 1},
    {"question": "?", "choices": ["a", "b", "c"], "label": 2},
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.parametrize("options", [[], ["--apply_chat_template", "--num_fewshot", "1"]])
def test_numbers_equal_the_hf_back_ends(jaxinfer, tmp_path, monkeypatch, options):
    # With ids that the tokenizer lacks, transformers would choose some, and this engine none.
    folder = models.save(models.random_model(vocab_size=tokenizers.SIZE), tmp_path / "model")
    # Indexing the harness's own thousands of tasks would take most of this test's time.
    only_ours = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "data.json").write_text(json.dumps(DOCUMENTS))
    data = {"data_files": {"test": str(tmp_path / "data.json")}, "cache_dir": str(tmp_path / "hf")}
    (tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
        }
        (tmp_path / f"tasks/{name}.yaml").write_text(yaml.safe_dump(common | task))

    def evaluate(out, settings, *model):
        arguments = ["--tasks", "tasks", "--device", "cpu", "--log_samples", "--output_path", out]
        settings = f"pretrained={folder},dtype=float32,max_length=64{settings}"
        assert jaxinfer("lm-eval", *model, "--model_args", settings, *arguments, *options)[0] == 0
        (results,) = (tmp_path / out).rglob("results_*.json")
        responses = {
            name: [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]
            for name in TASKS
            for path in (tmp_path / out).rglob(f"samples_{name}_*")
        }
        return json.loads(results.read_text())["results"], responses

    engine = "".join(f",{key}={value}" for key, value in models.ENGINE.items())
    (ours, found), (theirs, expected) = (
        evaluate("ours", engine),
        evaluate("hf", "", "--model", "hf"),
    )
    for name in TASKS:
        figures = {key: x for key, x in theirs[name].items() if isinstance(x, float)}
        assert figures
        assert {key: ours[name][key] for key in figures} == pytest.approx(figures, rel=1e-5)
    assert found["writing"] == expected["writing"]
    assert any(text for (text,) in found["writing"])
    np.testing.assert_allclose(np.float64(found["rolling"]), np.float64(expected["rolling"]), 1e-5)
    found, expected = np.array(found["choice"]), np.array(expected["choice"])
    np.testing.assert_allclose(np.float64(found[..., 0]), np.float64(expected[..., 0]), atol=1e-3)
    assert (found[..., 1] == expected[..., 1]).all()


def test_a_model_in_the_harnesss_config_file_is_left_alone(jaxinfer, monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr("lm_eval.__main__.cli_evaluate", lambda: seen.append(sys.argv[1:]))
    for text in ("model: hf", "tasks: [a]"):
        (tmp_path / "eval.yaml").write_text(text)
        assert jaxinfer("lm-eval", "--config=eval.yaml")[0] == 0
    assert seen == [["--config=eval.yaml"], ["--config=eval.yaml", "--model", "jaxinfer"]]


@pytest.fixture(scope="module")
def harness(tiny_folder):
    return HarnessModel(str(tiny_folder), max_length=24, **models.ENGINE)


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        ("loglikelihood", [" yes"]),
        ("loglikelihood_rolling", []),
        ("generate_until", [{"until": [], "max_gen_toks": 4, "do_sample": False}]),
    ],
)
def test_an_interrupted_run_keeps_its_finished_answers(
    harness, tmp_path, monkeypatch, kind, others
):
    requests = [Instance(kind, {}, (f"Text {n}. " * 4, *others), n) for n in range(6)]
    whole, run = getattr(harness, kind)(requests), harness._run

    def interrupted(*arguments):
        yield from islice(run(*arguments), 4)
        raise KeyboardInterrupt

    cached = CachingLM(harness, str(tmp_path / "cache.db"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(harness, "_run", interrupted)
        getattr(cached, kind)(requests)
    assert len(cached.dbdict) == (2 if kind == "loglikelihood_rolling" else 4)
    resumed = getattr(cached, kind)(requests)
    assert len(cached.dbdict) == len(requests)  # so the keys were the harness's own
    for found, expected in zip(resumed, whole, strict=True):
        assert found == pytest.approx(expected, abs=1e-3)


def test_a_template_that_refuses_a_system_message_gets_none(harness, monkeypatch):
    template = (
        "{{ raise_exception('no') if messages[0].role == 'system' else messages[0].content }}"
    )
    monkeypatch.setattr(harness.tokenizer, "chat_template", template)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert harness.apply_chat_template(chat) == "Hi"


def test_sentencepiece_generations_equal_the_hf_back_ends(tmp_path):
    tokenizer = tokenizers.sentencepiece()
    vocabulary = tokenizer.get_vocab()
    model = models.random_model(vocab_size=len(tokenizer))
    spaced = [token for piece, token in vocabulary.items() if piece.startswith("▁")]
    model.lm_head.weight.data[spaced] *= 4
    folder = str(models.save(model, tmp_path, tokenizer))
    requests = [
        Instance("generate_until", {}, (f"Text {n}", {"until": until, "max_gen_toks": 6}), n)
        for n in range(8)
        for until in (["\n"], [" "], ["e", "t"])
    ]
    ours = HarnessModel(folder, max_length=32, **models.ENGINE)
    theirs = HFLM(folder, device="cpu", dtype="float32", max_length=32)
    assert ours.generate_until(requests) == theirs.generate_until(requests)
    outputs = ours.llm.generate([f"Text {n}" for n in range(8)], models.greedy(1))
    assert any(result.outputs[0].text.startswith(" ") for result in outputs)


def test_scores_have_the_same_bits_alone_and_together(harness):
    requests = [Instance("loglikelihood", {}, ("Text. " * n, " yes"), n) for n in range(1, 4)]
    assert harness.llm.config.deterministic
    assert harness.loglikelihood(requests) == [harness.loglikelihood([x])[0] for x in requests]


def test_a_window_of_longropes_original_length_scores_as_in_the_hf_back_end(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = models.random_model(
        "phi3",
        original_max_position_embeddings=32,
        rope_scaling={"type": "longrope", **factors},
        hidden_size=96,
    )
    folder = str(models.save(model, tmp_path))
    requests = [Instance("loglikelihood", {}, ("Text. " * n, "yes"), n) for n in (1, 9)]
    found = HarnessModel(folder, max_length=32, **models.ENGINE).loglikelihood(requests)
    expected = HFLM(folder, device="cpu", dtype="float32", max_length=32).loglikelihood(requests)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_harnesss_seed_decides_the_samples(harness):
    options = {"until": [], "max_gen_toks": 8, "do_sample": True}

    def samples(seed):
        random.seed(seed)  # as the harness does with `--seed`
        return harness.generate_until([Instance("generate_until", {}, ("Text", options), 0)] * 2)

    assert samples(1) == samples(1) != samples(2)
    assert len(set(samples(1))) == 2


THINKS = ["<think>", "Maybe 3.", "\n\n", "No, more.", "</think>", " 4", "\n\nQ:"]


@pytest.mark.parametrize("special", [(), ("</think>",)], ids=["text", "special token"])
def test_the_answer_after_a_thought_is_the_hf_back_ends(tmp_path, special, caplog):
    folder = str(scripted.save_scripted(tmp_path, THINKS, scripted.OPENS_THOUGHT, special))
    ours = partial(HarnessModel, folder, max_length=64, **models.ENGINE)
    theirs = partial(HFLM, folder, device="cpu", dtype="float32", max_length=64)

    def answers(model, until, limit=12):
        options = {"until": until, "max_gen_toks": limit}
        return model.generate_until([Instance("generate_until", {}, ("2+2?", options), 0)])

    options = {"enable_thinking": False, "chat_template_args": {"enable_thinking": True}}
    thinking = ours(think_end_token="</think>", **options)
    # The `hf` back end finds a special token only by its id.
    marker = thinking.tokenizer.convert_tokens_to_ids("</think>") if special else "</think>"
    reference = theirs(think_end_token=marker, **options)
    assert answers(thinking, ["Q:"]) == answers(reference, ["Q:"]) == ["4\n\n"]
    assert answers(thinking, ["Q:"], 2) == answers(reference, ["Q:"], 2) == ["<think>Maybe 3."]
    assert "1 of 1 generations are scored with their thought; raise" in caplog.text
    # As in the `vllm` back end, a stop does not cut the thought.
    assert answers(thinking, ["\n\n"]) == ["4"]
    chat = [{"role": "user", "content": "Hi"}]
    assert thinking.apply_chat_template(chat) == reference.apply_chat_template(chat)
    assert thinking.apply_chat_template(chat).endswith("</think>\n")
    with pytest.raises(ValueError, match="needs think_end_token"):
        ours(enable_thinking=True)


def test_the_choices_of_a_question_compute_its_context_once(harness):
    context = "A question of 20 b"  # With the BOS token, it has 19 tokens.
    requests = [Instance("loglikelihood", {}, (context, choice), 0) for choice in "abcd"]
    before = harness.llm.stats().prefilled_tokens
    harness.loglikelihood(requests)
    assert harness.llm.stats().prefilled_tokens - before == 19 + 3 * (19 - 16)
