"""Reading a part of the weights. The reference is loading the checkpoint with that part changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.pytrees import read_pytree, split_adapter
from jaxinfer.checkpoint.sources import tensors_by_name
from jaxinfer.config import EngineConfig
from jaxinfer.runner.devices import make_meshes
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.tiers import ci_runs

LAYER = "model.layers.1"
QKV = "layers.1.attention.qkv.weight"
# Each case has a family, the stored tensors that change, and settings of the engine.
CASES = {
    "keys and a bias": (
        "llama with biases",
        [f"{LAYER}.self_attn.k_proj.weight", f"{LAYER}.mlp.up_proj.bias"],
        {},
    ),
    "one expert": ("mixtral", [f"{LAYER}.block_sparse_moe.experts.2.w3.weight"], {}),
    "one parallel expert": (
        "mixtral",
        [f"{LAYER}.block_sparse_moe.experts.{n}.w2.weight" for n in (0, 3)],
        {"enable_expert_parallel": True},
    ),
    "gated queries": ("qwen 3.5", [f"{LAYER}.self_attn.q_proj.weight"], {}),
    "output gates": ("qwen 3.5", ["model.layers.0.linear_attn.in_proj_z.weight"], {}),
    "a latent": ("deepseek v3", [f"{LAYER}.self_attn.kv_a_proj_with_mqa.weight"], {}),
}


def opened(folder, devices=1, **settings):
    checkpoint = Checkpoint(EngineConfig(model=folder, **settings))
    meshes = make_meshes(jax.devices(), devices, 1)
    return lambda tree: read_pytree(tree, checkpoint.spec, checkpoint.family, meshes), meshes[0]


@pytest.mark.parametrize("devices, outputs_first", [(1, True), (4, False)])
@pytest.mark.parametrize("case", ci_runs(["keys and a bias", "one expert", "gated queries"], CASES))
def test_rows_that_are_not_given_are_kept(tmp_path, case, devices, outputs_first):
    family, changed, settings = CASES[case]
    folder = models.save(models.random_model(**FAMILIES[family]), tmp_path)
    read, mesh = opened(folder, devices, **settings)
    before = load_file(folder / "model.safetensors")
    update = {name: before[name] + 1 for name in changed}
    sources = read(jax.tree.map(jnp.array, update) if devices > 1 else update)

    assert sources.by_name and not sources.whole_names
    for name in sources.by_name:
        tensor = tensors_by_name(sources.spec, outputs_first)[name]
        old = read(before).place(name, tensor, mesh)
        expected = read(before | update).place(name, tensor, mesh)
        found = sources.replace(name, tensor, mesh, old)
        np.testing.assert_array_equal(found, expected)
        assert found.sharding == expected.sharding
        assert not np.array_equal(found, old)


def test_whole_weights_need_no_old_value(tiny_folder):
    read, mesh = opened(tiny_folder)
    ones = np.ones(48, np.float32)
    for tree in ({"final_norm": ones}, {"model": {"norm": {"weight": ones}}}):
        sources = read(tree)
        assert sources.whole_names == set(sources.by_name) == {"final_norm"}
        tensor = tensors_by_name(sources.spec)["final_norm"]
        np.testing.assert_array_equal(sources.replace("final_norm", tensor, mesh, None), ones)
        assert split_adapter(tree) == (tree, None)


def test_either_name_of_a_tied_matrix_sets_it(tmp_path):
    read, _ = opened(models.save(models.random_model(tie_word_embeddings=True), tmp_path))
    table = np.ones((320, 48), np.float32)
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    for names in ([head], [embedding], [head, embedding]):
        assert read(dict.fromkeys(names, table)).whole_names == {"embedding"}
    with pytest.raises(ValueError, match="differs from the embedding"):
        read({head: table, embedding: table + 1})
    with pytest.raises(ValueError, match="ties its head"):
        read({"head": table})


def test_bad_parts_are_refused(tiny_folder):
    read, _ = opened(tiny_folder)
    queries = {f"{LAYER}.self_attn.q_proj.weight": np.ones((96, 48))}
    bad = {
        "no array that the model uses": {"model.visual.proj.weight": np.ones(1)},
        "a lone array": np.ones(1),
        r"no array called model\.layers\.2\.": {"model.layers.2.mlp.up_proj.weight": np.ones(1)},
        r"k_proj.weight has the shape \[96, 48\]": {
            f"{LAYER}.self_attn.k_proj.weight": np.ones((96, 48))
        },
        "in two ways": queries | {f"{LAYER}.self_attn.qkv_proj.weight": np.ones((160, 48))},
        r"qkv.weight has the shape \(48, 6, 16\)": {QKV: np.ones((48, 6, 16))},
        "lacks the adapter's alpha": {"lora": {"q_proj": {"a": np.ones(1)}}},
    }
    for message, tree in bad.items():
        with pytest.raises(ValueError, match=message):
            read(tree)
