"""Measures how far the trainer's logprobs of sampled tokens are from the sampler's.

python -m scripts.benchmarks.logprob_gap
"""

import argparse

import numpy as np
from flax import nnx

from jaxinfer import LLM, RequestOutput, SamplingParams
from jaxinfer.nnx import Decoder

PROMPTS = [
    "Tell me a story.",
    "Why is the sky blue?",
    "Write a sorting function.",
    "What is 17 * 23?",
]
SAMPLES_PER_PROMPT = 4
LENGTH = 128
TEMPERATURE = 0.8
DTYPES = ("float32", "bfloat16")


def sample(model: str, dtype: str) -> list[RequestOutput]:
    """Every sample fills the context, so that the trainer's batch needs no padding."""
    llm = LLM(model, dtype=dtype, max_model_len=LENGTH, logprobs_mode="processed_logprobs")
    params = SamplingParams(
        n=SAMPLES_PER_PROMPT, seed=0, temperature=TEMPERATURE, logprobs=0, ignore_eos=True
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    return llm.chat(chats, params, use_tqdm=False)


def gaps(policy: Decoder, results: list[RequestOutput]) -> np.ndarray:
    score = nnx.jit(lambda policy, tokens: policy.logprobs(tokens, TEMPERATURE))
    differences = []
    for result in results:
        for output in result.outputs:
            entries = zip(output.logprobs or [], output.token_ids, strict=True)
            sampled = np.array([entry[token].logprob for entry, token in entries])
            trained = score(policy, np.array(result.prompt_token_ids + output.token_ids))
            differences.append(np.asarray(trained)[-len(sampled) :] - sampled)
    return np.abs(np.concatenate(differences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    results = {dtype: sample(model, dtype) for dtype in DTYPES}
    for trainer_dtype in DTYPES:
        policy = Decoder(model, dtype=trainer_dtype, max_model_len=LENGTH)
        for sampler_dtype in DTYPES:
            gap = gaps(policy, results[sampler_dtype])
            print(
                f"sampler {sampler_dtype}, trainer {trainer_dtype}, {len(gap)} tokens: "
                f"mean {gap.mean():.2g}, 99th percentile {np.quantile(gap, 0.99):.2g}, "
                f"largest {gap.max():.2g}"
            )


if __name__ == "__main__":
    main()
