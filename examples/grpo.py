"""GRPO: teach a chat model to write in Title Case, and save it for transformers."""

import argparse
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxinfer import LLM, RequestOutput, SamplingParams
from jaxinfer.nnx import Decoder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="runs/grpo", help="the folder for the trained model")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--learning-rate", type=float, default=2e-4)
# Every sequence is padded to this length, so that the training step compiles once.
parser.add_argument("--length", type=int, default=40, help="of a prompt and its answer, in tokens")
options = parser.parse_args()

PROMPT = "Write a short title about {}."
TOPICS = ["the moon", "a cat", "rain", "music", "a river", "bread", "winter", "a clock", "the sea"]
HELD_OUT_TOPICS = ["a train", "the desert", "chess", "an owl"]
PROMPTS_PER_STEP = 2
GROUP_SIZE = 8

llm = LLM(
    options.model,
    max_model_len=options.length,
    max_num_seqs=PROMPTS_PER_STEP * GROUP_SIZE,
    kv_cache_memory_bytes="64MiB",  # A small KV cache leaves the memory to the optimizer.
)
policy = Decoder(options.model, max_model_len=options.length)
optimizer = nnx.Optimizer(policy, optax.adam(options.learning_rate), wrt=nnx.Param)


def reward(answer: str) -> float:
    """The share of words that start with a capital letter."""
    words = re.findall("[A-Za-z']+", answer)
    return sum(word[0].isupper() for word in words) / max(len(words), 1)


def ask(topics: list[str], seed: int) -> tuple[list[RequestOutput], np.ndarray]:
    """Samples a group of answers for each topic, and rewards them."""
    system = {"role": "system", "content": ""}  # It replaces the model's long default.
    chats = [[system, {"role": "user", "content": PROMPT.format(topic)}] for topic in topics]
    params = SamplingParams(n=GROUP_SIZE, seed=seed, max_tokens=None, logprobs=0)
    results = llm.chat(chats, params, use_tqdm=False)
    return results, np.array([[reward(each.text) for each in result.outputs] for result in results])


def make_batch(results: list[RequestOutput], rewards: np.ndarray) -> dict[str, np.ndarray]:
    """An answer's advantage is how its reward compares with the rest of its group."""
    tokens = np.zeros((*rewards.shape, options.length), np.int32)
    logprobs = np.zeros(tokens.shape, np.float32)
    is_answer = np.zeros(tokens.shape, bool)
    for group, result in enumerate(results):
        for member, output in enumerate(result.outputs):
            ids = result.prompt_token_ids + output.token_ids
            answer = group, member, slice(len(result.prompt_token_ids), len(ids))
            tokens[group, member, : len(ids)] = ids
            sampled = zip(output.logprobs, output.token_ids, strict=True)
            logprobs[answer] = [entries[token].logprob for entries, token in sampled]
            is_answer[answer] = True

    centered = rewards - rewards.mean(axis=1, keepdims=True)
    advantages = centered / (rewards.std(axis=1, keepdims=True) + 1e-4)
    return {
        "tokens": tokens,
        "sampler_logprobs": logprobs[..., 1:],  # The first token has no logprob.
        "is_answer": is_answer[..., 1:],
        "advantages": advantages[..., None],
    }


def grpo_loss(policy: Decoder, batch: dict[str, jax.Array]) -> jax.Array:
    """The clipped objective, averaged over the answers' tokens, with no KL penalty."""
    ratios = jnp.exp(policy.logprobs(batch["tokens"]) - batch["sampler_logprobs"])
    advantages = batch["advantages"]
    gains = jnp.minimum(ratios * advantages, jnp.clip(ratios, 0.8, 1.2) * advantages)
    return -gains.mean(where=batch["is_answer"])


@nnx.jit(donate_argnames=("policy", "optimizer"))
def train_step(policy: Decoder, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> None:
    optimizer.update(policy, nnx.grad(grpo_loss)(policy, batch))


def evaluate(when: str) -> None:
    results, rewards = ask(HELD_OUT_TOPICS, seed=0)
    print(f"{when}: held-out reward {rewards.mean():.2f}, {results[0].outputs[0].text!r}")


evaluate("before")
rng = np.random.default_rng(0)
for step in range(1, options.steps + 1):
    results, rewards = ask(rng.choice(TOPICS, PROMPTS_PER_STEP, replace=False), seed=step)
    print(f"step {step}: reward {rewards.mean():.2f}")
    train_step(policy, optimizer, make_batch(results, rewards))
    llm.update_weights(policy)
evaluate("after")
policy.save_pretrained(options.output)
