"""llama.cpp in BF16 on the CPU, with continuous batching over its low-level API."""

import os
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from scripts.benchmarks.peer_engines import MAX_MODEL_LEN, MAX_NUM_SEQS, Generate

STEP_TOKENS = 512  # This is llama.cpp's default, and jaxinfer's on a CPU.
SHORT_CONTEXT = 512


@dataclass
class _Sequence:
    token_ids: list[int]
    max_length: int
    num_computed_tokens: int = 0


def load(model: str) -> Generate:
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        vocab_size = _write_gguf(model, path)
        loaded = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
    batch = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1)

    def make_context(num_sequences: int, length: int) -> llama_cpp.llama_context_p:
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = num_sequences
        params.n_ctx = num_sequences * length
        params.n_threads = len(os.sched_getaffinity(0))
        params.n_threads_batch = params.n_threads
        return llama_cpp.llama_init_from_model(loaded, params)

    single_context = make_context(1, MAX_MODEL_LEN)
    batch_context = make_context(MAX_NUM_SEQS, SHORT_CONTEXT)

    def generate(prompts: list[list[int]], output_lengths: list[int]) -> list[list[int]]:
        context = single_context if len(prompts) == 1 else batch_context
        sequences = [
            _Sequence(list(prompt), len(prompt) + length)
            for prompt, length in zip(prompts, output_lengths, strict=True)
        ]
        waiting = deque(sequences)
        running: dict[int, _Sequence] = {}
        while waiting or running:
            for slot in range(min(MAX_NUM_SEQS, len(prompts))):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            sampled_rows = _fill_batch(batch, running)
            if status := llama_cpp.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for slot, row in sampled_rows.items():
                sequence = running[slot]
                pointer = llama_cpp.llama_get_logits_ith(context, row)
                logits = np.ctypeslib.as_array(pointer, (vocab_size,))
                sequence.token_ids.append(int(logits.argmax()))
                if len(sequence.token_ids) == sequence.max_length:
                    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), slot, -1, -1)
                    del running[slot]
        return [
            sequence.token_ids[len(prompt) :]
            for sequence, prompt in zip(sequences, prompts, strict=True)
        ]

    return generate


def _fill_batch(batch: llama_cpp.llama_batch, running: dict[int, _Sequence]) -> dict[int, int]:
    """Writes a step's tokens into `batch`, and returns the row of each slot that samples."""
    row = 0
    sampled_rows = {}
    for slot, sequence in sorted(running.items()):
        uncomputed = sequence.token_ids[sequence.num_computed_tokens :]
        for token_id in uncomputed[: STEP_TOKENS - row]:
            batch.token[row] = token_id
            batch.pos[row] = sequence.num_computed_tokens
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = slot
            sequence.num_computed_tokens += 1
            is_last = sequence.num_computed_tokens == len(sequence.token_ids)
            batch.logits[row] = is_last
            if is_last:
                sampled_rows[slot] = row
            row += 1
    batch.n_tokens = row
    return sampled_rows


def _write_gguf(model: str, path: Path) -> int:
    """Converts a plain Llama model, without its tokenizer, and returns its vocabulary's size."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    config = network.config
    writer = gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only Llama models with plain RoPE can be written for llama.cpp")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in _tensors(network):
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        else:
            raw = weight.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return config.vocab_size


def _tensors(network: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    config = network.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in network.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        yield names.get_name(name, try_suffixes=[".weight"]), weight
