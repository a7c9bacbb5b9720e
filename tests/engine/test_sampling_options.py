"""Sampling options through the whole engine."""

import numpy as np
import pytest

from jaxinfer import SamplingParams
from jaxinfer.runner.shapes import StepShapes
from tests.support import models, tokenizers
from tests.support.models import greedy, random_prompt, samples

PROMPT = random_prompt(7)


def sampled(**changes):
    return greedy(**{"max_tokens": 12, "temperature": 1} | changes)


def test_seeded_samples_differ_from_each_other_and_ignore_their_neighbours(tiny_llm):
    alone = samples(tiny_llm.generate(PROMPT, sampled(n=3, seed=5)))
    assert len(set(map(tuple, alone))) == 3
    for neighbour in (sampled(), greedy(), sampled(n=2, top_k=3, top_p=0.5, presence_penalty=1)):
        results = tiny_llm.generate([random_prompt(20), PROMPT], [neighbour, sampled(n=3, seed=5)])
        assert samples(results[1:]) == alone


@pytest.mark.parametrize("length", [4, 5, 6, 17, 33])
def test_a_call_repeats_exactly_in_bfloat16_once_its_prompt_is_cached(make_llm, length):
    llm = make_llm(dtype="bfloat16")
    first, second = (llm.generate(random_prompt(length), sampled(n=3, seed=1))[0] for _ in "12")
    assert second.num_cached_tokens == (length - 1) // 4 * 4
    assert first.outputs == second.outputs


def test_every_seed_bit_counts_and_no_sample_is_another_seeds(tiny_llm):
    seeds = [1, 2, 2**32 + 1, 2**63 + 1, -2, 0]
    found = samples(tiny_llm.generate([PROMPT] * 6, [sampled(n=2, seed=seed) for seed in seeds]))
    assert len(set(map(tuple, found))) == 12


def test_unseeded_requests_differ_but_repeat_with_the_engines_seed(make_llm):
    first, second, other = (
        samples(make_llm(seed=seed).generate([PROMPT] * 2, sampled())) for seed in (3, 3, 4)
    )
    assert first[0] != first[1]
    assert first == second != other


def test_extreme_settings_in_one_batch(tiny_llm):
    (best,), (free,) = (
        samples(tiny_llm.generate(PROMPT, p)) for p in (greedy(12), sampled(seed=1))
    )
    like_greedy = [
        {"temperature": 1e-4}, {"temperature": 1e-40}, {"temperature": 0}, {"top_k": 1},
        {"top_p": 1e-9}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1, "temperature": 1e300},
    ]  # fmt: skip
    unfiltered = [{"top_k": top_k, "top_p": 1} for top_k in (-1, 0, models.VOCAB + 1, 10**40)]
    params = [sampled(seed=1, **options) for options in like_greedy + unfiltered]
    found = samples(tiny_llm.generate([PROMPT] * len(params), params))
    assert best != free
    assert found == [best] * len(like_greedy) + [free] * len(unfiltered)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.5},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -0.7},
        {"presence_penalty": 2.0, "frequency_penalty": 0.3, "logit_bias": {20: 6.0, 30: 5.0}},
    ],
)
def test_penalties_follow_their_definition_beside_any_neighbour(tiny_llm, tiny_model, options):
    import torch

    params, prompt = greedy(25, **options), random_prompt(60)
    context, output = prompt["prompt_token_ids"], []
    for _ in range(25):
        logits = (
            tiny_model(torch.tensor([context + output])).logits[0, -1].detach().double().numpy()
        )
        for token, bias in options.get("logit_bias", {}).items():
            logits[token] += bias
        for token in set(context + output):
            logits[token] *= params.repetition_penalty ** -np.sign(logits[token])
        for token in set(output):
            logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(
                token
            )
        output.append(int(logits[: tokenizers.SIZE].argmax()))

    (plain,) = samples(tiny_llm.generate(PROMPT, greedy(25)))
    assert [output] != samples(tiny_llm.generate(prompt, greedy(25)))
    results = tiny_llm.generate([prompt, PROMPT], [params, greedy(25)])
    assert samples(results) == [output, plain]
    assert samples(tiny_llm.generate([PROMPT, prompt], [greedy(25), params])) == [plain, output]
    models.assert_matches(tiny_model, results[0], is_greedy=False)  # logprobs stay raw


def test_huge_biases_and_penalties_stay_finite(tiny_llm):
    params = sampled(logit_bias={9: 1e300, 10: -1e300}, repetition_penalty=1e-300)
    (sample,) = tiny_llm.generate([8], params)[0].outputs
    assert set(sample.token_ids) <= {8, 9}
    assert sample.finish_reason == "length"


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_ids_past_the_tokenizer_are_never_sampled(tiny_llm, temperature):
    params = sampled(n=4, max_tokens=40, temperature=temperature, logit_bias={310: 100})
    assert max(map(max, samples(tiny_llm.generate(PROMPT, params)))) < tokenizers.SIZE


def test_generation_config_applies_only_without_sampling_params(make_llm, copied_folder):
    models.edit_json(
        copied_folder / "generation_config.json", top_k=1, max_new_tokens=5, do_sample=True
    )
    llm = make_llm(copied_folder)
    best = samples(llm.generate(PROMPT, greedy(5)))
    assert samples(llm.generate(PROMPT)) == best
    (given,) = samples(llm.generate(PROMPT, SamplingParams(seed=1, ignore_eos=True)))
    assert len(given) == 128 - 7
    assert [given[:5]] != best


def test_a_gpus_chains_and_buckets_give_the_cpus_tokens(make_llm, tiny_llm, monkeypatch):
    """Each request runs alone, on its own chain, and then all share the longest."""
    options = [
        {"temperature": 0},
        {"min_p": 0.1},
        {"temperature": 0, "min_tokens": 3, "stop_token_ids": list(range(100))},
        {"presence_penalty": 2},
        {"top_k": 5, "top_p": 0.6},
        {"top_p": 0.4, "frequency_penalty": 2, "logit_bias": {9: 4}},
        {"top_k": 70, "repetition_penalty": 3, "logprobs": 2},
    ]
    params = [SamplingParams(seed=1, max_tokens=8, **option) for option in options]
    prompts = [random_prompt(3 + number) for number in range(len(options))]
    expected = samples(tiny_llm.generate(prompts, params))

    from_config = StepShapes.from_config
    monkeypatch.setattr(StepShapes, "from_config", lambda *given: from_config(*given[:2], False))
    for module in ("rows", "cutoff"):
        monkeypatch.setattr(f"jaxinfer.sampling.{module}.for_cpu", lambda: False)
    llm = make_llm()
    alone = [llm.generate(*request)[0] for request in zip(prompts, params, strict=True)]
    assert samples(alone) == samples(llm.generate(prompts, params)) == expected
