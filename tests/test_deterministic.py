"""`deterministic=True`: the same bits, whatever else the engine does."""

import random

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.runner import programs, shapes
from pallas_kernels.paged_attention import xla
from tests.support import models
from tests.support.models import assert_matches, greedy, random_prompt

pytestmark = pytest.mark.optimised


def bits(result):
    outputs = [(x.token_ids, x.logprobs, x.cumulative_logprob) for x in result.outputs]
    return result.prompt_logprobs, outputs


def random_requests(rng, count):
    stem = random_prompt(280, rng.randrange(1000))["prompt_token_ids"]
    for number in range(count):
        own = random_prompt(rng.randint(1, 9), number)["prompt_token_ids"]
        params = SamplingParams(
            n=rng.choice([1, 1, 2]),
            seed=number,
            max_tokens=rng.randint(8, 30),
            ignore_eos=True,
            temperature=rng.choice([0, 0.8]),
            top_p=rng.choice([1, 0.9]),
            presence_penalty=rng.choice([0, 0.5]),
            logprobs=2,
            prompt_logprobs=rng.choice([None, None, 2]),
        )
        yield stem[: rng.choice([0, 0, 7, 120, 270])] + own, params


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_batch_chunks_cache_and_preemption_change_no_bit(make_llm, tmp_path, dtype):
    # One layer has a window and one has none. Both span several blocks of keys.
    model = models.random_model("gemma2", sliding_window=150, max_position_embeddings=320)
    settings = {"folder": models.save(model, tmp_path), "dtype": dtype, "deterministic": True}
    alone = make_llm(**settings, max_num_seqs=1, enable_prefix_caching=False)
    pool = 512 * 2 * 2 * 16 * 2 * (4 if dtype == "float32" else 2)
    crowded = make_llm(
        **settings, max_num_seqs=12, max_num_batched_tokens=53, kv_cache_memory_bytes=pool
    )
    rng, cached = random.Random(0), 0
    for _ in range(3):
        requests = [
            (*request, bits(*alone.generate(*request))) for request in random_requests(rng, 14)
        ]
        for size in (14, 5):
            prompts, params, expected = zip(*rng.sample(requests, size), strict=True)
            results = crowded.generate(list(prompts), params)
            assert list(map(bits, results)) == list(expected)
            cached += sum(result.num_cached_tokens for result in results)
    assert cached
    assert crowded.stats().preemptions
    if dtype == "float32":
        assert_matches(model, *crowded.generate(random_prompt(300), greedy()), 3e-3)


def test_it_is_refused_where_it_does_not_hold(make_llm, copied_folder, monkeypatch):
    models.edit_json(copied_folder / "config.json", max_position_embeddings=301)
    monkeypatch.setattr(xla, "INVARIANT_CPU_TILING", xla.CPU_TILING)
    with pytest.raises(ValueError, match=r"does not hold .* changes in a decode step of 1 rows"):
        make_llm(copied_folder, deterministic=True)
    monkeypatch.setattr(programs, "INVARIANT_ON_CPU", {"xla_cpu_of_another_version": True})
    with pytest.raises(ValueError, match=r"does not hold .*xla_cpu_of_another_version"):
        make_llm(copied_folder, deterministic=True)


def test_a_gpus_single_shape_needs_no_help_from_the_compiler(make_llm, tiny_model, monkeypatch):
    as_on_a_gpu = shapes.StepShapes.from_config
    monkeypatch.setattr(shapes.StepShapes, "from_config", lambda *x: as_on_a_gpu(*x[:2], False))
    monkeypatch.setattr(programs, "INVARIANT_ON_CPU", {})
    monkeypatch.setattr(xla, "INVARIANT_CPU_TILING", xla.CPU_TILING._replace(decodes_apart=False))
    llm = make_llm(deterministic=True)
    compiled = llm.stats().compilations
    prompts, params = [random_prompt(size) for size in (1, 9, 70)], greedy(prompt_logprobs=1)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        assert bits(result) == bits(*llm.generate(prompt, params))
        assert_matches(tiny_model, result)
    assert llm.stats().compilations == compiled
    sampled = greedy(temperature=1, top_p=0.9, seed=1)
    alone = [bits(*llm.generate(prompt, sampled)) for prompt in prompts]
    assert list(map(bits, llm.generate(prompts, sampled))) == alone


@pytest.mark.real_model
@pytest.mark.slow
def test_smollm_gives_the_same_bits_alone_and_in_company():
    llm = LLM(models.SMOL, deterministic=True, max_num_seqs=4, max_num_batched_tokens=32)
    story = "The old lighthouse keeper counted the ships that passed each night. " * 12
    prompts = [story, story + "One night,", "Name a colour.", "def add(a, b):", "1, 1, 2, 3,"]
    params = SamplingParams(seed=1, max_tokens=12, logprobs=5)
    alone = [bits(*llm.generate(prompt, params)) for prompt in prompts]
    assert list(map(bits, llm.generate(prompts, params))) == alone
    llm.reset_prefix_cache()
    together = llm.generate(prompts[::-1], params)[::-1]
    assert list(map(bits, together)) == alone
    assert together[1].num_cached_tokens == 0
