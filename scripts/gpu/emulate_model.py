"""Runs a real model through the engine, with every kernel launch emulated from its compiled code.

python -m scripts.gpu.emulate_model [--card a100]
"""

import argparse
import sys
import time
from collections import Counter
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
import transformers

from jaxinfer import LLM, RequestOutput, SamplingParams
from pallas_kernels.paged_attention import xla
from scripts.gpu.compiler.gpus import CARDS
from scripts.gpu.emulator import emulating

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
# It spans many pages and several steps, so its prefill shares batches with the question's decode.
LONG_QUESTION = (
    " ".join(f"Box {box} holds {box * 37 % 90 + 10} apples." for box in range(1, 51))
    + " How many apples does box 7 hold?"
)
# The logprobs may be this many times as far from float32's as transformers' own in bfloat16.
ERROR_RATIO = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="h100")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    started = time.monotonic()

    results, launches = generate(options.card)
    errors = logprob_errors(results)

    card = CARDS[options.card]
    print(f"\nEmulated as an {card.name} ({card.architecture}), on JAX {jax.__version__}")
    for module, count in launches.items():
        print(f"  {count} launches of {module}")
    prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
    output_tokens = sum(len(result.outputs[0].token_ids) for result in results)
    print(f"  {prompt_tokens} prompt tokens and {output_tokens} generated ones")
    print(f"Errors of {errors.shape[1]} logprobs against transformers in float32")
    for name, row in zip(("jaxinfer, emulated", "transformers in bfloat16"), errors, strict=True):
        print(f"  {name}: mean {row.mean():.4f}, largest {row.max():.4f}")
    answer = results[0].outputs[0].text
    print(f"Took {time.monotonic() - started:.0f} s\n\n{QUESTION}\n{answer}")

    ours, theirs = errors
    steps = max(len(result.outputs[0].token_ids) for result in results)
    layers = transformers.AutoConfig.from_pretrained(MODEL).num_hidden_layers
    if launches.total() < steps * layers:
        sys.exit(f"FAILED: too few launches were emulated for {steps} steps of {layers} layers")
    if not all(measure(ours) <= ERROR_RATIO * measure(theirs) for measure in (np.mean, np.max)):
        sys.exit("FAILED: the logprobs are further off than bfloat16 explains")
    if "Paris" not in answer:
        sys.exit("FAILED: the answer is wrong")


def generate(card: str) -> tuple[list[RequestOutput], Counter[str]]:
    chats = [[{"role": "user", "content": question}] for question in (QUESTION, LONG_QUESTION)]
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=5, prompt_logprobs=5)
    # The emulator gets every launch, so only attention that ran on XLA could escape it.
    refuse = mock.Mock(side_effect=RuntimeError("attention ran on XLA, not on a kernel"))
    with emulating(card) as launches, mock.patch.multiple(xla, prefill=refuse, decode=refuse):
        llm = LLM(
            MODEL,
            dtype="bfloat16",
            attention_backend="pallas",
            block_size=64,
            max_model_len=1024,
            max_num_seqs=2,
            max_num_batched_tokens=256,
        )
        return llm.chat(chats, params), launches


def logprob_errors(results: list[RequestOutput]) -> np.ndarray:
    """Return each reported logprob's distance from float32 transformers', as [2, logprobs].

    The first row is for the engine, and the second for transformers in bfloat16.
    """
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    references = [load(MODEL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    errors = []
    for result in results:
        sample = result.outputs[0]
        tokens = torch.tensor([result.prompt_token_ids + sample.token_ids[:-1]])
        with torch.no_grad():
            exact, rounded = (
                reference(tokens).logits[0].float().log_softmax(-1).numpy()
                for reference in references
            )
        assert result.prompt_logprobs and sample.logprobs
        for position, entries in enumerate([*result.prompt_logprobs[1:], *sample.logprobs]):
            assert entries
            for token, entry in entries.items():
                found = np.array([entry.logprob, rounded[position, token]])
                errors.append(np.abs(found - exact[position, token]))
    return np.array(errors).T


if __name__ == "__main__":
    main()
