"""Sparse prefill through `LLM`, against transformers under the NumPy selections' masks."""

import copy
import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxinfer import LLM
from jaxinfer.sparse import BLOCK, Selection
from jaxinfer.sparse.segment import read_segment
from tests.support import models, sparse
from tests.support.models import greedy, random_prompt

SEGMENT, MIN_TOKENS = 256, 300
ENGINE = {"max_num_seqs": 4, "block_size": 16}
# Every head differs, and so do the layers. The last head gets the default, which is dense here.
HEADS = [
    [("vertical_and_slash", 40 + 9 * head, 101 + layer) for head in range(4)]
    + [("stream_llm", 10, 1 + 64 * layer)]
    for layer in range(2)
]


@pytest.fixture(scope="module")
def model():
    return models.random_model(
        "qwen2",
        max_position_embeddings=1024,
        use_sliding_window=True,
        sliding_window=400,
        layer_types=["full_attention", "sliding_attention"],
    )


@pytest.fixture(scope="module")
def make_sparse(model, tmp_path_factory):
    folder = models.save(model, tmp_path_factory.mktemp("sparse"))
    layers = [{str(n): [*entry, 0.5] for n, entry in enumerate(layer)} for layer in HEADS]
    (folder / "heads.json").write_text(json.dumps(layers))

    def make(pattern=None, **settings):
        pattern = pattern or {"config": folder / "heads.json", "measure_mass": True}
        sparse_attention = {"segment": SEGMENT, "min_tokens": MIN_TOKENS} | pattern
        return LLM(folder, sparse_attention=sparse_attention, **ENGINE | settings)

    return make


@pytest.fixture(scope="module")
def llm(make_sparse):
    llm = make_sparse()
    yield llm
    assert llm.stats().pages_in_use == 0


def from_the_file(layer, head, queries, keys, start, window):
    name, *sizes = [*HEADS[layer], ("vertical_and_slash", 1000, 6096)][head]
    pattern = sparse.a_shape if name == "stream_llm" else sparse.vertical_slash
    return pattern(queries, keys, start, *sizes, window)


