"""Steps that are compiled in pieces, against transformers."""

import numpy as np
import pytest

from pallas_kernels.matmuls import few_rows
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, greedy, random_prompt


def plans_of(llm):
    programs = llm._engine.runners[0].compiler._programs
    return [own.compiled for own in programs if own.compiled and own.name.endswith("_step")]


def test_equal_layers_share_an_executable_that_updates_the_pool_in_place(
    make_llm, tmp_path, monkeypatch
):
    monkeypatch.setattr(few_rows, "MIN_WEIGHTS", 0)
    # Its layers alternate, so only pieces of an even size are alike.
    model = models.random_model(**FAMILIES["gemma 2"] | {"num_hidden_layers": 12})
    llm = make_llm(models.save(model, tmp_path))
    runner = llm._engine.runners[0]

    def addresses():
        return [cache.pages.unsafe_buffer_pointer() for cache in runner.state.caches]

    before = addresses()
    for result in llm.generate([random_prompt(21), random_prompt(3)], greedy(prompt_logprobs=1)):
        assert_matches(model, result, 3e-3)
    assert addresses() == before
    assert {(len(pieces), len(plan.launches)) for pieces, plan in plans_of(llm)} == {(3, 5)}


@pytest.mark.slow
def test_a_step_with_work_between_its_layers_stays_whole(make_llm, tmp_path):
    model = models.random_model(num_hidden_layers=8)
    llm = make_llm(models.save(model, tmp_path))
    (result,) = llm.generate(random_prompt(9), greedy(1, hidden_states=[0, 5]))
    ids = models.torch.tensor([result.prompt_token_ids])
    expected = model(ids, output_hidden_states=True).hidden_states
    for layer in (0, 5):
        found = result.prompt_hidden_states[layer]
        np.testing.assert_allclose(found, expected[layer + 1][0].detach(), atol=1e-3)
    assert [plan for _, plan in plans_of(llm)] == [None]
