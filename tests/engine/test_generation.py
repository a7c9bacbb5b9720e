"""The whole engine against transformers, whatever the scheduler does to a request."""

import numpy as np
import pytest

from jaxinfer import SamplingParams
from tests.support import models
from tests.support.gpus import needs_kernels
from tests.support.models import assert_matches, greedy, random_prompt, samples

PAGE_BYTES = 2 * 2 * 2 * 4 * 16 * 4  # layers, KV heads, K and V, tokens, head size, float32


@pytest.mark.parametrize("length", [1, 2, 4, 15, 16, 17, 50])
def test_prompt_and_output_logprobs_match_transformers(tiny_llm, tiny_model, length):
    (result,) = tiny_llm.generate(random_prompt(length), greedy(prompt_logprobs=2))
    assert result.prompt_logprobs[0] is None
    assert_matches(tiny_model, result)


def test_more_requests_than_slots_come_back_in_order(tiny_llm, tiny_model):
    prompts = [random_prompt(length) for length in (30, 1, 9, 44, 3, 17, 5, 21, 2)]
    results = tiny_llm.generate(prompts, [greedy(20 - 2 * n) for n in range(9)])
    for n, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        assert result.prompt_token_ids == prompt["prompt_token_ids"]
        assert len(result.outputs[0].token_ids) == 20 - 2 * n
        assert_matches(tiny_model, result)


@pytest.mark.parametrize("neighbours", [[], [3]])
def test_decode_across_every_page_block_and_bucket_edge(make_llm, tiny_model, neighbours):
    llm = make_llm(max_num_batched_tokens=64)
    prompts = [random_prompt(length) for length in [2, *neighbours]]
    results = llm.generate(prompts, [greedy(None), greedy(40)][: len(prompts)])
    assert len(results[0].outputs[0].token_ids) == 126
    for length in (15, 16, 17, 31, 32, 33, 63, 64, 65, 127):
        results += llm.generate([random_prompt(n) for n in [length, *neighbours]], greedy(2))
    for result in results:
        assert_matches(tiny_model, result)


def test_logprobs_have_ranks_text_and_a_sum(tiny_llm, tiny_model):
    params = SamplingParams(seed=1, temperature=3, max_tokens=12, logprobs=2, ignore_eos=True)
    (result,) = tiny_llm.generate("hello", params)
    (sample,) = result.outputs
    expected = models.reference_logprobs(tiny_model, result.prompt_token_ids + sample.token_ids)
    rows = expected[len(result.prompt_token_ids) - 1 : -1]
    for token, entries, row in zip(sample.token_ids, sample.logprobs, rows, strict=True):
        order = np.argsort(-row).tolist()
        assert entries.keys() == {token, *order[:2]}
        assert all(entry.rank == order.index(id_) + 1 for id_, entry in entries.items())
        assert entries[token].decoded_token == tiny_llm.get_tokenizer().decode([token])
    total = sum(row[token] for token, row in zip(sample.token_ids, rows, strict=True))
    assert sample.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_prompt_logprobs_are_whole_when_the_prompt_is_cached(tiny_llm, tiny_model):
    prompt = random_prompt(11, seed=22)
    for _ in range(2):
        (result,) = tiny_llm.generate(prompt, greedy(prompt_logprobs=1))
        assert (len(result.prompt_logprobs), result.num_cached_tokens) == (11, 0)
        assert_matches(tiny_model, result)
    assert tiny_llm.generate(prompt, greedy())[0].num_cached_tokens == 8


def test_prompt_logprobs_span_several_parts_of_one_step(make_llm, tiny_model):
    llm = make_llm(max_num_batched_tokens=512)
    prompts = [random_prompt(length) for length in (100, 7, 120, 90)]
    params = [greedy(2, prompt_logprobs=top) for top in (0, None, 3, 1)]
    for result in llm.generate(prompts, params):
        assert_matches(tiny_model, result)


