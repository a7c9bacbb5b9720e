"""Quest against transformers under a float64 mask."""

import pytest

from tests.support import models
from tests.support.kv_methods import assert_matches
from tests.support.models import greedy, random_prompt


@pytest.fixture(scope="module")
def quest(make_llm):
    return make_llm(sparse_decode={"budget": 14}, kv_cache_memory_bytes=26 * (2048 + 512))


def test_each_output_token_attends_its_own_pages_even_when_it_is_computed_again(quest, tiny_model):
    prompts = [random_prompt(length) for length in (30, 3, 21, 40, 16)]
    for result in quest.generate(prompts, greedy(24, n=2, temperature=1)):
        assert_matches(tiny_model, quest, result, is_greedy=False)
    with pytest.raises(AssertionError):
        models.assert_matches(tiny_model, result, is_greedy=False)
    assert quest.stats().preemptions
    assert (result.kv_tokens_kept, result.kv_share_read) == (16, (8 + 4) / 16)  # with 4 bounds


def test_a_budget_that_covers_the_sequence_gives_dense_attention(quest, tiny_model):
    (result,) = quest.generate(random_prompt(4), greedy(9))
    models.assert_matches(tiny_model, result)
    assert result.kv_share_read == 1


def test_an_outputs_pages_do_not_serve_a_prompt_with_the_same_tokens(quest, tiny_model):
    prompt = random_prompt(26, seed=1)["prompt_token_ids"]
    (first,) = quest.generate(prompt, greedy(20))
    (longer,) = quest.generate(prompt + first.outputs[0].token_ids, greedy())
    assert longer.num_cached_tokens == 24
    assert_matches(tiny_model, quest, longer)


def test_a_question_after_the_context_is_read_as_an_output_is(quest, tiny_model):
    (result,) = quest.generate(random_prompt(37), greedy(context_tokens=25, prompt_logprobs=1))
    assert_matches(tiny_model, quest, result, context_tokens=25)


def test_a_gpus_form_scores_several_items_at_once_and_leaves_dense_layers_alone(
    make_llm, tiny_model, monkeypatch
):
    monkeypatch.setattr("jaxinfer.model.quest.for_cpu", lambda: False)
    monkeypatch.setattr("jaxinfer.model.quest.GPU_TILING", (2, 3))
    llm = make_llm(sparse_decode={"budget": 16, "dense_layers": 1})
    for result in llm.generate([random_prompt(length) for length in (50, 9, 31)], greedy(10)):
        assert_matches(tiny_model, llm, result)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"budget": 7}, "must hold two pages"), ({"budget": 8, "dense_layers": 2}, "leaves no layer")],
)
def test_bad_settings_are_refused(settings, message, make_llm):
    with pytest.raises(ValueError, match=message):
        make_llm(sparse_decode=settings)
