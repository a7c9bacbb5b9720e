"""A hybrid model that drafts with its own MTP head."""

import pytest

from jaxinfer import SamplingParams
from jaxinfer.speculation.mtp_proposer import MtpProposer
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, greedy, random_prompt, samples
from tests.support.mtp import MtpHead

DRAFTS = 3
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}


@pytest.fixture(autouse=True)
def never_back_off(monkeypatch):
    monkeypatch.setattr("jaxinfer.scheduler.policies.back_off.BackOff.record", lambda *_: None)


def save_with_head(folder, family):
    model = models.random_model(**FAMILIES[family])
    head = MtpHead(model, FAMILIES[family])
    head.add_to(models.save(model, folder))
    return model, head


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("qwen 3.5", 1),
        pytest.param("qwen 3.5 moe", 2, marks=pytest.mark.exhaustive),
        pytest.param("qwen 3 next", 4, marks=pytest.mark.exhaustive),
    ],
)
def test_the_drafts_are_the_heads_and_any_number_may_be_accepted(
    make_llm, tmp_path, monkeypatch, family, devices
):
    model, head = save_with_head(tmp_path, family)
    llm = make_llm(tmp_path, speculative_config=MTP, max_num_seqs=2, tensor_parallel_size=devices)
    propose = MtpProposer.propose
    real_ids = len(llm.get_tokenizer())
    num_right = []

    def checked(proposer, slots, positions, count):
        """A random head is never right, so its drafts are checked and then partly replaced."""
        replaced = []
        for slot, drafts in zip(slots, propose(proposer, slots, positions, count), strict=True):
            tokens = proposer._token_ids[slot]
            assert drafts == head.drafts(tokens, count, real_ids)
            right = []
            for _ in range(len(num_right) % (count + 1)):
                row = models.reference_logprobs(model, tokens + right)[-1]
                right.append(int(row[:real_ids].argmax()))
            num_right.append(len(right))
            replaced.append(right + drafts[len(right) :])
        return replaced

    monkeypatch.setattr(MtpProposer, "propose", checked)
    # The third prompt joins later, and so the first has steps without drafts in between.
    prompts = [random_prompt(37), random_prompt(5), random_prompt(20)]
    for result in llm.generate(prompts, [greedy(24), greedy(4), greedy(12)]):
        assert_matches(model, result, 3e-3, real_ids)
    stats = llm.stats()
    assert set(num_right) == {0, 1, 2, 3}
    assert 0.7 * sum(num_right) < stats.accepted_tokens < stats.drafted_tokens
    assert stats.pages_in_use == 0


@pytest.mark.slow
def test_a_head_that_predicts_as_the_target_does_is_accepted_when_sampling(make_llm, tmp_path):
    """Both give every token the same logit, so only equal noise makes them agree."""
    model = models.random_model(**FAMILIES["qwen 3.5"])
    model.lm_head.weight.data.zero_()
    MtpHead(model, FAMILIES["qwen 3.5"]).add_to(models.save(model, tmp_path))
    llm = make_llm(tmp_path, speculative_config=MTP, max_num_seqs=2)
    llm.warmup(use_tqdm=False)
    compilations = llm.stats().compilations
    params = SamplingParams(n=2, seed=3, max_tokens=14, ignore_eos=True)
    found = llm.generate(random_prompt(21), params)
    stats = llm.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 10
    assert stats.compilations == compilations
    assert samples(found) == samples(
        make_llm(tmp_path, max_num_seqs=2).generate(random_prompt(21), params)
    )
