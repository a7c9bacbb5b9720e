"""Checks the engine against transformers in float32 on the CPU, and for batch invariance."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from jaxinfer import LLM, RequestOutput, SamplingParams
from pallas_kernels import SIZE_MULTIPLE
from scripts.gpu.check import Rows
from scripts.gpu.check.engine_paths import (
    LARGEST_GPU_STEP,
    kept_steps,
    lacks_matmul_kernel,
)

VOCAB = 2000
SHAPE = {
    "vocab_size": VOCAB,
    # Matrices of other sizes would go to XLA, whichever back end the engine reports.
    "hidden_size": 8 * SIZE_MULTIPLE,
    "intermediate_size": 16 * SIZE_MULTIPLE,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "initializer_range": 0.06,  # At the usual 0.02, attention is too flat to show a fault.
}
TOY_SHAPE = SHAPE | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
FLOAT32_TOLERANCE = 1e-3


def llama(toy: bool) -> Rows:
    return _against_transformers(toy, "bfloat16", "llama")


def gemma(toy: bool) -> Rows:
    return _against_transformers(toy, "float16", "gemma2", head_dim=256, sliding_window=300)


def mixtral(toy: bool) -> Rows:
    return _against_transformers(toy, "bfloat16", "mixtral", num_local_experts=4)


def float32(toy: bool) -> Rows:
    return _against_transformers(toy, "float32", "qwen2")


def sparse(toy: bool) -> Rows:
    """Checks that a full budget equals dense attention, and that other requests in the batch and
    prefix hits do not change a sparse prompt's result."""
    settings = {"segment": 128 if toy else 1024, "min_tokens": 16}
    full = {"vertical": 4096, "slash": 0} | settings
    yield from _against_transformers(toy, "bfloat16", "llama", {"sparse_attention": full})
    prompts = _prompts([140, 9] if toy else [4000, 9, 2048])
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
    for pattern in ({"vertical": 100, "slash": 110}, {"pattern": "xattention", "threshold": 0.3}):
        with _random_model(toy, "llama") as (_, folder):
            engine = {"dtype": "bfloat16", "max_num_batched_tokens": settings["segment"]}
            config = pattern | settings | {"measure_mass": True}
            llm = LLM(folder, sparse_attention=config, kv_cache_memory_bytes=256 << 20, **engine)
        batched, *_ = llm.generate(prompts, params, use_tqdm=False)
        (cached,) = llm.generate(prompts[0], params, use_tqdm=False)
        yield {
            "name": str(pattern),
            "density": cached.attention_density,
            "mass": float(np.mean(cached.attention_mass or 0)),
            "ok": cached.outputs == batched.outputs and cached.num_cached_tokens > 0,
        }


def invariance(toy: bool) -> Rows:
    """Checks that deterministic outputs are the same alone, after a prefix hit and in a batch.

    On a GPU, the engine must also keep all of the default engine's steps.
    """
    prompts = _prompts([70, 9, 40] if toy else [900, 9, 300, 1500, 64, 700, 1100, 33])
    max_tokens = 3 if toy else 200
    params = SamplingParams(seed=1, top_p=0.9, max_tokens=max_tokens, ignore_eos=True, logprobs=5)
    with _random_model(toy, "llama") as (model, folder):
        config = model.config
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        # There are so few pages that the batch must be preempted.
        pool = {"kv_cache_memory_bytes": 1856 * token_bytes, "max_model_len": 1800}
        # The engine's probe needs this many sequences to fill its largest step.
        limits = {"max_num_seqs": 8, "max_num_batched_tokens": 32} if toy else {"max_num_seqs": 64}
        llm = LLM(folder, dtype="bfloat16", deterministic=True, **limits, **pool)

    def run(batch: list[list[int]]) -> list[str]:
        return [repr(result.outputs) for result in llm.generate(batch, params, use_tqdm=False)]

    alone = [run([prompt])[0] for prompt in prompts]
    yield {"name": "alone", "digest": hashlib.sha256(repr(alone).encode()).hexdigest()[:16]}
    yield {"name": "after a prefix hit", "ok": run(prompts[-2:-1]) == alone[-2:-1]}
    llm.reset_prefix_cache()
    same = run(prompts) == alone
    stats = llm.stats()
    yield {"name": "in a batch", "preemptions": stats.preemptions, "ok": same}
    steps = kept_steps(llm)
    kept_all = max(steps["prefill"], default=0) == LARGEST_GPU_STEP and not steps["replaced"]
    has_kernels = stats.attention_backend == "pallas" and not lacks_matmul_kernel(llm)
    yield {
        "name": "steps kept",
        **steps,
        "backend": stats.attention_backend,
        "matmul_backend": llm.stats().matmul_backend,
        # A CPU runs no kernels, and which of its steps agree depends on the processor.
        "ok": toy or (kept_all and has_kernels),
    }


