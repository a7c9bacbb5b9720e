"""Beam search against transformers, and `best_of`."""

import pytest
import torch
import transformers

from jaxinfer import LLM, BeamSearchParams, SamplingParams
from tests.support import models, tokenizers
from tests.support.models import random_prompt


def assert_same_beams(model, prompt, found, params, stop_ids):
    expected = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=int),
        do_sample=False,
        num_beams=params.beam_width,
        num_return_sequences=params.beam_width,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        output_scores=True,
        return_dict_in_generate=True,
    )
    lengths = len(prompt) + (expected.beam_indices >= 0).sum(1)
    beams = [row[:length].tolist() for row, length in zip(expected.sequences, lengths, strict=True)]
    assert [beam.tokens for beam in found.sequences] == beams
    scores = [beam.score for beam in found.sequences]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("length_penalty", "early_stopping"), [(1.0, False), (1.0, True), (2.0, "never"), (0.0, False)]
)
def test_beams_are_transformers(make_llm, tmp_path, length_penalty, early_stopping):
    model = models.random_model()
    model.lm_head.weight.data[tokenizers.EOS] *= 4  # so that beams end at many lengths
    # Two stops then often straddle the width, where only the better one may finish.
    model.lm_head.weight.data[tokenizers.END_OF_TURN] = 0.9 * model.lm_head.weight[tokenizers.EOS]
    llm = make_llm(models.save(model, tmp_path), max_num_seqs=8)
    prompts = [random_prompt(length)["prompt_token_ids"] for length in (3, 4, 5, 6, 9, 20)]
    params = BeamSearchParams(3, 12, length_penalty=length_penalty, early_stopping=early_stopping)
    results = llm.beam_search(prompts, params)
    stop_ids = sorted(llm._input_processor.eos_ids(llm.tokenize("a")))
    for prompt, result in zip(prompts, results, strict=True):
        assert_same_beams(model, prompt, result, params, stop_ids)
    assert "stop" in {beam.finish_reason for result in results for beam in result.sequences}


@pytest.mark.real_model
@pytest.mark.slow
def test_real_models_beams_are_transformers():
    llm = LLM(models.SMOL, dtype="float32", max_model_len=128, max_num_seqs=8)
    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompts, params = [llm.tokenize(question), llm.tokenize("Once upon")], BeamSearchParams(4, 14)
    results = llm.beam_search(prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        assert_same_beams(model, prompt.token_ids, result, params, [2])
    assert "Paris" in results[0].sequences[0].output_text
    assert results[1].sequences[0].text == "Once upon" + results[1].sequences[0].output_text


@pytest.mark.parametrize("width", [4, 6], ids=["within the batch", "wider than the batch"])
def test_a_beam_computes_one_token_in_each_step(make_llm, tiny_model, width):
    llm = make_llm(enable_prefix_caching=False)
    prompt = random_prompt(101)["prompt_token_ids"]
    params = BeamSearchParams(width, 6, ignore_eos=True)
    (result,) = llm.beam_search(prompt, params)
    assert_same_beams(tiny_model, prompt, result, params, [models.VOCAB])
    assert llm.stats().computed_tokens == 101 + width * 5
    assert llm.stats().pages_in_use == 0


def test_prompts_that_would_evict_each_other_are_searched_in_turn(make_llm):
    llm = make_llm(kv_cache_memory_bytes=40 * 2048)  # 160 tokens
    llm.beam_search([random_prompt(100), random_prompt(101)], BeamSearchParams(2, 6))
    assert llm.stats().computed_tokens < 300


def test_a_search_ends_at_the_context_limit_and_refuses_what_it_cannot_do(tiny_llm):
    (result,) = tiny_llm.beam_search(random_prompt(126), BeamSearchParams(2, 50, ignore_eos=True))
    assert [(len(b.tokens), b.finish_reason) for b in result.sequences] == [(128, "length")] * 2
    with pytest.raises(ValueError, match="beam_width is 30, and can be at most"):
        tiny_llm.beam_search("a", BeamSearchParams(30, 5))
    with pytest.raises(ValueError, match="expected BeamSearchParams"):
        tiny_llm.beam_search("a", SamplingParams())
    with pytest.raises(ValueError, match="input 1: the prompt has 128 tokens"):
        tiny_llm.beam_search(["a", random_prompt(128)], BeamSearchParams(2, 5))


def test_best_of_returns_the_likeliest_of_its_samples(tiny_llm):
    prompt, settings = random_prompt(9), {"seed": 4, "max_tokens": 6}
    every = tiny_llm.generate(prompt, SamplingParams(n=6, **settings))[0].outputs
    likeliest = sorted(every, key=lambda sample: -sample.cumulative_logprob)[:2]
    assert likeliest != every[:2]
    params = SamplingParams(n=2, best_of=6, **settings)
    (streamed,) = (delta.outputs for delta in tiny_llm.stream(prompt, params))
    for best in (tiny_llm.generate(prompt, params)[0].outputs, streamed):
        assert [(s.index, s.text) for s in best] == list(enumerate(s.text for s in likeliest))
    with pytest.raises(ValueError, match="best_of 1 is less than n 2"):
        SamplingParams(n=2, best_of=1)
