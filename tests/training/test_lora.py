"""Training an adapter, against PEFT."""

import json

import jax
import numpy as np
import optax
import peft
import pytest
import torch
from flax import nnx

from jaxinfer.checkpoint.adapters.modules import read_modules
from jaxinfer.checkpoint.pytrees import split_adapter
from jaxinfer.nnx import Decoder
from tests.support import models
from tests.support.adapters import save_adapter
from tests.support.families import FAMILIES
from tests.support.quantized import DATA
from tests.support.tiers import ci_runs

TOKENS = np.random.default_rng(0).integers(0, 60, (2, 12))


def torch_logprobs(model):
    tokens = torch.tensor(TOKENS)
    logits = model(tokens, use_cache=False).logits[:, :-1]
    return torch.log_softmax(logits, -1).gather(2, tokens[:, 1:, None])[..., 0]


def our_logprobs(policy):
    return nnx.jit(Decoder.logprobs)(policy, TOKENS)


def randomize(policy):
    rng = np.random.default_rng(0)
    state = nnx.state(policy, nnx.LoRAParam)
    nnx.update(policy, jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, "f4"), state))


def peft_adapter(model, base, folder, **config):
    adapted = save_adapter(model, folder, **config)
    models.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return adapted


@pytest.mark.parametrize("family", ci_runs(["qwen 3.5", "phi 3"], FAMILIES))
def test_peft_loads_a_saved_adapter(tmp_path, family):
    model = models.random_model(**FAMILIES[family])
    policy = Decoder(models.save(model, tmp_path / "base"), lora={"rank": 3, "alpha": 5})
    linear = torch.nn.Linear | peft.tuners.lora.layer.Conv1D
    expected = {name for name, module in model.named_modules() if isinstance(module, linear)}
    expected = {name for name in expected if not name.endswith(("lm_head", "kv_b_proj"))}
    assert {pair["a"].peft_module for pair in policy.lora.values()} == expected

    randomize(policy)
    policy.save_pretrained(tmp_path / "adapter")
    without = torch_logprobs(model).detach()
    wanted = torch_logprobs(peft.PeftModel.from_pretrained(model, tmp_path / "adapter")).detach()
    assert (wanted - without).abs().max() > 0.1
    np.testing.assert_allclose(our_logprobs(policy), wanted, atol=1e-3)


def test_training_goes_on_from_pefts_adapter(tiny_model, tiny_folder, tmp_path):
    adapted = peft_adapter(
        tiny_model,
        tiny_folder,
        tmp_path / "first",
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        use_rslora=True,
        rank_pattern={"v_proj": 2},
        alpha_pattern={"layers.1.mlp.up_proj": 11},
    )
    policy = Decoder(tmp_path / "first")
    optimizer = nnx.Optimizer(policy, optax.sgd(0.01), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(policy, optimizer):
        optimizer.update(policy, nnx.grad(lambda policy: -policy.logprobs(TOKENS).mean())(policy))

    step(policy, optimizer)
    before = torch_logprobs(adapted)
    (-before.mean()).backward()
    torch.optim.SGD([x for x in adapted.parameters() if x.requires_grad], 0.01).step()
    wanted = torch_logprobs(adapted).detach()
    assert (wanted - before).abs().max() > 0.1

    policy.save_pretrained(tmp_path / "second")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second")
    np.testing.assert_allclose(torch_logprobs(loaded).detach(), wanted, atol=1e-3)
    config = json.loads((tmp_path / "second/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["use_rslora"]) == (4, 6, True)


def test_the_adapter_is_split_from_any_form_of_the_policy(tiny_folder):
    lora = {"rank": 2, "alpha": 5, "target_modules": ["0.self_attn.q_proj", "down_proj"]}
    policy = Decoder(tiny_folder, lora=lora)
    assert len(jax.tree.leaves(nnx.state(policy, nnx.Param))) == 6
    for tree in [policy, nnx.state(policy), nnx.state(policy, nnx.LoRAParam)]:
        rest, adapter = split_adapter(tree)
        assert rest is None  # The frozen base is left out.
        modules = read_modules(adapter)
        assert set(modules) == {
            "layers.0.self_attn.q_proj",
            "layers.0.mlp.down_proj",
            "layers.1.mlp.down_proj",
        }
        queries = modules["layers.0.self_attn.q_proj"]
        assert (queries.scale, queries.a.shape, queries.b.shape) == (2.5, (2, 48), (96, 2))
        assert 0.9 < np.abs(queries.a).max() * 48**0.5 <= 1
        assert not queries.b.any()


@pytest.mark.slow
def test_an_adapter_trains_on_a_quantized_base(tmp_path, make_llm):
    policy = Decoder(DATA / "awq", lora={"rank": 2})
    loss = nnx.jit(nnx.value_and_grad(lambda policy: -policy.logprobs(TOKENS).mean()))
    before, gradients = loss(policy)
    # A small step lowers the loss by the step size times the gradient's squared norm.
    squared_norm = optax.tree.norm(gradients) ** 2
    nnx.Optimizer(policy, optax.sgd(0.01 / squared_norm), wrt=nnx.Param).update(policy, gradients)
    assert before - loss(policy)[0] == pytest.approx(0.01, rel=0.05)
    llm = make_llm(DATA / "awq", enable_lora=True)
    llm.update_weights(policy)  # The frozen base is left out, or it would be refused.
    assert llm._adapters.default

    with pytest.raises(ValueError, match="act-order"):
        Decoder(DATA / "gptq-4bit-act-order", lora={})
    with pytest.raises(ValueError, match="is quantized, so only an adapter"):
        Decoder(DATA / "awq").save_pretrained(tmp_path)


def test_other_kinds_of_adapter_are_refused_by_name(tiny_model, tiny_folder, tmp_path):
    kinds = {
        "use_dora": {"use_dora": True},
        "lora_bias": {"lora_bias": True},
        "modules_to_save": {"modules_to_save": ["lm_head"]},
        "changes embed_tokens": {"target_modules": ["embed_tokens"]},
    }
    for message, config in kinds.items():
        peft_adapter(tiny_model, tiny_folder, tmp_path / message, **config)
        with pytest.raises(ValueError, match=f"the adapter .*: .*{message}"):
            Decoder(tmp_path / message)
    with pytest.raises(ValueError, match="leave `lora` out"):
        Decoder(tmp_path / "use_dora", lora={})


def test_bad_settings_are_refused(tiny_folder):
    bad = {
        "should be a dict": 16,
        "lora: unknown key 'r'": {"r": 4},
        "lora: rank: should be greater than 0": {"rank": 0},
        "lora: target_modules": {"target_modules": []},
        "'q_prj', which is no linear layer.*q_proj": {"target_modules": ["v_proj", "q_prj"]},
        "the head": {"target_modules": "lm_head"},
    }
    for message, lora in bad.items():
        with pytest.raises(ValueError, match=message):
            Decoder(tiny_folder, lora=lora)
