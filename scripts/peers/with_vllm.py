"""vLLM, with the same settings as ours."""

import vllm

from scripts.peers import Generate
from scripts.peers.ours import SETTINGS, through


def load(model: str) -> Generate:
    return through(vllm.LLM(model, **SETTINGS), vllm.SamplingParams)
