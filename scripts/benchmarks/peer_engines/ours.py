"""jaxinfer, through `LLM.generate`."""

from typing import Any

from scripts.benchmarks.peer_engines import (
    GPU_MEMORY_UTILIZATION,
    MAX_MODEL_LEN,
    MAX_NUM_SEQS,
    Generate,
)

SETTINGS: dict[str, Any] = {
    "dtype": "bfloat16",
    "max_model_len": MAX_MODEL_LEN,
    "max_num_seqs": MAX_NUM_SEQS,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": GPU_MEMORY_UTILIZATION,
}


def make_generate(llm: Any, make_params: Any, temperature: float = 0, top_p: float = 1) -> Generate:
    """Wraps jaxinfer's `LLM` or vLLM's. `make_params` is that engine's `SamplingParams`."""

    def generate(prompts: list[list[int]], output_lengths: list[int]) -> list[list[int]]:
        params = [
            make_params(temperature=temperature, top_p=top_p, max_tokens=length, ignore_eos=True)
            for length in output_lengths
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [list(r.outputs[0].token_ids) for r in llm.generate(inputs, params, use_tqdm=False)]

    return generate
