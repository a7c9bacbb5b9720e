"""llama.cpp in BF16 on the CPU, with continuous batching over its low-level API."""

import os
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from scripts.benchmarks.peer_engines import BATCH, CONTEXT, Generate

STEP_TOKENS = 512  # llama.cpp's default, and ours on a CPU
SHORT_CONTEXT = 512


def load(model: str) -> Generate:
    llama_cpp.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        vocab_size = _write_gguf(model, path)
        loaded = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
    batch = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1)

    def context(sequences: int, length: int) -> llama_cpp.llama_context_p:
        params = llama_cpp.llama_context_default_params()
        params.n_seq_max, params.n_ctx = sequences, sequences * length
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        return llama_cpp.llama_init_from_model(loaded, params)

    alone, together = context(1, CONTEXT), context(BATCH, SHORT_CONTEXT)

    def generate(prompts: list[list[int]], counts: list[int]) -> list[list[int]]:
        own = alone if len(prompts) == 1 else together
        texts, computed = [list(prompt) for prompt in prompts], [0] * len(prompts)
        waiting, running = deque(range(len(prompts))), {}
        while waiting or running:
            for slot in range(min(BATCH, len(prompts))):
                if waiting and slot not in running:
                    running[slot] = waiting.popleft()
            size, drawing = 0, {}
            for slot, number in sorted(running.items()):
                for token in texts[number][computed[number] :][: STEP_TOKENS - size]:
                    batch.token[size], batch.pos[size] = token, computed[number]
                    batch.n_seq_id[size], batch.seq_id[size][0] = 1, slot
                    computed[number] += 1
                    batch.logits[size] = is_last = computed[number] == len(texts[number])
                    drawing |= {slot: size} if is_last else {}
                    size += 1
            batch.n_tokens = size
            if status := llama_cpp.llama_decode(own, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for slot, row in drawing.items():
                number, logits = running[slot], llama_cpp.llama_get_logits_ith(own, row)
                texts[number].append(int(np.ctypeslib.as_array(logits, (vocab_size,)).argmax()))
                if len(texts[number]) == len(prompts[number]) + counts[number]:
                    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(own), slot, -1, -1)
                    del running[slot]
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]

    return generate


def _write_gguf(model: str, path: Path) -> int:
    """For plain Llama models, without a tokenizer. Returns the size of the vocabulary."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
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
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        yield names.get_name(name, try_suffixes=[".weight"]), weight
