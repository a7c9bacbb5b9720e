"""Sample, take an optimizer step towards the best samples, swap the weights in, sample again."""

import argparse

import numpy as np
import optax
from flax import nnx

from jaxinfer import LLM, SamplingParams
from jaxinfer.nnx import Decoder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--learning-rate", type=float, default=1e-4)
options = parser.parse_args()

# A small pool leaves the device's memory to the optimizer.
llm = LLM(options.model, max_model_len=64, max_num_seqs=8, kv_cache_memory_bytes=64 << 20)
policy = Decoder(options.model, max_model_len=64)
optimizer = nnx.Optimizer(policy, optax.adam(options.learning_rate), wrt=nnx.Param)


def sample() -> tuple[np.ndarray, int, np.ndarray]:
    """Returns the tokens, the prompt's length, and each sample's reward: its count of 'e'."""
    params = SamplingParams(n=16, seed=0, max_tokens=12, ignore_eos=True)
    (result,) = llm.generate("Once upon a time", params, use_tqdm=False)
    tokens = np.array([result.prompt_token_ids + output.token_ids for output in result.outputs])
    rewards = np.array([output.text.count("e") for output in result.outputs], np.float32)
    print(f"mean reward {rewards.mean():.2f}, for example {result.outputs[0].text!r}")
    return tokens, len(result.prompt_token_ids), rewards


tokens, start, rewards = sample()


def policy_loss(policy: Decoder) -> object:
    logits = policy(tokens[:, :-1])[:, start - 1 :]
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, start:])
    return (surprise.sum(axis=1) * (rewards - rewards.mean())).mean()


optimizer.update(policy, nnx.jit(nnx.grad(policy_loss))(policy))
llm.update_weights(nnx.state(policy))
sample()