def _against_transformers(
    toy: bool, dtype: str, family: str, engine: dict[str, Any] | None = None, **config: Any
) -> Rows:
    """16-bit logprobs may be off by as much as those of transformers are in that dtype."""
    prompts = _prompts([20, 5] if toy else [1500, 7, 300, 64])
    params = SamplingParams(
        temperature=0, max_tokens=2 if toy else 24, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    backend = "xla" if dtype == "float32" else "pallas"
    with _random_model(toy, family, **config) as (model, folder):
        llm = LLM(
            folder,
            dtype=dtype,
            attention_backend=backend if toy else "auto",
            max_num_seqs=4,
            max_num_batched_tokens=128 if toy else 1024,
            kv_cache_memory_bytes=256 << 20,
            **engine or {},
        )
        model_in_dtype = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager"
        )
    results = llm.generate(prompts, params, use_tqdm=False)
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    expected = _reference_logprobs(model, sequences)
    errors = np.abs(np.concatenate([_logprobs(result) for result in results]) - expected)
    theirs = np.abs(_reference_logprobs(model_in_dtype, sequences) - expected)
    is_close = errors.mean() < theirs.mean() * 1.2 and errors.max() < theirs.max() * 2
    yield {
        "name": f"{family} in {dtype}",
        "backend": llm.stats().attention_backend,
        "matmul_backend": llm.stats().matmul_backend,
        "mean_error": float(errors.mean()),
        "max_error": float(errors.max()),
        "transformers_mean_error": float(theirs.mean()),
        "transformers_max_error": float(theirs.max()),
        "ok": llm.stats().attention_backend == backend
        and not lacks_matmul_kernel(llm)
        and bool(errors.max() < FLOAT32_TOLERANCE or is_close),
    }


@contextmanager
def _random_model(toy: bool, family: str, **changes: Any) -> Iterator[tuple[Any, str]]:
    torch.manual_seed(0)
    torch.set_num_threads(2)
    config = transformers.AutoConfig.for_model(family, **(TOY_SHAPE if toy else SHAPE) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        yield model.eval(), folder


def _prompts(lengths: list[int]) -> list[list[int]]:
    rng = np.random.default_rng(0)
    return [rng.integers(3, VOCAB, length).tolist() for length in lengths]


def _logprobs(result: RequestOutput) -> list[float]:
    entries = [*(result.prompt_logprobs or ())[1:], *(result.outputs[0].logprobs or ())]
    return [next(iter(entry.values())).logprob for entry in entries if entry]


@torch.no_grad()
def _reference_logprobs(model: Any, sequences: list[list[int]]) -> np.ndarray:
    def logprobs_of(tokens: list[int]) -> np.ndarray:
        logits = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].double()
        return logits.log_softmax(dim=1)[range(len(logits)), tokens[1:]].numpy()

    return np.concatenate([logprobs_of(tokens) for tokens in sequences])
