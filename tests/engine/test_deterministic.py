"""`deterministic=True`: the same bits, whatever else the engine does."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import LLM, LoRARequest, SamplingParams
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model import decoder, lora
from jaxinfer.model.collectives import all_reduce
from jaxinfer.model.sharding import MODEL_AXIS
from jaxinfer.runner import programs, sampling_step
from jaxinfer.runner.invariance import InvariantRunner
from jaxinfer.runner.probe import Probe
from jaxinfer.runner.step_inputs import Bucket
from pallas_kernels.paged_attention import xla
from tests.support import models, tokenizers
from tests.support.adapters import save_adapter
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, greedy, random_prompt

pytestmark = pytest.mark.optimized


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


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.exhaustive)]
)
@pytest.mark.slow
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
    for _ in range(3 if dtype == "float32" else 2):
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


def assert_same_bits_in_any_company(llm, other=None):
    prompts = [random_prompt(size) for size in (1, 9, 70, 3)]
    params = [greedy(size, prompt_logprobs=1) for size in (3, 12, 9, 6)]
    alone = [bits(*llm.generate(*request)) for request in zip(prompts, params, strict=True)]
    assert list(map(bits, (other or llm).generate(prompts, params))) == alone


def shapes_in_use(llm):
    runner = llm._engine.runners[0]
    return {(own.bucket.kind, own.bucket.tokens) for own in runner._step_shapes.values()}


def plant_in_steps(monkeypatch, is_wrong):
    """Changes the last bits of those hidden states that `is_wrong(context, x)` marks."""
    forward = decoder.forward

    def planted(spec, mesh, weights, inputs, contexts, *rest, **named):
        result = forward(spec, mesh, weights, inputs, contexts, *rest, **named)
        wrong = jnp.asarray(is_wrong(contexts[None], result.hidden)).reshape(-1, 1)
        return result._replace(hidden=jnp.where(wrong, result.hidden * (1 + 2**-20), result.hidden))

    monkeypatch.setattr(decoder, "forward", planted)


@pytest.mark.slow
def test_adapters_steering_and_states_have_the_same_bits_in_any_batch_and_slot(
    make_llm, tiny_model, tmp_path
):
    kinds = [{}, {"use_dora": True, "r": 16}, {"target_modules": ["lm_head", "v_proj"]}]
    adapters = [LoRARequest(str(n), n, tmp_path / str(n)) for n in range(len(kinds))]
    for adapter, kind in zip(adapters, kinds, strict=True):
        save_adapter(tiny_model, adapter.lora_path, adapter.lora_int_id, **kind)
    steering = {"layer": 0, "vector": np.linspace(-1, 1, 48)}
    settings = [
        {},
        {"steering": steering},
        {"hidden_states": [0, 1], "hidden_states_pooling": "mean"},
    ]
    requests = [
        (random_prompt(5 + 9 * n), greedy(3 + n, prompt_logprobs=1, **own), adapter)
        for n, own in enumerate(settings)
        for adapter in (None, *adapters)
    ]
    llm = make_llm(deterministic=True, dtype="bfloat16", enable_lora=True, max_loras=3)

    def run(chosen):
        prompts, params, lora_requests = zip(*chosen, strict=True)
        results = llm.generate(prompts, params, lora_request=lora_requests)
        return [(bits(x), x.prompt_hidden_states, x.outputs[0].hidden_states) for x in results]

    alone = [run([request])[0] for request in requests]
    llm.sleep()
    llm.wake_up()  # The adapters then get other slots.
    np.testing.assert_equal(run(requests[::-1])[::-1], alone)
    assert ("decode", 4) in shapes_in_use(llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_wrong", "message"),
    [
        (lambda slots: slots == 1, "depend on the batch"),
        (lambda slots: slots == 2, "the base model rounds differently"),
    ],
    ids=["one slot", "no slot"],
)
def test_adapters_that_cannot_be_deterministic_are_an_error(
    make_llm, tiny_model, tmp_path, monkeypatch, is_wrong, message
):
    apply = lora._TokenAdapters.apply

    def planted(self, spec, mesh, x, y):
        wrong = is_wrong(self.slots).reshape(-1, *[1] * (y.ndim - 1))
        return apply(self, spec, mesh, x, y) * (1 + 2**-20 * wrong)

    monkeypatch.setattr(lora._TokenAdapters, "apply", planted)
    jax.clear_caches()
    save_adapter(tiny_model, tmp_path)
    llm = make_llm(deterministic=True, enable_lora=True, max_loras=2, max_num_seqs=2)
    with pytest.raises(RuntimeError, match=message):
        llm.generate(["a", "b"], greedy(2), lora_request=[None, LoRARequest("a", 1, tmp_path)])
    jax.clear_caches()


def test_float32_holds_where_each_kv_head_has_one_query_head(make_llm, tmp_path):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
    llm = make_llm(models.save(models.random_model(**shape), tmp_path), deterministic=True)
    assert_same_bits_in_any_company(llm)


def test_shapes_that_disagree_are_dropped(make_llm, monkeypatch):
    plant_in_steps(monkeypatch, lambda context, x: len(x) in (1, 16))
    llm = make_llm(deterministic=True)
    assert_same_bits_in_any_company(llm)
    assert not shapes_in_use(llm) & {("decode", 1), ("prefill", 16)}
    assert ("prefill", 512) in shapes_in_use(llm)
    monkeypatch.undo()
    assert_same_bits_in_any_company(make_llm(deterministic=True, max_num_seqs=1), llm)


@pytest.mark.slow
def test_decodes_that_disagree_everywhere_run_as_chunks(make_llm, monkeypatch):
    plant_in_steps(monkeypatch, lambda context, x: context.decoding.any())
    llm = make_llm(deterministic=True, max_num_seqs=2)
    assert_same_bits_in_any_company(llm)
    assert {kind for kind, _ in shapes_in_use(llm)} == {"prefill"}


@pytest.mark.slow
def test_a_size_of_the_sampler_that_disagrees_is_dropped(make_llm, monkeypatch):
    logits = decoder.logits
    monkeypatch.setattr(decoder, "logits", lambda *x: logits(*x) * (1 + 2**-20 * (len(x[2]) < 4)))
    assert_same_bits_in_any_company(make_llm(deterministic=True))


def test_where_rows_of_one_step_disagree_it_takes_one_token(
    make_llm, tiny_model, monkeypatch, caplog
):
    plant_in_steps(monkeypatch, lambda context, x: jnp.arange(len(x)) % 6 == 5)
    monkeypatch.setattr(programs, "INVARIANT_ON_CPU", {"xla_cpu_of_another_version": True})
    llm = make_llm(deterministic=True, speculative_config={"method": "ngram"})
    assert "each step takes one token" in caplog.text
    assert llm.config.max_num_batched_tokens == 1
    assert_same_bits_in_any_company(llm)
    assert_matches(tiny_model, *llm.generate(random_prompt(20), greedy(prompt_logprobs=1)))


def test_rows_of_prompt_logprobs_are_checked_too(make_llm, monkeypatch):
    score = sampling_step.score

    def planted(spec, head, hidden, targets):
        logits, scores = score(spec, head, hidden, targets)
        return logits + 1e-6 * jnp.arange(len(logits))[:, None], scores

    monkeypatch.setattr(sampling_step, "score", planted)
    assert make_llm(deterministic=True).config.max_num_batched_tokens == 1


def test_a_few_tokens_that_overflow_do_not_slow_the_engine(make_llm, tmp_path):
    model = models.random_model()
    model.model.embed_tokens.weight.data[tokenizers.SIZE :] = float("nan")
    llm = make_llm(models.save(model, tmp_path), deterministic=True)
    assert llm.config.max_num_batched_tokens == models.ENGINE["max_num_batched_tokens"]


def test_a_warm_start_does_not_probe_again_unless_the_code_has_changed(
    make_llm, copied_folder, monkeypatch
):
    probed = []
    for name in ("_try_step", "_try_sampler", "_try_scoring"):
        method = getattr(InvariantRunner, name)
        monkeypatch.setattr(InvariantRunner, name, lambda *x, f=method: probed.append(x) or f(*x))

    def count_probes():
        probed.clear()
        make_llm(copied_folder, deterministic=True).generate(random_prompt(5), greedy(3))
        return len(probed)

    assert count_probes() > 0
    assert count_probes() == 0
    plant_in_steps(monkeypatch, lambda context, x: len(x) == 1)
    assert count_probes() > 0


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The engine gets a GPU's buckets and orders its own sums, with no help from XLA's options."""
    monkeypatch.setattr("jaxinfer.engine.builder.on_cpu", lambda mesh: False)
    monkeypatch.setattr(programs, "INVARIANT_ON_CPU", {})
    monkeypatch.setattr(xla, "for_cpu", lambda: False)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="one device", marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 4, "enable_expert_parallel": True},
            id="four",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_gpu_keeps_its_ordinary_buckets(make_llm, tmp_path, as_on_a_gpu, settings):
    model = models.random_model(**FAMILIES["qwen 3 moe"] | {"num_hidden_layers": 1})
    limits = {"max_num_seqs": 70, "max_num_batched_tokens": 384, "enable_prefix_caching": False}
    llm = make_llm(models.save(model, tmp_path), deterministic=True, **limits, **settings)
    prompts = [random_prompt(size) for size in (100, 9, 90, 120, *[1] * 66)]
    params = [greedy(3, prompt_logprobs=1), greedy(3, temperature=1, top_p=0.9, seed=1)] * 35
    together = llm.generate(prompts, params)
    # The last is beyond the rows that one launch of the sampler takes.
    for index in (0, 1, 69):
        assert bits(together[index]) == bits(*llm.generate(prompts[index], params[index]))
        assert_matches(model, together[index], is_greedy=False)
    assert {("prefill", 384), ("prefill", 16)} <= shapes_in_use(llm)