def test_fully_cached_prompt_recomputes_its_last_page(tiny_llm, tiny_model):
    results = [tiny_llm.generate(random_prompt(8, seed=23), greedy())[0] for _ in range(3)]
    assert [result.num_cached_tokens for result in results] == [0, 4, 4]
    for result in results:
        assert_matches(tiny_model, result)


def test_a_follow_up_reuses_the_pages_of_the_answer(tiny_llm, tiny_model):
    (first,) = tiny_llm.generate(random_prompt(6, seed=5), greedy(11))
    follow_up = first.prompt_token_ids + first.outputs[0].token_ids + [9, 10]
    (second,) = tiny_llm.generate({"prompt_token_ids": follow_up}, greedy())
    assert second.num_cached_tokens == 16
    assert_matches(tiny_model, second)


def test_preempted_requests_resume_with_the_same_tokens(make_llm, tiny_llm, tiny_model):
    prompts = [random_prompt(length, seed=24) for length in (5, 9, 3, 6)]
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.4}
    params = [greedy(30, temperature=1, seed=n, prompt_logprobs=1, **penalties) for n in range(4)]
    alone = [tiny_llm.generate(*request)[0] for request in zip(prompts, params, strict=True)]

    cramped = make_llm(kv_cache_memory_bytes=10 * PAGE_BYTES)
    results = cramped.generate(prompts, params)
    assert cramped.stats().preemptions >= 3
    assert samples(results) == samples(alone)
    for result in results:
        assert_matches(tiny_model, result, is_greedy=False)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_share_one_prefill(make_llm, tiny_model, prefix_caching):
    llm = make_llm(enable_prefix_caching=prefix_caching)
    (result,) = llm.generate(random_prompt(41), greedy(5, temperature=1, n=4, seed=0))
    assert llm.stats().computed_tokens == 41 + 4 * 4
    assert [sample.index for sample in result.outputs] == [0, 1, 2, 3]
    assert_matches(tiny_model, result, is_greedy=False)
    (again,) = llm.generate(random_prompt(41), greedy(1))
    assert again.num_cached_tokens == (40 if prefix_caching else 0)


def test_a_request_that_can_never_fit_is_refused_and_the_next_is_served(make_llm, caplog):
    llm = make_llm(kv_cache_memory_bytes=8 * PAGE_BYTES)
    assert "holds 32 tokens, fewer than max_model_len (128)" in caplog.text
    assert f"kv_cache_memory_bytes={32 * PAGE_BYTES}" in caplog.text
    with pytest.raises(ValueError, match=r"40 tokens.*holds 32"):
        llm.generate(random_prompt(40))
    (sample,) = llm.generate(random_prompt(3), greedy(None))[0].outputs
    assert (len(sample.token_ids), sample.finish_reason) == (30, "length")


def test_prompts_at_the_context_limit(make_llm):
    llm = make_llm(max_model_len=32)
    (sample,) = llm.generate(random_prompt(31), greedy(100))[0].outputs
    assert (len(sample.token_ids), sample.finish_reason) == (1, "length")
    for length in (32, 33):
        with pytest.raises(ValueError, match=f"has {length} tokens, but max_model_len is 32"):
            llm.generate(random_prompt(length))


def test_a_prefix_hit_with_more_pages_than_a_step_can_send(make_llm, tiny_model, monkeypatch):
    monkeypatch.setattr("jaxinfer.runner.runner.EXTRA_UPDATES", 16)
    llm = make_llm(max_num_seqs=2, block_size=1)
    prompt = random_prompt(100)
    llm.generate(prompt, greedy(1))
    llm.generate([random_prompt(9), random_prompt(8)], greedy(1))  # they take over both slots
    for result in llm.generate([prompt, prompt], greedy(3)):
        assert result.num_cached_tokens == 99
        assert_matches(tiny_model, result)


