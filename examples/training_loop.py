"""Sample, take a policy-gradient step, swap the new weights into the engine, and sample again."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

from jaxinfer import LLM, SamplingParams
from jaxinfer.nnx import Decoder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--learning-rate", type=float, default=1e-4)
options = parser.parse_args()

# A small KV cache leaves the device's memory to the optimizer.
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


tokens, prompt_length, rewards = sample()


def policy_loss(policy: Decoder) -> jax.Array:
    """REINFORCE, with the mean reward as its baseline."""
    logits = policy(tokens[:, :-1])[:, prompt_length - 1 :]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, prompt_length:])
    return (losses.sum(axis=1) * (rewards - rewards.mean())).mean()


optimizer.update(policy, nnx.jit(nnx.grad(policy_loss))(policy))
llm.update_weights(nnx.state(policy))
sample()
