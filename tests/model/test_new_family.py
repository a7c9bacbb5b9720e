"""Families from outside the package: one with an MLP of its own, and the example's own mixer."""

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml

import jaxinfer as package
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model import families
from jaxinfer.model.families import llama
from jaxinfer.model.mixers.attention import Attention
from jaxinfer.model.spec import LayerSpec
from jaxinfer.nnx import Decoder
from tests.model.new_family import scaled_llama
from tests.support import models
from tests.support.models import assert_matches, edit_json, greedy, random_prompt

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_architecture.py"


@pytest.fixture(autouse=True)
def forget_families(monkeypatch):
    monkeypatch.setattr(families, "_registered", {})


@pytest.fixture(scope="module")
def reference():
    model = models.random_model()
    for layer in model.model.layers:
        layer.mlp.output_scale = torch.nn.Parameter(torch.randn(model.config.hidden_size))
        layer.mlp.register_forward_hook(lambda mlp, _, output: output * mlp.output_scale)
    return model


def save_as(model, folder, model_type, architecture):
    config = models.save(model, folder) / "config.json"
    edit_json(config, model_type=model_type, architectures=[architecture])
    return folder


@pytest.fixture
def folder(reference, tmp_path):
    return save_as(reference, tmp_path / "model", "scaled_llama", "ScaledLlamaForCausalLM")


def test_a_family_must_be_registered_and_may_not_replace_a_built_in_one(make_llm, folder):
    with pytest.raises(ValueError, match=r"ScaledLlamaForCausalLM .* is not supported"):
        make_llm(folder)
    with pytest.raises(ValueError, match="'llama' is built in"):
        package.register_family(replace(scaled_llama.FAMILY, model_type="llama"))
    with pytest.raises(ValueError, match="cannot import 'nowhere:FAMILY'"):
        make_llm(folder, family="nowhere:FAMILY")
    with pytest.raises(ValueError, match=r"takes a jaxinfer\.modeling\.Family"):
        make_llm(folder, family="math:pi")
    package.register_family(replace(scaled_llama.FAMILY, config_class=None))
    with pytest.raises(ValueError, match="config_class"):
        make_llm(folder)


def test_an_mlp_of_ones_own_matches_transformers(make_llm, reference, folder):
    package.register_family(scaled_llama.FAMILY)
    llm = make_llm(folder, tensor_parallel_size=2, max_num_seqs=1)
    (result,) = llm.generate(random_prompt(30), greedy(5, prompt_logprobs=1))
    assert_matches(reference, result, 3e-3)

    tokens = [random_prompt(12)["prompt_token_ids"]]
    expected = reference(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(Decoder(folder)(np.array(tokens)), expected, atol=3e-3)


@pytest.fixture(scope="module")
def scalable(tmp_path_factory):
    """The example's architecture in transformers. RoPE is linear, so the scale may come first."""
    model = models.random_model()
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.softmax_scale = torch.nn.Parameter(0.3 + 0.1 * torch.randn(6))

        def scale(_, __, queries, by_head=attention.softmax_scale):
            log_lengths = torch.arange(queries.shape[1]).log1p()
            return queries * (log_lengths[:, None] * by_head).repeat_interleave(16, dim=1)

        attention.q_proj.register_forward_hook(scale)
    folder = tmp_path_factory.mktemp("scalable")
    return model, save_as(model, folder, "scalable_llama", "ScalableLlamaForCausalLM")


def test_the_examples_mixer_matches_transformers_on_four_devices(make_llm, scalable):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    model, folder = scalable
    llm = make_llm(folder, family=f"{EXAMPLE}:FAMILY", tensor_parallel_size=4, max_num_seqs=1)
    assert_matches(model, llm.generate(random_prompt(30), greedy(5, prompt_logprobs=1))[0], 3e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scales[..., None]", "scales", r"failed at .*mistaken_\d+\.py, line \d+ .*broadcast"),
        ("@struct.dataclass\n", "@dataclass(frozen=True)\n", "needs flax's @struct.dataclass"),
        ('("heads",)', '("heads")', "a tuple with a name for each axis"),
        ('["self_attn.softmax_scale"]', '"self_attn.softmax_scale"', "should be a list"),
        (".like(attention)", ".like(attention, score_cap=[1])", "score_cap is a list"),
        (".like(attention)", ".like(attention, oops=1)", r"failed at .*mistaken.*oops"),
    ],
)
def test_a_mistake_is_found_before_the_weights_load(
    make_llm, scalable, tmp_path, monkeypatch, old, new, message
):
    monkeypatch.chdir(tmp_path)
    name = f"mistaken_{zlib.crc32(new.encode())}.py"
    (tmp_path / name).write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        make_llm(scalable[1], family=f"{name}:FAMILY")


