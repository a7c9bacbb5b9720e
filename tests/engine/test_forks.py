"""The samples of a prompt fork from it: they share its pages, and compute none of it again."""

import pytest

from jaxinfer import SamplingParams
from tests.support import models
from tests.support.families import FAMILIES, LENGTH_DEPENDENT
from tests.support.models import assert_matches, random_prompt

SPARSE = {"pattern": "a_shape", "sinks": 64, "local": 64, "segment": 128, "min_tokens": 100}


def sampled(n, max_tokens=5, **changes):
    return SamplingParams(
        n=n, seed=5, max_tokens=max_tokens, ignore_eos=True, logprobs=1, **changes
    )


def computed_by(llm, *arguments):
    llm.reset_prefix_cache()
    before = llm.stats().computed_tokens
    return llm.generate(*arguments), llm.stats().computed_tokens - before


@pytest.mark.parametrize("length", [1, 28, 29, 31], ids=lambda length: f"{length} tokens")
def test_no_token_is_computed_twice(tiny_llm, tiny_model, length):
    (result,), computed = computed_by(tiny_llm, random_prompt(length), sampled(5))
    assert computed == length + 5 * 4
    assert len({tuple(sample.token_ids) for sample in result.outputs}) == 5
    assert_matches(tiny_model, result, is_greedy=False)


@pytest.mark.parametrize(
    "changes",
    [{}, {"frequency_penalty": -2.0, "top_k": 3, "min_tokens": 5}],
    ids=["plain", "penalties"],
)
def test_a_sample_is_the_same_whether_it_forks_or_runs_the_prompt(make_llm, tiny_llm, changes):
    """With one slot, every second sample runs the prompt. With four, every fifth does."""
    prompts, params = [random_prompt(7), random_prompt(6)], sampled(12, **changes)
    expected = make_llm(max_num_seqs=1).generate(prompts, params)
    for found, alone in zip(tiny_llm.generate(prompts, params), expected, strict=True):
        assert [s.token_ids for s in found.outputs] == [s.token_ids for s in alone.outputs]


def test_a_sparse_segment_is_computed_once(make_llm, tmp_path):
    folder = models.save(models.random_model(max_position_embeddings=512), tmp_path)
    llm = make_llm(folder, sparse_attention=SPARSE, max_num_batched_tokens=128)
    (result,), computed = computed_by(llm, random_prompt(250), sampled(3, temperature=0))
    assert computed == 250 + 3 * 4
    assert result.attention_density < 1
    first, *forks = result.outputs
    for fork in forks:
        assert fork.token_ids == first.token_ids
        assert fork.cumulative_logprob == pytest.approx(first.cumulative_logprob, abs=1e-4)


@pytest.mark.parametrize(
    "config", [FAMILIES["gemma 3"], LENGTH_DEPENDENT["longrope"]], ids=["two pools", "RoPE changes"]
)
def test_forks_match_transformers(make_llm, tmp_path, config):
    model = models.random_model(**config)
    llm = make_llm(models.save(model, tmp_path))
    # RoPE's original length is 32, so these forks cross it with their first or second token.
    for result in llm.generate([random_prompt(32), random_prompt(31)], sampled(3)):
        for sample in result.outputs:
            tokens = result.prompt_token_ids + sample.token_ids
            for position, entries in enumerate(sample.logprobs, len(result.prompt_token_ids)):
                expected = models.reference_logprobs(model, tokens[:position])[-1, tokens[position]]
                assert entries[tokens[position]].logprob == pytest.approx(expected, abs=3e-3)
