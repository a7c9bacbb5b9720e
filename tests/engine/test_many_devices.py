"""Tensor and data parallelism give one device's answers."""

import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxinfer.checkpoint import safetensors_files
from jaxinfer.outputs import finished_samples
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.gpus import needs_kernels
from tests.support.models import assert_matches, greedy, random_prompt, samples
from tests.support.tiers import ci_runs

PROMPTS = [random_prompt(30), random_prompt(5)]
PARAMS = [greedy(6, prompt_logprobs=1), greedy(6, temperature=1, seed=3, top_p=0.9, n=2)]
QWEN = {"model_type": "qwen2", "vocab_size": 321, "intermediate_size": 70}

CASES = {
    "2 devices": (FAMILIES["llama with biases"], 2),
    "4 devices for 2 KV heads": (QWEN | {"num_attention_heads": 8, "hidden_size": 64}, 4),
    "8 devices for 28 and 4 heads": (
        QWEN | {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 56},
        8,
    ),
    "2 devices for 3 KV heads": ({"num_key_value_heads": 3}, 2),
    "8 devices for 3 KV heads": ({"num_key_value_heads": 3}, 8),
    "gemma 3": (FAMILIES["gemma 3"], 4),
    "experts": (FAMILIES["qwen 3 moe"], 8),
}


@pytest.mark.parametrize("case", ci_runs(list(CASES)[::3], CASES))
@pytest.mark.slow
def test_tensor_parallel(make_llm, tmp_path, case):
    config, devices = CASES[case]
    model = models.random_model(**config)
    models.save(model, tmp_path)
    one, many = (make_llm(tmp_path, max_num_seqs=1, tensor_parallel_size=n) for n in (1, devices))
    results = many.generate(PROMPTS, PARAMS)
    assert samples(results) == samples(one.generate(PROMPTS, PARAMS))
    for result in results:
        assert_matches(model, result, 3e-3, is_greedy=False)

    arrays = jax.tree.leaves(many._engine.runners[0].weights)
    held = sum(array.addressable_shards[-1].data.nbytes for array in arrays)
    assert many.stats().weight_bytes_per_device == held
    assert held < 1.5 * one.stats().weight_bytes_per_device / devices


@needs_kernels
@pytest.mark.slow
def test_kernels_run_on_each_devices_heads(make_llm, tmp_path):
    model = models.random_model(head_dim=64, initializer_range=0.1)
    settings = {
        "dtype": "float16",
        "block_size": 16,
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
    }
    llm = make_llm(models.save(model, tmp_path), attention_backend="pallas", **settings)
    for result in llm.generate([random_prompt(20), random_prompt(9)], greedy(3, prompt_logprobs=1)):
        assert_matches(model, result, 0.01, is_greedy=False)


@pytest.mark.parametrize(
    ("replicas", "each"), [pytest.param(3, 1, marks=pytest.mark.exhaustive), (2, 2)]
)
def test_data_parallel(make_llm, replicas, each):
    llm = make_llm(max_num_seqs=1, data_parallel_size=replicas, tensor_parallel_size=each)
    request = PROMPTS * 3, [greedy(6), greedy(9, temperature=1, n=2)] * 3  # seeded by the engine
    assert samples(llm.generate(*request)) == samples(make_llm(max_num_seqs=1).generate(*request))
    assert all(replica.scheduler.counts.computed_tokens for replica in llm._engine.replicas)
    used = [d for runner in llm._engine.runners.values() for d in runner.state.hidden.devices()]
    assert len(set(used)) == len(llm.stats().devices) == replicas * each
    assert llm.stats().pages_in_use == 0


def test_replicas_read_the_checkpoint_once(make_llm, tiny_model, monkeypatch):
    offsets = []
    read = safetensors_files._read
    monkeypatch.setattr(
        safetensors_files, "_read", lambda *place: offsets.append(place[1]) or read(*place)
    )
    llm = make_llm(data_parallel_size=2, max_num_seqs=1)
    assert len(offsets) == len(set(offsets)) > 0
    offsets.clear()
    llm.sleep(level=2)
    llm.wake_up()
    assert len(offsets) == len(set(offsets)) > 0
    for result in llm.generate([random_prompt(9), random_prompt(12)], greedy()):
        assert_matches(tiny_model, result)


def test_a_replica_goes_on_while_anothers_step_is_stuck(make_llm, tiny_model, monkeypatch):
    llm, released = make_llm(max_num_seqs=1, data_parallel_size=2), threading.Event()
    runner = llm._engine.runners[0]
    launch = runner.launch

    def stuck(batch):
        step = launch(batch)
        return SimpleNamespace(wait=lambda: released.wait(timeout=120) and step.wait())

    monkeypatch.setattr(runner, "launch", stuck)
    first, second = random_prompt(20), random_prompt(9)
    finished = finished_samples(llm.stream([first, second], greedy(12)))
    delta, _ = next(finished)
    assert delta.request_id == "1"
    assert_matches(tiny_model, *llm.generate([second], greedy(3)))  # new work is taken too
    released.set()
    _, sample = next(finished)
    assert [sample.token_ids] == samples(llm.generate(first, greedy(12)))


@pytest.mark.slow
def test_dummy_weights_need_only_a_config_and_are_the_same_on_any_mesh(make_llm, tmp_path):
    models.random_model().config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_format='dummy'"):
        make_llm(tmp_path)
    one, many = (make_llm(tmp_path, load_format="dummy", tensor_parallel_size=n) for n in (1, 4))
    results = one.generate(PROMPTS, PARAMS)
    assert samples(many.generate(PROMPTS, PARAMS)) == samples(results)
    assert [sample.finish_reason for r in results for sample in r.outputs] == ["length"] * 3
    with pytest.raises(ValueError, match="no tokenizer"):
        one.generate("text")


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.1-8b", 8.03),
        ("llama-3.1-70b", 70.55),
        ("qwen2.5-7b", 7.62),
        ("zephyr-7b", 7.24),
        ("yi-34b", 34.39),
    ],
)
def test_shipped_shapes_have_their_models_sizes(name, billions):
    from jaxinfer.checkpoint.checkpoint import Checkpoint
    from jaxinfer.checkpoint.sources import tensors_by_name
    from jaxinfer.config import EngineConfig

    spec = Checkpoint(EngineConfig(model=name)).spec
    count = sum(np.prod(tensor.shape) for tensor in tensors_by_name(spec).values())
    assert round(count / 1e9, 2) == billions