def test_nothing_compiles_after_warm_up(make_llm, caplog, capsys):
    import jax

    llm = make_llm(max_num_seqs=3, max_num_batched_tokens=40)
    llm.warmup()
    compilations = llm.stats().compilations
    assert f"{compilations}/{compilations}" in capsys.readouterr().err
    assert llm._engine.runners[0].compiler.seconds == 0  # all were compiled in the threads
    options = [
        {"temperature": 0}, {"seed": 2**63}, {"n": 3}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1},
        {"presence_penalty": 1}, {"frequency_penalty": 1}, {"repetition_penalty": 2},
        {"logit_bias": {9: 1}}, {"min_tokens": 2}, {"stop": "a"}, {"stop_token_ids": [9]},
        {"logprobs": 0}, {"logprobs": 20}, {"prompt_logprobs": 0}, {"prompt_logprobs": 20},
    ]  # fmt: skip
    params = [SamplingParams(max_tokens=4, **option) for option in options]
    prompts = [random_prompt(1 + 7 * n) for n in range(len(options))]
    with jax.log_compiles():
        for request in zip(prompts, params, strict=True):
            llm.generate(*request)
        llm.generate(prompts, params)
    assert llm.stats().compilations == compilations > 0
    assert not [record for record in caplog.records if record.name.startswith("jax.")]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_sixteen_bit_engine_is_close_to_float32(make_llm, tiny_model, dtype, tolerance):
    (result,) = make_llm(dtype=dtype).generate(random_prompt(40), greedy(prompt_logprobs=1))
    assert_matches(tiny_model, result, tolerance, is_greedy=False)


@needs_kernels
@pytest.mark.slow
def test_pallas_kernels_give_the_answers_of_the_xla_version(make_llm, tmp_path):
    model = models.random_model(head_dim=64, max_position_embeddings=512, initializer_range=0.1)
    settings = {"dtype": "bfloat16", "block_size": 16, "max_num_batched_tokens": 64}
    prompts = [random_prompt(length) for length in (300, 5, 20)]  # 300 keys split a decode
    results = {}
    for backend in ("xla", "pallas"):
        llm = make_llm(models.save(model, tmp_path), attention_backend=backend, **settings)
        assert llm.stats().attention_backend == backend
        results[backend] = llm.generate(prompts, greedy(6, prompt_logprobs=1))
        results[backend] += llm.generate(prompts[0]["prompt_token_ids"][:70], greedy(6))
        assert results[backend][3].num_cached_tokens == 64
        for result in results[backend]:
            assert_matches(model, result, tolerance=0.05, is_greedy=False)
    for kernel, plain in zip(results["pallas"], results["xla"], strict=True):
        models.assert_same_but_for_ties(kernel.outputs[0], plain.outputs[0], tolerance=0.05)


def test_only_samples_that_have_started_hold_a_copy_of_their_prompt(tiny_llm):
    params = greedy(2, n=40)
    (request,) = tiny_llm._requests(
        [random_prompt(30)], tiny_llm._input_processor.read_prompt, params, lora=None
    )
    for _ in tiny_llm._engine.run([request]):
        sequences = [sample.sequence for sample in request.completions]
        lists = {id(sequence.token_ids) for sequence in sequences if sequence.token_ids}
        # One list for the rest, and one each for a batch of samples and a batch of waiting forks.
        assert len(lists) <= 1 + 2 * models.ENGINE["max_num_seqs"]


def test_continuations_of_one_context_compute_it_once(tiny_llm, tiny_model):
    llm = tiny_llm
    context = models.random_prompt(41, seed=5)["prompt_token_ids"]
    prompts = [context + ending for ending in ([9], [10, 11], [12, 13, 14], [15])]
    params = models.greedy(1, prompt_logprobs=1, prompt_logprobs_start=len(context))
    before = llm.stats().prefilled_tokens
    results = llm.generate(prompts, params, use_tqdm=False)
    assert llm.stats().prefilled_tokens - before == sum(map(len, prompts)) - 3 * 40
    for prompt, result in zip(prompts, results, strict=True):
        is_scored = [entries is not None for entries in result.prompt_logprobs]
        assert is_scored == [position >= 41 for position in range(len(prompt))]
        models.assert_matches(tiny_model, result)
