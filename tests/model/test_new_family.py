"""A family with a tensor of its own takes one short file, and no change to any other."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from jaxinfer.model import families
from jaxinfer.nnx import Decoder
from tests.support import models
from tests.support.models import assert_matches, edit_json, greedy, random_prompt

FAMILY_FILE = Path(__file__).parent / "new_family" / "scaled_llama.py"


class ScaledLlamaConfig(transformers.LlamaConfig):
    model_type = "scaled_llama"


@pytest.fixture(scope="module")
def reference():
    transformers.AutoConfig.register("scaled_llama", ScaledLlamaConfig, exist_ok=True)
    model = models.random_model()
    for layer in model.model.layers:
        layer.mlp.output_scale = torch.nn.Parameter(torch.randn(model.config.hidden_size))
        layer.mlp.register_forward_hook(lambda mlp, _, output: output * mlp.output_scale)
    return model


@pytest.fixture
def folder(reference, tmp_path):
    config = models.save(reference, tmp_path / "model") / "config.json"
    edit_json(config, model_type="scaled_llama", architectures=["ScaledLlamaForCausalLM"])
    return config.parent


@pytest.fixture
def added(monkeypatch):
    """As if the file lay in `jaxinfer/model/families/`."""
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(FAMILY_FILE.parent)])


def test_the_file_is_short_and_is_needed(make_llm, folder):
    assert len(FAMILY_FILE.read_text().splitlines()) < 60
    with pytest.raises(ValueError, match=r"ScaledLlamaForCausalLM .* is not supported"):
        make_llm(folder)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_engine_matches_transformers(make_llm, added, reference, folder, devices):
    llm = make_llm(folder, tensor_parallel_size=devices, max_num_seqs=1)
    (result,) = llm.generate(random_prompt(30), greedy(5, prompt_logprobs=1))
    assert_matches(reference, result, 3e-3)


def test_the_nnx_module_matches_transformers(added, reference, folder):
    tokens = [random_prompt(12)["prompt_token_ids"]]
    expected = reference(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(Decoder(folder)(np.array(tokens)), expected, atol=3e-3)
