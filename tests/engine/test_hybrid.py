"""What a model with recurrent layers keeps, and where its later prompts can resume."""

import jax
import pytest

from jaxinfer.runner.arrays import bytes_per_device
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, greedy, random_prompt

# One attention layer has two KV heads of 16, in float32.
KV_BYTES_PER_TOKEN = 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def model():
    return models.random_model(**FAMILIES["qwen 3.5"], max_position_embeddings=1024)


@pytest.fixture(scope="module")
def llm(model, make_llm, tmp_path_factory):
    return make_llm(models.save(model, tmp_path_factory.mktemp("hybrid")), max_num_seqs=2)


def held_while_decoding(llm, length):
    """The bytes of the device's arrays that one sequence holds, in pages and in states."""
    (replica,) = llm._engine.replicas
    cache = replica.scheduler.cache
    stream = llm.stream(random_prompt(length), greedy(8))
    for _ in range(3):
        next(stream)
    states, pages, more_states = llm._engine.runners[0].state.caches
    held = [(cache.pools[0], pages), (cache.states, (states, more_states))]
    found = [
        (pool.size - pool.num_free) * bytes_per_device(arrays) // pool.size for pool, arrays in held
    ]
    stream.close()
    return found


def test_memory_grows_only_by_the_attention_layers_keys(llm):
    short_pages, short_states = held_while_decoding(llm, 96)
    long_pages, long_states = held_while_decoding(llm, 960)
    assert long_pages - short_pages == (960 - 96) * KV_BYTES_PER_TOKEN
    assert long_states == short_states == 2 * 4 * (6 * 8 * 12 + 3 * 3 * (2 * 8 + 2 * 12))


def test_prompts_resume_where_earlier_ones_parted(llm, model):
    system = random_prompt(22, seed=1)["prompt_token_ids"]
    results = [llm.generate(system + [token] * 7, greedy(3))[0] for token in (10, 11, 12)]
    # The first left snapshots only at the ends of its chunks.
    assert [result.num_cached_tokens for result in results] == [0, 16, 20]
    for result in results:
        assert_matches(model, result)


def test_stale_states_may_hold_nan(llm, model):
    llm.reset_prefix_cache()
    runner = llm._engine.runners[0]
    runner.state = runner.state._replace(
        caches=jax.tree.map(lambda x: x + float("nan"), runner.state.caches)
    )
    for result in llm.generate([random_prompt(1), random_prompt(19)], greedy(4, n=3)):
        assert_matches(model, result)
