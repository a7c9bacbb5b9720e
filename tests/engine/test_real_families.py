"""Published weights of four more families against transformers."""

import gc

import pytest
import torch
import transformers

from jaxinfer import LLM, SamplingParams
from tests.support.models import assert_matches
from tests.support.tiers import ci_runs

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

SMALL = ["EleutherAI/pythia-70m", "openai-community/gpt2", "allenai/OLMo-2-0425-1B-Instruct"]
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
PROMPTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n"]
ENGINE = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 32}


@pytest.mark.parametrize("name", ci_runs(SMALL[1:2], [*SMALL, SMOLLM3]))
def test_short_prompts_match_transformers(name):
    """The engine is gone before the reference loads, since each takes 12 GB for SmolLM3."""
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=5, prompt_logprobs=1)
    results = LLM(name, dtype="float32", **ENGINE).generate(PROMPTS, params)
    gc.collect()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # With logits over 1,000, transformers' own float32 is 3e-3 away from its float64 on Pythia.
    tolerance = 1e-2 if "pythia" in name else 3e-3
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.prompt_token_ids == tokenizer.encode(prompt)
        assert_matches(model, result, tolerance, real_ids=None)


@pytest.mark.parametrize("name", ci_runs(SMALL[:1], SMALL))
def test_verify_passes(jaxinfer, name):
    status, out, error = jaxinfer(
        "verify",
        name,
        "--max-length=64",
        "--max-tokens=8",
        "--max-num-seqs=2",
        "--max-num-batched-tokens=32",
    )
    assert status == 0, out + error
