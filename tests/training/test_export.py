"""`Decoder.save_pretrained`: what transformers reads back, and what happens to the folder."""

import shutil
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file

from jaxinfer.nnx import Decoder
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.tiers import ci_runs

UNUSUAL_LAYOUTS = ["llama 3", "gpt-2", "gpt-oss", "mixtral", "qwen 3.5", "deepseek v3"]


def double(policy):
    nnx.update(policy, jax.tree.map(lambda x: 2 * np.asarray(x), nnx.state(policy, nnx.Param)))


def load(folder, auto_class=transformers.AutoModelForCausalLM):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("keeps_names", [True, False])
@pytest.mark.parametrize("family", ci_runs(UNUSUAL_LAYOUTS, FAMILIES))
def test_transformers_loads_the_trained_weights(tmp_path, family, keeps_names):
    model = models.random_model(**FAMILIES[family])
    policy = Decoder(models.save(model, tmp_path / "source"))
    if not keeps_names:  # Dummy weights have no stored names to follow.
        state = nnx.state(policy)
        policy = nnx.eval_shape(lambda: Decoder(tmp_path / "source", load_format="dummy"))
        nnx.update(policy, state)
    names = set(load_file(tmp_path / "source/model.safetensors"))
    shutil.rmtree(tmp_path / "source")
    double(policy)
    policy.save_pretrained(tmp_path / "saved")

    expected = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), expected, atol=0, rtol=0)
    assert not keeps_names or set(load_file(tmp_path / "saved/model.safetensors")) == names


def test_a_save_has_the_tokenizer_the_overrides_and_the_dtype(
    copied_folder, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxinfer.checkpoint.safetensors_files.FILE_BYTES", 50_000)
    models.edit_json(copied_folder / "generation_config.json", do_sample=True, temperature=0.3)
    models.edit_json(copied_folder / "config.json", tie_word_embeddings=True)  # It is not so.
    policy = Decoder(copied_folder, dtype="bfloat16", hf_overrides={"rms_norm_eps": 0.1})
    policy.save_pretrained(tmp_path / "saved")

    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    model = load(tmp_path / "saved")
    assert (model.config.rms_norm_eps, model.generation_config.temperature) == (0.1, 0.3)
    assert not model.config.tie_word_embeddings
    torch.testing.assert_close(model.lm_head.weight, tiny_model.lm_head.weight.bfloat16())
    original, saved = (
        transformers.AutoTokenizer.from_pretrained(folder)
        for folder in (copied_folder, tmp_path / "saved")
    )
    messages = [{"role": "user", "content": "hi"}]
    assert saved.apply_chat_template(messages) == original.apply_chat_template(messages)


ONE_LAYER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
WRAPPERS = {
    "gemma 3": ("gemma3", ONE_LAYER | {"num_attention_heads": 1}),
    "qwen 3.5": ("qwen3_5", {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}),
}


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_keeps_its_other_towers(tmp_path, family):
    text = models.random_model(**FAMILIES[family]).config
    model_type, vision = WRAPPERS[family]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text.to_dict(), vision_config=vision
    )
    auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(config)
    source = models.save(model, tmp_path / "source")
    policy = Decoder(source)
    double(policy)
    policy.save_pretrained(tmp_path / "saved")
    expected = {
        name: 2 * tensor if "language_model" in name or "lm_head" in name else tensor
        for name, tensor in model.state_dict().items()
    }
    torch.testing.assert_close(load(tmp_path / "saved", auto_class).state_dict(), expected)

    Decoder(source, lora={"target_modules": "up_proj"}).save_pretrained(tmp_path / "adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
    np.testing.assert_equal(
        {name: x.numpy() for name, x in peft.get_peft_model_state_dict(adapted).items()}, stored
    )

    shutil.rmtree(source)
    with pytest.raises(ValueError, match="is gone"):
        policy.save_pretrained(tmp_path / "saved")


def test_saving_again_replaces_the_save_and_keeps_other_files(
    tiny_folder, tiny_model, tmp_path, monkeypatch
):
    folder = tmp_path / "saved"
    with monkeypatch.context() as patch:
        patch.setattr("jaxinfer.checkpoint.safetensors_files.FILE_BYTES", 50_000)
        Decoder(tiny_folder).save_pretrained(folder)
    (folder / "optimizer").mkdir()
    (folder / "optimizer/state").write_text("mine")
    (folder / "notes.json").write_text("{}")
    policy = Decoder(folder)
    double(policy)
    (folder / "notes.json").write_text('{"step": 2}')
    policy.save_pretrained(folder)

    torch.testing.assert_close(load(folder).lm_head.weight, 2 * tiny_model.lm_head.weight)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert (folder / "optimizer/state").read_text() == "mine"
    assert (folder / "notes.json").read_text() == '{"step": 2}'
    assert list(tmp_path.iterdir()) == [folder]


def test_a_refused_or_interrupted_save_changes_nothing(copied_folder, tmp_path, monkeypatch):
    folder = tmp_path / "saved"
    policy = Decoder(copied_folder)
    policy.save_pretrained(folder)
    (folder / "notes.txt").write_text("mine")
    (folder / "model.safetensors.index.json").write_text("{}")
    double(policy)
    before = contents(tmp_path)

    with pytest.raises(ValueError, match="not an empty folder"):
        policy.save_pretrained(copied_folder)
    with pytest.raises(ValueError, match="holds a saved model, which this adapter"):
        Decoder(folder, lora={}).save_pretrained(folder)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="working directory"):
        patch.chdir(folder)
        policy.save_pretrained(".")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="not from the earlier"):
        patch.setattr("jaxinfer.checkpoint.safetensors_files.FILE_BYTES", 50_000)
        policy.save_pretrained(folder)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    rename = Path.rename
    faults = {
        "jaxinfer.checkpoint.safetensors_files.save_file": interrupt,
        "pathlib.Path.rename": lambda path, to: (interrupt if path.name == "new" else rename)(
            path, to
        ),
    }
    for name, fault in faults.items():
        for target in (folder, tmp_path / "other"):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(name, fault)
                policy.save_pretrained(target)
    assert contents(tmp_path) == before
    assert set(tmp_path.iterdir()) == {copied_folder, folder}
