"""vLLM, with the same settings as ours."""

import vllm

from scripts.benchmarks.peer_engines import Generate
from scripts.benchmarks.peer_engines.ours import SETTINGS, through


def load(model: str) -> Generate:
    return through(vllm.LLM(model, **SETTINGS), vllm.SamplingParams)
