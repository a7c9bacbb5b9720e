"""transformers' `generate`, on left-padded batches that each run as long as their longest."""

import torch
from transformers import AutoModelForCausalLM

from scripts.benchmarks.peer_engines import BATCH, Generate


def load(model: str) -> Generate:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)

    def batch(prompts: list[list[int]], counts: list[int]) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(own)) + own for own in prompts], device=device)
        options = {"max_new_tokens": max(counts), "eos_token_id": None, "do_sample": False}
        output = network.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), **options)
        return [own[:n] for own, n in zip(output[:, width:].tolist(), counts, strict=True)]

    return lambda prompts, counts: [
        output
        for first in range(0, len(prompts), BATCH)
        for output in batch(prompts[first : first + BATCH], counts[first : first + BATCH])
    ]
