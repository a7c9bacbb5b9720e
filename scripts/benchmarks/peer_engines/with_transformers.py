"""transformers' `generate`, on left-padded batches that each run as long as their longest."""

import torch
from transformers import AutoModelForCausalLM

from scripts.benchmarks.peer_engines import MAX_NUM_SEQS, Generate


def load(model: str, dtype: str) -> Generate:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def run_batch(prompts: list[list[int]], output_lengths: list[int]) -> list[list[int]]:
        longest = max(map(len, prompts))
        padded = [[-1] * (longest - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(padded, device=device)
        options = {"max_new_tokens": max(output_lengths), "eos_token_id": None, "do_sample": False}
        output = network.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), **options)
        rows = output[:, longest:].tolist()
        return [row[:length] for row, length in zip(rows, output_lengths, strict=True)]

    def generate(prompts: list[list[int]], output_lengths: list[int]) -> list[list[int]]:
        outputs = []
        for start in range(0, len(prompts), MAX_NUM_SEQS):
            end = start + MAX_NUM_SEQS
            outputs += run_batch(prompts[start:end], output_lengths[start:end])
        return outputs

    return generate