@pytest.mark.slow
def test_a_gpus_xla_attention_decodes_a_long_context_as_it_prefills(
    make_llm, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxinfer.engine.builder.on_cpu", lambda mesh: False)
    monkeypatch.setattr(xla, "for_cpu", lambda: False)
    model = models.random_model(max_position_embeddings=1024, num_hidden_layers=1, head_dim=64)
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "block_size": 16}
    folder = models.save(model, tmp_path)
    llm = make_llm(folder, deterministic=True, enable_prefix_caching=False, **settings)
    (alone,) = llm.generate(random_prompt(600), greedy())
    beside_a_prefill, _ = llm.generate([random_prompt(600), random_prompt(900)], greedy())
    assert bits(alone) == bits(beside_a_prefill)
    assert ("decode", 8) in shapes_in_use(llm)


@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_the_probe_of_a_large_model_reaches_its_last_token_or_compares_many(kind):
    probe = Probe(Checkpoint(EngineConfig(model="llama-3.1-8b")).spec, 8192)
    bucket = Bucket(kind, 8192, 1, 128) if kind == "prefill" else Bucket(kind, 8, 8, 128)
    positions = [position for step in probe.at_random(bucket) for position in step.positions]
    assert len(positions) >= 8
    assert max(positions) == probe.length - 1


@pytest.mark.slow
def test_steps_stay_within_the_reference_if_the_largest_disagrees(
    make_llm, as_on_a_gpu, monkeypatch, caplog
):
    plant_in_steps(monkeypatch, lambda context, x: len(x) > 256)
    llm = make_llm(deterministic=True, max_num_batched_tokens=384)
    assert "a step of 384 tokens rounds differently" in caplog.text
    assert llm.config.max_num_batched_tokens == 256


def test_devices_add_their_partial_sums_in_their_own_order():
    mesh = jax.sharding.Mesh(jax.devices()[:4], (MODEL_AXIS,))
    parts = np.random.default_rng(0).standard_normal((4, 3, 7), np.float32)
    total = jax.shard_map(
        lambda part: all_reduce(part[0], "float32", batch_invariant=True),
        mesh=mesh,
        in_specs=jax.P(MODEL_AXIS),
        out_specs=jax.P(),
        check_vma=False,
    )
    np.testing.assert_array_equal(jax.jit(total)(parts), parts[0] + parts[1] + parts[2] + parts[3])
    # A CPU's own all-reduce has this order too, but NCCL's does not.
    assert "all_reduce" not in jax.jit(total).lower(parts).as_text()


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
