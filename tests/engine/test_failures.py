"""What goes wrong with one request stays with that request."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import jax
import pytest
import torch

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.engine import MAX_UNREAD_STEPS
from jaxinfer.outputs import finished_samples
from jaxinfer.runner.model_step import StepState
from jaxinfer.runner.sampler import Sampler
from tests.support import models
from tests.support.models import assert_matches, greedy, random_prompt, samples

POISON = 3


def runner_of(llm):
    return llm._engine.runners[0]


def test_a_pool_full_of_nan_changes_nothing(make_llm, tiny_model):
    llm = make_llm()
    runner = runner_of(llm)
    floats = jax.tree.map(lambda array: array * float("nan"), runner.state[:2])
    runner.state = StepState(*floats, runner.state.slot_table)
    for result in llm.generate([random_prompt(3), random_prompt(21)], greedy()):
        assert_matches(tiny_model, result)


@pytest.mark.parametrize("poison_at", [0, 9, 30, 39])
def test_non_finite_values_end_one_request_and_touch_no_other(make_llm, tmp_path, poison_at):
    model = models.random_model()
    model.model.embed_tokens.weight.data[POISON] = torch.nan
    llm = make_llm(models.save(model, tmp_path), max_model_len=64)
    clean = random_prompt(40)["prompt_token_ids"]
    poisoned = [*clean[:poison_at], POISON, *clean[poison_at + 1 :]]
    healthy = greedy(logit_bias={POISON: -100})

    for _ in range(2):
        before, bad, after = llm.generate(
            [random_prompt(5), poisoned, random_prompt(6)], [healthy, greedy(n=2), healthy]
        )
        assert bad.num_cached_tokens <= poison_at
        for sample in bad.outputs:
            assert (sample.finish_reason, sample.token_ids) == ("error", [])
            assert "non-finite" in sample.error
        for result in (before, after, *llm.generate(clean, healthy)):
            assert_matches(model, result, is_greedy=False)
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("has_experts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_float16_survives_a_huge_feed_forward_and_residual_stream(make_llm, tmp_path, has_experts):
    if has_experts:
        model = models.random_model("mixtral", num_local_experts=2)
        model.model.layers[0].mlp.experts.gate_up_proj.data[:, 72:] *= 5e4
    else:
        model = models.random_model(mlp_bias=True)
        model.model.layers[0].mlp.up_proj.weight.data *= 5e4
    llm = make_llm(models.save(model, tmp_path), dtype="float16", quantization="int8")
    (result,) = llm.generate(random_prompt(30), greedy(2, prompt_logprobs=1))
    models.assert_matches(model, result, 0.1, is_greedy=False)


def test_float16_overflow_is_an_error_that_names_the_cure(make_llm, tmp_path):
    model = models.random_model()
    model.model.layers[0].self_attn.v_proj.weight.data *= 5e4
    models.save(model, tmp_path)
    (failed,) = make_llm(tmp_path, dtype="float16").generate(random_prompt(30), greedy())[0].outputs
    assert failed.finish_reason == "error"
    assert "bfloat16" in failed.error
    (fine,) = make_llm(tmp_path, dtype="bfloat16").generate(random_prompt(30), greedy())[0].outputs
    assert fine.finish_reason == "length"


def test_non_finite_logits_from_finite_states_are_an_error(make_llm, tmp_path):
    model = models.random_model()
    model.lm_head.weight.data[100, 0] = torch.inf
    llm = make_llm(models.save(model, tmp_path))
    params = [greedy(), greedy(temperature=1, top_p=0.5), greedy(prompt_logprobs=0)]
    results = llm.generate([random_prompt(20)] * 3, params)
    assert [result.outputs[0].finish_reason for result in results] == ["error"] * 3


def test_the_samples_of_a_non_finite_prompt_fail_with_its_one_pass(make_llm, tmp_path):
    model = models.random_model()
    model.model.embed_tokens.weight.data[POISON] = torch.nan
    llm = make_llm(models.save(model, tmp_path))
    (result,) = llm.generate([9, POISON, 9], greedy(n=50))
    assert [sample.finish_reason for sample in result.outputs] == ["error"] * 50
    assert llm.stats().computed_tokens == 3 + 1  # A decode was already in flight.


def test_closing_or_dropping_a_stream_frees_its_pages(tiny_llm, tiny_model):
    for end in (lambda streams: streams[0].close(), list.clear):
        streams = [tiny_llm.stream([random_prompt(20)] * 3, greedy(100, n=3))]
        next(streams[0])
        assert tiny_llm.stats().pages_in_use > 0
        end(streams)
        assert tiny_llm.stats().pages_in_use == 0
        assert_matches(tiny_model, tiny_llm.generate(random_prompt(20), greedy())[0])


def test_a_paused_stream_loses_nothing_to_other_calls(tiny_llm):
    (expected,) = samples(tiny_llm.generate(random_prompt(9), greedy(20)))
    stream = tiny_llm.stream(random_prompt(9), greedy(20))
    deltas = [next(stream)]
    tiny_llm.generate(random_prompt(4), greedy(30))
    deltas += stream
    assert [token for tokens in samples(deltas) for token in tokens] == expected
    assert [delta.finished for delta in deltas].index(True) == len(deltas) - 1


def test_a_stream_that_was_left_costs_the_next_call_nothing(tiny_llm):
    prompts = [random_prompt(9, seed) for seed in range(12)]
    expected = samples(tiny_llm.generate(prompts, greedy(60)))
    stream = tiny_llm.stream(prompts, greedy(60))
    deltas = [next(stream)]
    before = tiny_llm.stats().generated_tokens
    tiny_llm.generate([random_prompt(4)] * 4, greedy(30))
    in_flight = models.ENGINE["max_num_seqs"]
    assert tiny_llm.stats().generated_tokens - before <= 4 * 30 + in_flight
    found = {
        sample.request_id: own.token_ids for sample, own in finished_samples(chain(deltas, stream))
    }
    assert [found[str(number)] for number in range(12)] == expected


def test_a_stream_is_paused_when_it_is_left_beside_a_running_one(tiny_llm):
    with closing(tiny_llm.stream(random_prompt(5), greedy(100))) as read:
        next(read)
        with closing(tiny_llm.stream(random_prompt(6), greedy(100))) as left:
            next(left)
            before = tiny_llm.stats().generated_tokens
            list(read)
            assert tiny_llm.stats().generated_tokens - before <= 100 + MAX_UNREAD_STEPS + 2


def test_ctrl_c_in_a_step_spares_other_threads(tiny_llm, monkeypatch):
    (expected,) = samples(tiny_llm.generate(random_prompt(9), greedy(40)))
    sample = Sampler.sample

    def interrupt_and_sample(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return sample(*arguments)

    # A process that was started in the background ignores SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as thread:
        bystander = tiny_llm.stream(random_prompt(9), greedy(40))
        deltas = [thread.submit(next, bystander).result()]
        monkeypatch.setattr(Sampler, "sample", interrupt_and_sample)
        with pytest.raises(KeyboardInterrupt):
            tiny_llm.generate(random_prompt(30), greedy())
        deltas += thread.submit(list, bystander).result()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert [token for tokens in samples(deltas) for token in tokens] == expected
    assert tiny_llm.stats().pages_in_use == 0


def test_threads_can_share_an_engine(tiny_llm):
    prompts = [random_prompt(length) for length in range(3, 33, 5)]
    found, all_running = {}, threading.Barrier(len(prompts), timeout=120)

    def ask(index):
        stream = tiny_llm.stream(prompts[index], greedy(60))
        first = next(stream)
        all_running.wait()
        found[index] = [token for tokens in samples([first, *stream]) for token in tokens]

    threads = [threading.Thread(target=ask, args=(index,)) for index in range(len(prompts))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = samples(tiny_llm.generate(prompts, greedy(60)))
    assert [found[index] for index in range(len(prompts))] == expected


def test_engine_survives_a_second_ctrl_c_in_the_middle_of_a_step(make_llm, tiny_model, monkeypatch):
    llm = make_llm()
    bystander = llm.stream(random_prompt(30), greedy(50))
    next(bystander)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sampler, "sample", interrupt)
        llm.generate(random_prompt(30), greedy())
    assert "interrupted" in list(bystander)[-1].outputs[0].error
    assert llm.stats().pages_in_use == 0
    assert_matches(tiny_model, llm.generate(random_prompt(30), greedy())[0])


def test_dropping_an_llm_frees_its_memory_at_once(make_llm):
    llm = make_llm()
    llm.generate(random_prompt(20), greedy(n=2, temperature=1))
    arrays = jax.tree.leaves((runner_of(llm).weights, runner_of(llm).state))
    arrays.append(runner_of(llm).sampler.last_tokens)
    arrays = [weakref.ref(array) for array in arrays]
    gc.disable()
    try:
        del llm
        assert not any(array() is not None for array in arrays)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [5, 320]}, {}, "id 320, outside .* 320"),
        ({"prompt_token_ids": [-1]}, {}, "id -1"),
        ({"prompt_token_ids": [1.5]}, {}, "integers"),
        ({"tokens": [1]}, {}, "prompt_token_ids"),
        (None, {}, "not None"),
        ("a\ud800", {}, "surrogate"),
        pytest.param("a" * 10**8, {}, r"\d{3,6} tokens or more.*128", id="huge"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias .* 999"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids .* 999"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny_llm, prompt, params, message):
    before = tiny_llm.stats()
    for call in (tiny_llm.generate, tiny_llm.stream):
        with pytest.raises(ValueError, match=f"^input 1: .*{message}"):
            call(["fine", prompt], [greedy(), SamplingParams(**params)])
    assert tiny_llm.stats() == before


def test_mismatched_calls_are_refused(tiny_llm):
    assert tiny_llm.generate([]) == []
    with pytest.raises(ValueError, match="1 SamplingParams for 2 prompts"):
        tiny_llm.generate(["a", "b"], [greedy()])
    with pytest.raises(ValueError, match="expected SamplingParams"):
        tiny_llm.generate("a", {"temperature": 0})
    with pytest.raises(ValueError, match="list of one or more messages"):
        tiny_llm.chat("hello")
    with pytest.raises(ValueError, match="'content' must be text"):
        tiny_llm.chat([{"role": "user", "content": [{"type": "image_url"}]}])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"dtype": "bfloat"}, "did you mean 'bfloat16'"),
        ({"gpu_memory_utilization": 90}, "less than or equal to 1, not 90"),
        ({"kv_cache_memory_bytes": 10}, "10 bytes is too small"),
        ({"tensor_parallel_size": 9}, "size 9 .* exceeds the 8"),
        ({"attention_backend": "pallas"}, "cannot run: the kernels"),
    ],
)
def test_bad_settings_are_refused(tiny_folder, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, **settings)
