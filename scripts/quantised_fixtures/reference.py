"""Checks a quantised checkpoint, computes its logprobs and copies it into the test data."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from .models import random_tokens

WEIGHTS = "model.safetensors"
MACHINE_KEYS = {"_name_or_path", "offload_to_disk_path"}


class Quantised(NamedTuple):
    original: Path
    saved: Path
    dequantised: dict[str, torch.Tensor]  # by module name; float32 [outputs, inputs]
    tolerance: float  # of each matrix's distance from the original, relative to its norm


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def modules_with(folder: Path, marker: str) -> dict[str, dict[str, torch.Tensor]]:
    """The saved tensors, by module and local name, of each module with one called `marker`."""
    modules: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        module, _, local = name.rpartition(".")
        modules.setdefault(module, {})[local] = tensor
    return {name: tensors for name, tensors in modules.items() if marker in tensors}


def publish(fixture: Quantised, folder: Path) -> None:
    weights, error = _checked_weights(fixture)
    tokens = random_tokens(24, seed=1)
    logprobs = _logprobs(read_config(fixture.saved), weights, tokens)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copyfile(fixture.saved / WEIGHTS, folder / WEIGHTS)
    for name in ("config.json", "quantize_config.json"):
        if (fixture.saved / name).exists():
            settings = json.loads((fixture.saved / name).read_text(), object_hook=_portable)
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
    np.savez(folder / "expected.npz", tokens=tokens.int().numpy(), logprobs=logprobs.numpy())
    print(f"Wrote {folder.name}: {len(fixture.dequantised)} matrices, worst error {error:.3f}")


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in MACHINE_KEYS}


def _checked_weights(fixture: Quantised) -> tuple[dict[str, torch.Tensor], float]:
    """The whole model in float32, and the largest relative error of a dequantised matrix."""
    saved = load_file(fixture.saved / WEIGHTS)
    weights, errors = {}, []
    for name, original in load_file(fixture.original / WEIGHTS).items():
        module, _, local = name.rpartition(".")
        if local == "weight" and module in fixture.dequantised:
            weight = fixture.dequantised[module]
            assert weight.dtype == torch.float32 and weight.shape == original.shape, name
            errors.append(float((weight - original).norm() / original.float().norm()))
            assert 0 < errors[-1] < fixture.tolerance, f"{name} is off by {errors[-1]:.3f}"
        else:
            weight = saved[name].float()
            assert torch.allclose(weight, original.float(), rtol=0.01, atol=1e-6), name
        weights[name] = weight.contiguous()
    assert len(errors) == len(fixture.dequantised)
    return weights, max(errors)


def _logprobs(
    config: dict[str, Any], weights: dict[str, torch.Tensor], tokens: torch.Tensor
) -> torch.Tensor:
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    # Through files, because transformers fuses the experts' matrices as it loads them.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(plain))
        save_file(weights, Path(folder, WEIGHTS))
        model, problems = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(problems.values()), problems
        with torch.no_grad():
            return model(tokens[None]).logits[0].log_softmax(-1)
