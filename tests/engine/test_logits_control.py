"""Logits processors, banned tokens and what logprobs report, against transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxinfer import BeamSearchParams, SamplingParams
from tests.support import tokenizers
from tests.support.models import assert_matches, greedy, random_prompt, reference_logprobs

PROMPT = random_prompt(7)
TOKENS = PROMPT["prompt_token_ids"]
PADDING = [[token] for token in range(tokenizers.SIZE, 320)]


def generated_by_transformers(model, count, **options):
    options["bad_words_ids"] = options.get("bad_words_ids", []) + PADDING
    options |= {"do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    tokens = model.generate(torch.tensor([TOKENS]), max_new_tokens=count, **options)
    return tokens[0, len(TOKENS) :].tolist()


def no_repeats(prompt, output, logits):
    assert isinstance(logits, jax.Array)
    return logits.at[np.array(prompt + output)].set(-jnp.inf)


@pytest.mark.quick
def test_processors_change_only_their_own_request(tiny_llm, tiny_model):
    seen = []

    def favour_length(output, logits):
        seen.append(output)
        return np.asarray(logits) + 100 * (np.arange(len(logits)) == 50 + len(output))

    processors = [[no_repeats], [], [favour_length, no_repeats]]
    requests = [greedy(12, logits_processors=own) for own in processors]
    unique, plain, counting = tiny_llm.generate([PROMPT] * 3, requests)
    expected = generated_by_transformers(tiny_model, 12, no_repeat_ngram_size=1)
    assert unique.outputs[0].token_ids == expected
    assert counting.outputs[0].token_ids == list(range(50, 62))
    assert seen == [list(range(50, 50 + count)) for count in range(12)]
    assert_matches(tiny_model, plain)
    assert_matches(tiny_model, counting, is_greedy=False)  # Its logprobs are still the raw ones.


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: 1 / 0, r"logits_processors[0] failed (ZeroDivisionError"),
        (lambda logits: None, "it returned None"),
        (lambda logits: logits[:5], "the shape [5]"),
        (lambda logits: logits * np.nan, "returned NaN"),
        (lambda logits: logits - np.inf, "every token is banned"),
    ],
)
def test_a_faulty_processor_fails_only_its_own_request(tiny_llm, tiny_model, fault, message, at):
    def faulty(output, logits):
        return fault(logits) if len(output) == at else logits

    requests = [greedy(4, n=2, logits_processors=own) for own in ([faulty], [], [lambda _, x: x])]
    failed, *others = tiny_llm.generate([PROMPT] * 3, requests)
    for sample in failed.outputs:
        assert (sample.finish_reason, len(sample.token_ids)) == ("error", at)
        assert message in sample.error
    for other in others:
        assert_matches(tiny_model, other)


def test_allowed_token_ids_and_bad_words_match_transformers(tiny_llm, tiny_model):
    tokenizer = tiny_llm.get_tokenizer()
    letters = tokenizer.encode("abcdef", add_special_tokens=False)
    options = {"suppress_tokens": sorted(set(range(320)) - set(letters))}
    free = tiny_llm.generate(PROMPT, greedy(16, allowed_token_ids=letters))[0].outputs[0]
    assert free.token_ids == generated_by_transformers(tiny_model, 16, **options)

    words = [free.text[:3], free.text[5:7], max("abcdef", key=lambda c: c not in free.text[:7])]
    options["bad_words_ids"] = [tokenizer.encode(word, add_special_tokens=False) for word in words]
    params = greedy(16, allowed_token_ids=letters, bad_words=words)
    sample = tiny_llm.generate(PROMPT, params)[0].outputs[0]
    assert sample.token_ids == generated_by_transformers(tiny_model, 16, **options)
    assert sample.token_ids != free.token_ids
    assert not any(word in sample.text for word in words)


def test_bans_that_leave_no_token_fail_the_request(tiny_llm):
    (a,) = tiny_llm.get_tokenizer().encode("a", add_special_tokens=False)
    params = greedy(5, allowed_token_ids=[a], bad_words=["aaa"])
    sample = tiny_llm.generate(PROMPT, params)[0].outputs[0]
    assert (sample.text, sample.finish_reason) == ("aa", "error")
    assert "every token is banned" in sample.error


def test_minus_one_gives_the_whole_vocabulary(tiny_llm, tiny_model):
    requests = [greedy(3, logprobs=-1, prompt_logprobs=-1), greedy(3, prompt_logprobs=1)]
    whole, other = tiny_llm.generate([PROMPT] * 2, requests)
    for entries in whole.prompt_logprobs[1:] + whole.outputs[0].logprobs:
        by_rank = sorted(entries.values(), key=lambda entry: entry.rank)
        assert [entry.rank for entry in by_rank] == list(range(1, 321))
        assert by_rank == sorted(by_rank, key=lambda entry: -entry.logprob)
    assert_matches(tiny_model, whole)
    assert {len(entries) for entries in other.outputs[0].logprobs} == {3}


def test_without_detokenize_there_are_tokens_and_no_text(tiny_llm, tiny_model):
    requests = [
        greedy(4, detokenize=False),
        greedy(4, detokenize=False, structured_outputs={"regex": "ab"}),
    ]
    plain, constrained = tiny_llm.generate([PROMPT] * 2, requests)
    assert_matches(tiny_model, plain)
    assert tiny_llm.get_tokenizer().decode(constrained.outputs[0].token_ids) == "ab"
    assert plain.outputs[0].text == constrained.outputs[0].text == ""


WARPERS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
}
SETTINGS = [
    {"temperature": 0.6},
    {"temperature": 1.5, "top_k": 70, "top_p": 0.7, "repetition_penalty": 1.3},
    {"temperature": 1.0, "min_p": 0.2},
    {"temperature": 0, "repetition_penalty": 2.0},
]


@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits", "raw_logits"])
def test_each_mode_reports_what_it_names_and_samples_the_same(mode, make_llm, tiny_llm, tiny_model):
    llm = make_llm(logprobs_mode=mode)
    requests = [greedy(3, seed=1, logprobs=-1, prompt_logprobs=0, **own) for own in SETTINGS]
    results = llm.generate([PROMPT] * len(requests), requests)
    raw_results = tiny_llm.generate([PROMPT] * len(requests), requests)
    for settings, result, raw in zip(SETTINGS, results, raw_results, strict=True):
        sample = result.outputs[0]
        assert sample.token_ids == raw.outputs[0].token_ids
        total = 0
        for count, entries in enumerate(sample.logprobs):
            tokens = torch.tensor([TOKENS + sample.token_ids[:count]])
            logits = tiny_model(tokens).logits[:, -1].detach()
            if mode != "raw_logits":
                logits[:, tokenizers.SIZE :] = -np.inf
                for name, warper in WARPERS.items():
                    logits = (
                        warper(settings[name])(tokens, logits) if settings.get(name) else logits
                    )
            expected = logits[0] if "logits" in mode else logits[0].log_softmax(0)
            assert sorted(entries) == expected.isfinite().nonzero().ravel().tolist()
            found = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(found, expected[list(entries)], atol=1e-3)
            total += logits[0].log_softmax(0)[sample.token_ids[count]].item()
        assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)

    expected = reference_logprobs(tiny_model, TOKENS)[0, TOKENS[1]]
    if "logits" in mode:
        expected = tiny_model(torch.tensor([TOKENS])).logits[0, 0, TOKENS[1]].item()
        with pytest.raises(ValueError, match="beam search needs logprobs"):
            llm.beam_search(PROMPT, BeamSearchParams(2, 2))
    assert results[0].prompt_logprobs[1][TOKENS[1]].logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_token_ids": []}, "at least 1 item"),
        ({"allowed_token_ids": [320]}, "outside the model's vocabulary"),
        ({"logits_processors": [lambda logits: logits]}, r"should take \(output_token_ids, logits"),
        ({"logits_processors": ["os:system"]}, "callable"),
        ({"detokenize": False, "stop": "x"}, "stop strings need detokenize"),
    ],
)
def test_bad_settings_are_refused(tiny_llm, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny_llm.generate("a", SamplingParams(**settings))
