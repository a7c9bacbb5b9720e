"""Multiple choice by log-likelihood, against lm-eval's `hf` back end."""

import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from tests.support.runs import predictions

CHOICES = ["one", "hello two", "ab", "three, or more"]
QUESTIONS = [{"q": f"{word} {word}?", "choices": CHOICES, "answer": word} for word in CHOICES]
TASK = {"name": "multiple_choice", "prompts": QUESTIONS, "prompt_template": "Q: {q}\nA:"}


@pytest.fixture(scope="module")
def harness(tiny_folder):
    return HFLM(str(tiny_folder), dtype="float32", device="cpu")


@pytest.mark.parametrize(
    ("changes", "context", "endings"),
    [
        ({}, "Q: {q}\nA:", [f" {choice}" for choice in CHOICES]),
        ({"prompt_template": "{q}\n", "length_normalize": True}, "{q}\n", CHOICES),
        (
            {
                "continuation": "letter",
                "system": "Pick.",
                "few_shot": {
                    "count": 1,
                    "prompts": [{"q": "x", "choices": CHOICES, "answer": "ab"}],
                },
            },
            "Pick.\n\nQ: x\nA: C\n\nQ: {q}\nA:",
            [" A", " B", " C", " D"],
        ),
        (
            {"chat": True, "answer_prefix": "It is"},
            "<s><|user|>Q: {q}\nA:<|end|>\n<|bot|>It is",
            [f" {choice}" for choice in CHOICES],
        ),
    ],
    ids=["text", "normalized", "letters", "chat"],
)
def test_logprobs_and_choices_are_lm_evals(
    run_task, tiny_folder, harness, tmp_path, changes, context, endings
):
    assert run_task(tiny_folder, TASK | changes)[0] == 0
    for question, line in zip(QUESTIONS, predictions(tmp_path / "out"), strict=True):
        pairs = [(context.format(**question), ending) for ending in endings]
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        expected = np.array([logprob for logprob, _ in harness.loglikelihood(requests)])
        np.testing.assert_allclose(line["choice_logprobs"], expected, atol=1e-3)
        if changes.get("length_normalize"):
            expected /= list(map(len, CHOICES))
        assert line["prediction"] == "ABCD"[expected.argmax()]
        assert line["score"] == (CHOICES[expected.argmax()] == question["answer"])


def test_the_context_is_computed_once_for_all_choices(run_task, tiny_folder, kept_models, tmp_path):
    task = TASK | {"prompts": [{"q": "x" * 90, "choices": ["a", "b", "c", "d"]}]}
    assert run_task(tiny_folder, task)[0] == 0
    llm = kept_models._loaded[1]
    before = llm.stats().prefilled_tokens
    assert run_task(tiny_folder, task, "output_dir=second")[0] == 0
    context = predictions(tmp_path / "second")[0]["prompt_tokens"]
    assert context < llm.stats().prefilled_tokens - before < 1.3 * context


def test_sampling_settings_are_refused(run_task, tiny_folder):
    assert "so unset sampling.n" in run_task(tiny_folder, TASK, "sampling.n=2")[2]
