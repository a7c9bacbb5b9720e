"""Measures what adapters, steering and hidden states cost, at 8 sequences. The cases take turns.

python -m scripts.benchmarks.extras
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxinfer import LLM, LoRARequest, SamplingParams
from jaxinfer.checkpoint.adapters.peft_files import CONFIG_FILE, WEIGHTS_FILE
from jaxinfer.checkpoint.adapters.targets import find_targets, module_paths
from jaxinfer.checkpoint.checkpoint import Checkpoint

NUM_SEQUENCES = 8
NUM_ADAPTERS = 4
RANK = 16
PROMPT_LENGTH = 64
NUM_DECODE_STEPS = 32


def write_adapter(checkpoint: Checkpoint, folder: Path, seed: int) -> LoRARequest:
    """A random adapter of every linear layer."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for target in find_targets(checkpoint.spec, checkpoint.family).values():
        way = target.ways[0]
        for path, num_outputs in zip(module_paths(way), way.num_rows, strict=True):
            for name, shape in (("A", (RANK, target.num_inputs)), ("B", (num_outputs, RANK))):
                tensors[f"{path}.lora_{name}.weight"] = 0.01 * rng.standard_normal(shape, "f")
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    save_file(tensors, folder / WEIGHTS_FILE)
    return LoRARequest(folder.name, seed, folder)


def time_case(llm: LLM, settings: dict[str, Any], adapters: Any) -> tuple[float, float]:
    """Returns the seconds until every sequence has a token, and those of the steps after that."""
    prompts = np.random.default_rng(0).integers(100, 10000, (NUM_SEQUENCES, PROMPT_LENGTH)).tolist()
    params = SamplingParams(
        temperature=0, max_tokens=1 + NUM_DECODE_STEPS, ignore_eos=True, **settings
    )
    start = time.perf_counter()
    arrivals = [time.perf_counter() for _ in llm.stream(prompts, params, lora_request=adapters)]
    first_tokens = arrivals[NUM_SEQUENCES - 1]
    return first_tokens - start, arrivals[-1] - first_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    settings = {"enable_lora": True, "max_loras": NUM_ADAPTERS, "enable_prefix_caching": False}
    llm = LLM(options.model, dtype=options.dtype, **settings)
    checkpoint = Checkpoint(llm.config)
    layer = len(checkpoint.spec.layers) // 2
    steering = {"layer": layer, "vector": np.ones(checkpoint.spec.hidden_size)}
    with tempfile.TemporaryDirectory() as folder:
        adapters = [write_adapter(checkpoint, Path(folder, str(n)), n) for n in range(NUM_ADAPTERS)]
        cases: dict[str, Any] = {
            "none": ({}, None),
            "four adapters": ({}, adapters * (NUM_SEQUENCES // NUM_ADAPTERS)),
            "steering": ({"steering": steering}, None),
            "hidden states": ({"hidden_states": [layer]}, None),
        }
        _compiling, *rounds = (
            {name: time_case(llm, *case) for name, case in cases.items()}
            for _ in range(options.rounds + 1)
        )
    for phase, title in enumerate(("prefill", "decode")):
        print(f"{title}: {statistics.median(own['none'][phase] for own in rounds):.3f} s")
        for name in list(cases)[1:]:
            costs = [own[name][phase] / own["none"][phase] - 1 for own in rounds]
            low, median, high = statistics.quantiles(costs)
            print(f"  {name}: {median:+.1%} (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    main()
