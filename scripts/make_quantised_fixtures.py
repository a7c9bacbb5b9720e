"""Writes tests/data/quantised: tiny random models, each quantised by its format's own library.

Beside each checkpoint, expected.npz holds `tokens` and the `logprobs` after each of them. These
come from transformers in float32, on weights that the library dequantised from the saved files.
Activations are never quantised, whatever the checkpoint declares.

The libraries' declared requirements conflict, so they need an environment of their own:

    pip install torch==2.13.0 transformers==5.27.1 accelerate datasets defuser device-smi logbar \\
        loguru ninja pillow protobuf py-cpuinfo pydantic pypcre requests threadpoolctl \\
        tokenicer torchao
    pip install --no-deps auto-round==0.16.1 autoawq==0.2.9 compressed-tensors==0.17.1 \\
        gptqmodel==7.7.0
    python scripts/make_quantised_fixtures.py [NAME ...]

It runs on a CPU and downloads nothing.
"""

import argparse
import importlib
import os
import tempfile
from contextlib import chdir
from pathlib import Path

DESTINATION = Path(__file__).resolve().parent.parent / "tests" / "data" / "quantised"

# Functions in quantised_fixtures, imported on demand so that a fixture needs only its own library.
FIXTURES = {
    "packed-4bit-ignore": "compressed.packed_ignore",
    "packed-4bit-act-order": "compressed.packed_act_order",
    "packed-8bit-channel": "compressed.packed_channel",
    "packed-experts": "compressed.packed_experts",
    "fp8-tensor": "compressed.fp8_tensor",
    "fp8-channel": "compressed.fp8_channel",
    "fp8-block": "compressed.fp8_block",
    "fp8-transformers": "fine_grained.fp8",
    "awq": "autoawq.gemm",
    "gptq-4bit-act-order": "gptq.act_order",
    "gptq-4bit-v2-head": "gptq.v2_head",
    "gptq-8bit-one-group": "gptq.one_group",
    "gptq-mixed": "gptq.mixed",
    "gptq-experts": "gptq.experts",
    "gptq-auto-round": "gptq.auto_round",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FIXTURES))
    names = parser.parse_args().names or list(FIXTURES)
    if unknown := [name for name in names if name not in FIXTURES]:
        parser.error(f"no such fixture: {', '.join(unknown)}")

    # The libraries read these on import. GPTQModel cannot size its own pool on a small machine.
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        GPTQMODEL_CPU_WORKERS="2",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TORCHDYNAMO_DISABLE="1",
    )
    from quantised_fixtures.reference import publish

    for name in names:
        module, function = FIXTURES[name].split(".")
        make = getattr(importlib.import_module(f"quantised_fixtures.{module}"), function)
        # Some libraries leave logs in the working directory.
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            publish(make(Path(scratch)), DESTINATION / name)


if __name__ == "__main__":
    main()
