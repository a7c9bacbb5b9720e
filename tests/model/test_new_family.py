"""A family with a tensor of its own takes one short file, and no change to any other."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from jaxinfer.model import families
from jaxinfer.model.families import llama
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.spec import LayerSpec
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


@dataclass(frozen=True)
class OtherMixer:
    """It has the members of the protocol, and nothing else of `Attention`."""

    inner: Attention

    def __getattr__(self, name):
        if name not in ("rope", "cache_spec", "describe_weights", "prepare", "forward"):
            raise AttributeError(name)
        return getattr(self.inner, name)


@pytest.mark.optimized
def test_the_engine_needs_no_more_of_a_mixer_than_its_protocol(make_llm, tiny_model, monkeypatch):
    def make_layer(config, index, attention, mlp):
        return LayerSpec(OtherMixer(attention), mlp)

    monkeypatch.setattr(llama, "FAMILY", replace(llama.FAMILY, make_layer=make_layer))
    with pytest.raises(ValueError, match="attention_backend='pallas' cannot run"):
        make_llm(attention_backend="pallas")
    llm = make_llm(deterministic=True, max_num_seqs=1)
    assert isinstance(llm._engine.layout.spec.layers[0].mixer, OtherMixer)
    assert_matches(tiny_model, llm.generate(random_prompt(20), greedy(3))[0])
