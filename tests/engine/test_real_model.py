"""SmolLM2-135M-Instruct in float32 against transformers."""

import pytest
import torch
import transformers

from jaxinfer import LLM, SamplingParams
from tests.support.models import SMOL, assert_matches, samples

pytestmark = pytest.mark.real_model

QUESTIONS = [
    "What is the capital of France?",
    "Explain in detail why the sky is blue during the day but turns red and orange at sunset, "
    "and say whether the same thing would happen on Mars, which has a thin and dusty atmosphere.",
    "用中文写一句关于狐狸🦊的话。",
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
PARAMS = SamplingParams(temperature=0, max_tokens=40, logprobs=5)
PAGE_BYTES = 30 * 3 * 2 * 16 * 64 * 4


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def check(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    expected = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=40)[0]
        expected.append(tokens[inputs["input_ids"].shape[1] :].tolist())

    def check(results):
        assert samples(results) == expected
        for result, tokens in zip(results, expected, strict=True):
            assert result.outputs[0].text == tokenizer.decode(tokens, skip_special_tokens=True)
            assert_matches(model, result, tolerance=1e-3, real_ids=None)

    return check


@pytest.mark.slow
def test_alone_batched_and_cached(check):
    llm = LLM(SMOL, dtype="float32", max_model_len=256, max_num_seqs=3, max_num_batched_tokens=256)
    scored = PARAMS.model_copy(update={"prompt_logprobs": 1})  # and so never cached
    alone = [llm.chat(chat, scored)[0] for chat in CHATS]
    check(alone)
    assert alone[0].outputs[0].finish_reason == "stop"
    check(llm.chat(CHATS, scored))
    cached = llm.chat(CHATS, PARAMS)
    assert all(result.num_cached_tokens >= 32 for result in cached)
    check(cached)


@pytest.mark.slow
def test_chunked_and_preempted(check):
    llm = LLM(
        SMOL,
        dtype="float32",
        max_model_len=128,
        max_num_seqs=2,
        max_num_batched_tokens=13,
        kv_cache_memory_bytes=10 * PAGE_BYTES,
    )
    check(llm.chat(CHATS, PARAMS))
    assert llm.stats().preemptions > 0
