"""The NNX module, weight swaps and converted checkpoints."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from jaxinfer.config import EngineConfig
from jaxinfer.engine.convert import convert
from jaxinfer.nnx import Decoder
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, edit_json, greedy, random_prompt

PROMPT = random_prompt(20)
Q, K = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")


@pytest.mark.parametrize("family", ["llama with biases", "gemma 2", "mixtral"])
@pytest.mark.slow
def test_module_gives_transformers_logits_and_gradients(tmp_path, family):
    model = models.random_model(**FAMILIES[family])
    module = Decoder(models.save(model, tmp_path))
    tokens = np.random.default_rng(0).integers(0, 300, (2, 30))
    expected = model(torch.tensor(tokens)).logits
    expected.square().mean().backward()

    np.testing.assert_allclose(module(tokens), expected.detach(), atol=1e-3)
    gradients = nnx.jit(nnx.grad(lambda module: jnp.square(module(tokens)).mean()))(module)
    pairs = [
        (gradients["weights"]["embedding"], model.model.embed_tokens.weight.grad),
        (
            gradients["weights"]["layers"][0]["attention"]["output"]["weight"],
            model.model.layers[0].self_attn.o_proj.weight.grad.T,
        ),
    ]
    if family == "mixtral":
        ours, theirs = gradients["weights"]["layers"][0]["feed_forward"], model.model.layers[0].mlp
        pairs += [
            (ours["router"]["weight"], theirs.gate.weight.grad.T),
            (ours["down"]["weight"], theirs.experts.down_proj.grad.mT),
        ]
    for found, wanted in pairs:
        scale = wanted.abs().max().item()
        np.testing.assert_allclose(found[...].reshape(wanted.shape), wanted, atol=1e-3 * scale)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    model = models.random_model(seed=1)
    return model, Decoder(models.save(model, tmp_path_factory.mktemp("other")))


FORMS = {
    "state": lambda model, module: nnx.state(module),
    "module": lambda model, module: module,
    "dict": lambda model, module: jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(module))),
    "transformers": lambda model, module: {k: v.numpy() for k, v in model.state_dict().items()},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("parallel", [{}, {"tensor_parallel_size": 4, "data_parallel_size": 2}])
def test_swapped_weights_take_effect_at_once_with_no_compilation(make_llm, other, form, parallel):
    llm = make_llm(max_num_seqs=1, **parallel)
    llm.generate([PROMPT] * 2, greedy())
    compilations = llm.stats().compilations
    llm.update_weights(FORMS[form](*other))
    results = llm.generate([PROMPT] * 2, greedy())
    assert results[0].num_cached_tokens == 0
    assert llm.stats().compilations == compilations
    for result in results:
        assert_matches(other[0], result)


def test_the_engine_keeps_its_own_copy(make_llm, other):
    llm = make_llm()
    for copy, spoil in ((np.array, lambda x: x.fill(0)), (jnp.array, lambda x: x.delete())):
        state = jax.tree.map(copy, nnx.state(other[1]))
        llm.update_weights(state)
        jax.tree.map(spoil, state)
        assert_matches(other[0], llm.generate(PROMPT, greedy())[0])


@pytest.mark.slow
def test_everything_works_under_the_callers_mesh_and_in_64_bit_mode(make_llm, tmp_path):
    model = models.random_model(**FAMILIES["mixtral"])
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("fsdp", "tp"))
    with jax.set_mesh(mesh), jax.enable_x64(True):
        llm = make_llm(models.save(model, tmp_path), tensor_parallel_size=3, load_format="dummy")
        module = Decoder(tmp_path)
        nnx.update(
            module, jax.device_put(nnx.state(module), jax.NamedSharding(mesh, jax.P("fsdp")))
        )
        llm.update_weights(module)
        (result,) = llm.generate(PROMPT, greedy(2, temperature=1, top_k=1))
        logits = module(np.array(result.prompt_token_ids))
    assert_matches(model, result)
    assert np.asarray(logits)[-1, :300].argmax() == result.outputs[0].token_ids[0]
    assert nnx.eval_shape(lambda: Decoder(tmp_path)).weights.embedding.shape == (320, 48)


def test_a_refused_swap_changes_nothing(tiny_llm, tiny_model, other):
    good = nnx.to_pure_dict(nnx.state(other[1]))["weights"]
    theirs = FORMS["transformers"](*other)
    bad = {
        "no array that the model uses": {},
        "no array called extra": good | {"extra": np.ones(1)},
        r"head has the shape \(48, 320\), not \(320, 48\)": good | {"head": good["head"].T},
        "stored as int32": good | {"head": good["head"].astype("int32")},
        r"q_proj.weight has the shape \[32, 48\]": theirs | {Q: theirs[K], K: theirs[Q]},
        "not torch.Tensor": tiny_model.state_dict(),
    }
    for message, params in bad.items():
        with pytest.raises(ValueError, match=message):
            tiny_llm.update_weights(params)
    stream = tiny_llm.stream(PROMPT, greedy())
    next(stream)
    with pytest.raises(ValueError, match="still running"):
        tiny_llm.update_weights(good)
    stream.close()
    assert_matches(tiny_model, tiny_llm.generate(PROMPT, greedy())[0])


def test_a_half_done_swap_is_never_used(make_llm, other, monkeypatch):
    from jaxinfer.checkpoint.sources import WeightSources

    llm, place = make_llm(), WeightSources.place

    def place_some(self, name, *rest):
        if name == "head":
            raise KeyboardInterrupt
        return place(self, name, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WeightSources, "place", place_some)
        llm.update_weights(other[1])
    with pytest.raises(RuntimeError, match="call it again"):
        llm.generate(PROMPT, greedy())
    llm.update_weights(other[1])
    assert_matches(other[0], llm.generate(PROMPT, greedy())[0])


@pytest.mark.parametrize("family", ["llama 3", "qwen 3 moe"])
def test_converted_checkpoint_loads_on_any_mesh(make_llm, tmp_path, family):
    model = models.random_model(**FAMILIES[family])
    convert(EngineConfig(model=models.save(model, tmp_path / "source")), tmp_path / "converted")
    shutil.rmtree(tmp_path / "source")
    for devices in (1, 4):
        llm = make_llm(tmp_path / "converted", tensor_parallel_size=devices)
        assert_matches(model, llm.chat([{"role": "user", "content": "hi"}], greedy(1))[0])


def test_converted_checkpoint_is_plain_orbax_with_a_version(
    make_llm, tiny_folder, tiny_model, tmp_path
):
    import orbax.checkpoint as ocp

    folder = tmp_path / "converted"
    convert(EngineConfig(model=tiny_folder, dtype="bfloat16"), folder)
    head = ocp.PyTreeCheckpointer().restore(folder / "weights/head")["head"]
    expected = tiny_model.lm_head.weight.detach().bfloat16().float()
    np.testing.assert_array_equal(head.astype(np.float32), expected)
    assert make_llm(folder).config.dtype == "bfloat16"
    assert json.loads((folder / "jaxinfer.json").read_text())["format_version"] == 1

    with pytest.raises(ValueError, match="not an empty folder"):
        convert(EngineConfig(model=tiny_folder), folder)
    shutil.rmtree(folder / "weights/layer_1")
    with pytest.raises(ValueError, match="layer_1 is damaged"):
        make_llm(folder)
    edit_json(folder / "jaxinfer.json", format_version=3)
    with pytest.raises(ValueError, match="format version 3"):
        make_llm(folder)