def test_an_edited_file_never_runs_as_it_was(scalable, tmp_path):
    source = tmp_path / "edited_family.py"
    source.write_text(EXAMPLE.read_text())
    config = EngineConfig(model=scalable[1], family=f"{source}:FAMILY")
    Checkpoint(config)
    source.write_text(EXAMPLE.read_text().replace("log1p", "sqrt"))
    with pytest.raises(ValueError, match="was edited after this process imported it"):
        Checkpoint(config)


@pytest.mark.slow
def test_verify_checks_it_and_does_not_take_it_for_a_llama(jaxinfer, scalable, tmp_path):
    small = ["--max-num-seqs=1", "--max-num-batched-tokens=16", "--block-size=4", "--max-tokens=4"]
    status, out, error = jaxinfer(
        "verify",
        scalable[1],
        "--family",
        f"{EXAMPLE}:FAMILY",
        *small,
        "--max-length=40",
        "--output-json=out.json",
    )
    assert status == 0, out + error
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert {"name": "plain"} in [finding["values"] for finding in findings]


@pytest.mark.slow
def test_a_run_names_it_beside_its_config_and_a_manifest_needs_trust(jaxinfer, scalable, tmp_path):
    (tmp_path / "configs").mkdir()
    source = tmp_path / "configs" / "my_family.py"
    source.write_text(EXAMPLE.read_text())
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hello"}\n')
    config = {
        "engine": {"model": str(scalable[1]), "family": "my_family:FAMILY", "max_num_seqs": 1},
        "sampling": {"max_tokens": 2},
        "task": {"name": "generate", "input": str(tmp_path / "in.jsonl")},
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "configs" / "own.yaml").write_text(yaml.safe_dump(config))
    status, _, error = jaxinfer("run", "configs/own.yaml")
    assert status == 0, error
    status, _, error = jaxinfer("run", "run/manifest.json", "output_dir=again")
    assert status != 0
    assert "engine.family would import and run" in error

    source.write_text(EXAMPLE.read_text().replace("log1p", "sqrt"))
    status, _, error = jaxinfer("run", "configs/own.yaml")
    assert status != 0
    assert "the family's source" in error


@dataclass(frozen=True)
class OtherMixer:
    """It has the members of the protocol, and nothing else of `Attention`."""

    inner: Attention

    def __getattr__(self, name):
        if name not in ("rope", "cache_spec", "describe_weights", "prepare", "forward"):
            raise AttributeError(name)
        return getattr(self.inner, name)


@pytest.mark.optimized
def test_the_engine_needs_no_more_of_a_mixer_than_its_protocol(make_llm, tiny_model, copied_folder):
    def make_layer(config, index, attention, mlp):
        return LayerSpec(OtherMixer(attention), mlp)

    own = {"model_type": "other", "config_class": transformers.LlamaConfig}
    package.register_family(replace(llama.FAMILY, make_layer=make_layer, **own))
    edit_json(copied_folder / "config.json", model_type="other")
    with pytest.raises(ValueError, match="attention_backend='pallas' cannot run"):
        make_llm(copied_folder, attention_backend="pallas")
    llm = make_llm(copied_folder, deterministic=True, max_num_seqs=1)
    assert isinstance(llm._engine.layout.spec.layers[0].mixer, OtherMixer)
    assert_matches(tiny_model, llm.generate(random_prompt(20), greedy(3))[0])
