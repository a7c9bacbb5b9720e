"""Lending the engine's memory to a trainer."""

import gc

import jax
import numpy as np
import pytest

from jaxinfer import LoRARequest
from tests.support import models
from tests.support.adapters import save_adapter
from tests.support.models import assert_matches, greedy, random_prompt

PROMPT = random_prompt(9)


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def arrays_of(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def test_sleep_frees_the_devices_and_waking_changes_no_result(
    make_llm, tiny_folder, tiny_model, tmp_path
):
    adapted = save_adapter(tiny_model, tmp_path, modules_to_save=["lm_head"])
    request = LoRARequest("adapter", 1, tmp_path)
    before = device_bytes()
    drafts = {"model": tiny_folder, "num_speculative_tokens": 1}
    llm = make_llm(enable_lora=True, tensor_parallel_size=2, speculative_config=drafts)
    (first,) = llm.generate(PROMPT, greedy(3), lora_request=request)
    assert_matches(adapted, first)
    compilations = llm.stats().compilations
    weight_bytes = sum(array.nbytes for array in arrays_of(tiny_model).values())
    for levels in ([1], [2], [1, 2]):
        for level in levels:
            llm.sleep(level)
        # The draft model keeps its weights.
        assert device_bytes() - before < 1.1 * weight_bytes
        llm.wake_up(tags=["weights"])
        assert llm.is_sleeping()
        for call in (lambda: llm.generate(PROMPT), lambda: llm.stream(PROMPT), llm.warmup):
            with pytest.raises(ValueError, match=r"asleep \(kv_cache\)"):
                call()
        llm.wake_up()
        assert llm.generate(PROMPT, greedy(3), lora_request=request) == [first]
    assert not llm.is_sleeping()
    assert llm.stats().compilations == compilations


def test_updated_weights_survive_level_1_and_are_never_replaced_by_the_checkpoints(make_llm):
    llm = make_llm()
    trained = models.random_model(seed=1)
    llm.sleep(2)
    llm.update_weights(arrays_of(trained))
    llm.sleep(1)
    llm.wake_up()
    assert_matches(trained, *llm.generate(PROMPT, greedy(2)))

    llm.sleep(2)
    llm.wake_up()
    arrays = arrays_of(trained)
    norm = {"model.norm.weight": arrays.pop("model.norm.weight")}
    llm.update_weights(arrays)
    with pytest.raises(ValueError, match="1 are still missing, such as final_norm"):
        llm.generate(PROMPT)
    llm.update_weights(norm)
    assert_matches(trained, *llm.generate(PROMPT, greedy(2)))


def test_waking_never_takes_other_weights_from_a_folder_that_was_saved_over(
    make_llm, copied_folder
):
    llm = make_llm(copied_folder)
    llm.sleep(2)
    trained = models.random_model(seed=1)
    models.save(trained, copied_folder)
    llm.wake_up()
    with pytest.raises(ValueError, match="whose files have changed"):
        llm.generate(PROMPT)
    llm.update_weights(arrays_of(trained))
    assert_matches(trained, *llm.generate(PROMPT, greedy(2)))


def test_an_interrupted_update_must_be_repeated(make_llm, monkeypatch):
    llm = make_llm()
    trained = models.random_model(seed=1)
    arrays = arrays_of(trained)
    calls = iter(range(3))
    block = jax.block_until_ready
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(jax, "block_until_ready", lambda x: (next(calls), block(x))[1])
        llm.update_weights(arrays)
    llm.update_weights({"model.norm.weight": np.ones(48, "f")})
    with pytest.raises(RuntimeError, match="update_weights was interrupted"):
        llm.generate(PROMPT)
    llm.update_weights(arrays)
    assert_matches(trained, *llm.generate(PROMPT, greedy(2)))


def test_an_engine_that_is_at_work_does_not_sleep(tiny_llm):
    stream = tiny_llm.stream(PROMPT, greedy(9))
    next(stream)
    with pytest.raises(ValueError, match="still running"):
        tiny_llm.sleep()
    assert list(stream)[-1].outputs[0].finish_reason == "length"
    with pytest.raises(ValueError, match="level should be 0, 1 or 2"):
        tiny_llm.sleep(3)
    with pytest.raises(ValueError, match="not 'kv'"):
        tiny_llm.wake_up(["kv"])