def masked_model(model, prompt_length, choose=from_the_file):
    """Also returns each head's (attended pairs, dense pairs, mass kept), filled in when it runs."""
    measures = {}

    def attend(module, queries, keys, values, *_, sliding_window=None, **__):
        queries, keys, values = (np.float64(tensor[0]) for tensor in (queries, keys, values))
        outputs, prompt = [], slice(prompt_length)
        for head, head_queries in enumerate(queries):
            dense = sparse.visible(0, len(head_queries), sliding_window)
            mask, head_keys = dense.copy(), keys[head // 3]
            for start in range(0, prompt_length, SEGMENT):
                end = min(start + SEGMENT, prompt_length)
                data = head_queries[start:end], head_keys[:end], start, sliding_window
                chosen = choose(module.layer_idx, head, *data)
                mask[start:end, :end] = sparse.attended(chosen, start, sliding_window)
            kept = (
                (sparse.probabilities(head_queries, head_keys, dense) * mask)[prompt]
                .sum(axis=1)
                .mean()
            )
            measures[module.layer_idx, head] = mask[prompt].sum(), dense[prompt].sum(), kept
            outputs.append(sparse.probabilities(head_queries, head_keys, mask) @ values[head // 3])
        return torch.tensor(np.stack(outputs, axis=1)[None], dtype=torch.float32), None

    transformers.AttentionInterface.register("masked", attend)
    masked = copy.deepcopy(model)
    masked.set_attn_implementation("masked")
    return masked, measures


def run(llm, prompts, params=None):
    return llm.generate(prompts, params or greedy(), use_tqdm=False)


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert result.attention_density == other.attention_density
        np.testing.assert_allclose(result.attention_mass or 0, other.attention_mass or 0, atol=1e-4)
        found, wanted = result.outputs[0], other.outputs[0]
        assert found.token_ids == wanted.token_ids
        assert found.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)


def test_logprobs_density_and_mass_are_those_of_the_published_selection(llm, model):
    (result,) = run(llm, random_prompt(900), greedy(prompt_logprobs=1))
    masked, measures = masked_model(model, 900)
    models.assert_matches(masked, result)
    pairs, dense_pairs, mass = np.array(list(measures.values())).T
    assert result.attention_density == pytest.approx(pairs.sum() / dense_pairs.sum())
    assert result.attention_density < 0.7
    # The engine samples a quarter of the queries.
    np.testing.assert_allclose(np.ravel(result.attention_mass), mass, atol=0.05)


def test_each_segment_gets_the_keys_of_its_context_bucket(make_sparse, llm, monkeypatch):
    def spy(*arguments):
        segment = read_segment(*arguments)
        num_keys.add(segment.keys.shape[1])
        return segment

    prompt = random_prompt(512)
    expected = run(llm, prompt)
    num_keys = set()
    monkeypatch.setattr("jaxinfer.sparse.attention.read_segment", spy)
    monkeypatch.setattr("jaxinfer.sparse.contexts.FIRST_BUCKET_ON_CPU", 256)
    monkeypatch.setattr("jaxinfer.sparse.contexts.GROWTH_ON_CPU", 2)
    assert_same(run(make_sparse(), prompt), expected)
    assert num_keys == {256, 512}


def test_a_short_prompt_is_dense(llm, model):
    (result,) = run(llm, random_prompt(MIN_TOKENS - 1))
    models.assert_matches(model, result)
    assert (result.attention_density, result.attention_mass) == (1, None)


def test_company_and_prefix_hits_change_nothing(llm):
    base = random_prompt(700)["prompt_token_ids"]
    # They part within a segment, on its border, and by ending sooner; one is dense.
    prompts = [base, base[:400] + base[:99], base[:512] + base[:3], base[:512], base[:290], base]
    alone = []
    for prompt in prompts:
        llm.reset_prefix_cache()
        alone += run(llm, prompt)
    llm.reset_prefix_cache()
    assert_same(run(llm, prompts), alone)

    llm.reset_prefix_cache()
    in_turn = [run(llm, prompt)[0] for prompt in prompts]
    assert_same(in_turn, alone)
    assert [result.num_cached_tokens for result in in_turn] == [0, 256, 512, 256, 0, 512]


def test_generated_tokens_are_not_served_to_a_prompt_that_holds_them(llm, model):
    prompt = random_prompt(512)["prompt_token_ids"]
    (first,) = run(llm, prompt, greedy(40))
    (second,) = run(llm, prompt + first.outputs[0].token_ids)
    assert second.num_cached_tokens == 512
    models.assert_matches(masked_model(model, 552)[0], second)


@pytest.mark.slow
def test_preempted_requests_and_further_samples_get_the_same_tokens(llm, make_sparse):
    prompts, params = [random_prompt(length) for length in (330, 350, 20)], greedy(150)
    small = make_sparse(kv_cache_memory_bytes=800 * 512, max_model_len=700)
    expected = run(llm, prompts, params)
    assert_same(run(small, prompts, params), expected)
    assert small.stats().preemptions > 0
    (several,) = run(small, prompts[0], greedy(150, n=2))
    assert models.samples([several]) == 2 * models.samples(expected[:1])


def test_each_of_four_devices_takes_its_own_heads_budgets(llm, make_sparse):
    prompt = random_prompt(512)
    assert_same(run(make_sparse(tensor_parallel_size=4), prompt), run(llm, prompt))


def test_a_pattern_of_ones_own(make_sparse, model):
    def strided(head):
        blocks = (head.query_blocks - head.key_blocks) % (2 + head.layer + head.index) == 0
        return Selection(blocks, jnp.array([3, 70]), head.query_blocks % 2 == 0)

    def choose(layer, head, queries, keys, start, window):
        block, key = np.arange(start, len(keys))[:, None] // BLOCK, np.arange(len(keys))
        columns = np.isin(key, [3, 70]) & (block % 2 == 0)
        return ((block - key // BLOCK) % (2 + layer + head) == 0) | columns

    llm = make_sparse({"pattern": strided})
    models.assert_matches(masked_model(model, 512, choose)[0], *run(llm, random_prompt(512)))
    assert llm.config.max_num_batched_tokens >= SEGMENT


@pytest.mark.parametrize(
    ("pattern", "settings", "cause"),
    [
        ({"pattern": "vertical"}, {}, "did you mean 'vertical_slash'"),
        ({"pattern": "a_shape", "slash": 5}, {}, "`slash` applies only with"),
        ({"pattern": "a_shape", "config": "x.json"}, {}, "not both"),
        ({"pattern": "xattention", "stride": 5}, {}, "choose from 4, 8, 16"),
        ({"pattern": lambda head: Selection(np.ones((4, 16), bool))}, {}, r"128 .* \(2, 16\)"),
        ({"segment": 100}, {}, "multiple of 128"),
        ({"slash": 9}, {"max_num_batched_tokens": 255}, "255 cannot hold .* 256"),
        ({"slash": 9}, {"block_size": 24}, "not a multiple of block_size 24"),
        ({"config": "nowhere.json"}, {}, "no file 'nowhere.json'"),
        ({"pattern": "no_such_module:f"}, {}, "cannot import"),
        ({"pattern": lambda head: head.keys}, {}, "should return a Selection"),
        ({"pattern": lambda head: Selection(head.key_blocks)}, {}, "should be booleans"),
        ({"pattern": lambda head: Selection(True, head.keys)}, {}, "row of integers"),
    ],
)
def test_bad_settings_are_refused_by_name(make_sparse, pattern, settings, cause):
    with pytest.raises(ValueError, match=cause):
        make_sparse(pattern, **settings)


def test_default_min_tokens_leaves_dense_what_the_budgets_would_cover(make_sparse, caplog):
    settings = make_sparse({"min_tokens": None}).config.sparse_attention
    assert settings.min_tokens == 4 * (1000 + 6096)
    assert "every prompt will run dense" in caplog.text


@pytest.mark.slow
def test_warmup_compiles_the_sparse_steps(make_sparse):
    llm = make_sparse(max_num_seqs=1, max_num_batched_tokens=SEGMENT, deterministic=True)
    llm.warmup()
    before = llm.stats().compilations
    assert run(llm, random_prompt(SEGMENT + 50))[0].attention_density < 1
    assert llm.stats().compilations == before
