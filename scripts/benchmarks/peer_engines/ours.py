"""jaxinfer, through `LLM.generate`."""

from typing import Any

from scripts.benchmarks.peer_engines import BATCH, CONTEXT, GPU_SHARE, Generate

SETTINGS: dict[str, Any] = {
    "dtype": "bfloat16",
    "max_model_len": CONTEXT,
    "max_num_seqs": BATCH,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": GPU_SHARE,
}


def through(llm: Any, make_params: Any, temperature: float = 0, top_p: float = 1) -> Generate:
    """It serves vLLM's `LLM` too."""

    def generate(prompts: list[list[int]], counts: list[int]) -> list[list[int]]:
        params = [
            make_params(temperature=temperature, top_p=top_p, max_tokens=count, ignore_eos=True)
            for count in counts
        ]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return [list(r.outputs[0].token_ids) for r in llm.generate(inputs, params, use_tqdm=False)]

    return generate
