"""vLLM, with the same settings as ours."""

import vllm

from scripts.benchmarks.peer_engines import Generate
from scripts.benchmarks.peer_engines.ours import SETTINGS, make_generate


def load(model: str) -> Generate:
    return make_generate(vllm.LLM(model, **SETTINGS), vllm.SamplingParams)
