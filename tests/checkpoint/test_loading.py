import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxinfer import LLM
from tests.support import models
from tests.support.models import assert_matches, edit_json, greedy, random_prompt


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_sharded_checkpoints_of_each_dtype(make_llm, tmp_path, stored):
    model = models.random_model()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(stored)
    models.save(model, tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert make_llm(tmp_path).config.dtype == str(stored).removeprefix("torch.")
    (result,) = make_llm(tmp_path, dtype="float32").generate(random_prompt(20), greedy())
    assert_matches(model.float(), result)

    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(ValueError, match="lacks model-00002-of"):
        make_llm(tmp_path)


def test_a_stored_head_wins_over_a_stale_tied_flag(make_llm, tiny_model, copied_folder):
    edit_json(copied_folder / "config.json", tie_word_embeddings=True)
    assert_matches(tiny_model, make_llm(copied_folder).generate(random_prompt(9), greedy())[0])


def test_config_saved_by_a_windows_editor(make_llm, tiny_model, copied_folder):
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        path = copied_folder / name
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_matches(tiny_model, make_llm(copied_folder).generate("hello", greedy())[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, "OPTFor.* LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification.* not supported"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported for Llama"),
        ({"is_causal": False}, "is_causal: false is not supported"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' quantization"),
        ({"intermediate_size": 64}, r"gate_proj.* \[72, 48\].* implies \[64, 48\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 1}, "9 tensors that its config.json does not describe"),
        ({"num_key_value_heads": 4}, "4 KV heads do not divide 6"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(copied_folder, changes, message):
    edit_json(copied_folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(copied_folder)


def test_harmless_extra_tensors_are_ignored_and_others_are_not(make_llm, copied_folder):
    prefix = "model.layers.0.self_attn."
    edit_tensors(copied_folder, lambda t: t.update({prefix + "rotary_emb.inv_freq": torch.ones(8)}))
    make_llm(copied_folder)
    edit_tensors(copied_folder, lambda t: t.update({prefix + "q_proj.bias": torch.ones(96)}))
    with pytest.raises(ValueError, match=r"such as .*q_proj\.bias"):
        make_llm(copied_folder)


def test_damaged_or_foreign_files_are_refused_with_the_way_out(copied_folder):
    weights, config = copied_folder / "model.safetensors", copied_folder / "config.json"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        LLM(copied_folder)
    weights.rename(copied_folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pickled .*save_pretrained"):
        LLM(copied_folder)
    config.write_text("{")
    with pytest.raises(ValueError, match="not valid JSON"):
        LLM(copied_folder)
    config.rename(copied_folder / "adapter_config.json")
    with pytest.raises(ValueError, match=r"adapter_config\.json is not valid JSON"):
        LLM(copied_folder)
    with pytest.raises(ValueError, match=f"did you mean '{copied_folder}'"):
        LLM(f"{copied_folder}s")


def test_the_engine_runs_without_torch(tiny_folder, tiny_llm):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from jaxinfer import LLM, SamplingParams\n"
        f"llm = LLM(sys.argv[1], **{models.ENGINE})\n"
        "(result,) = llm.generate('a', SamplingParams(temperature=0, max_tokens=8))\n"
        "print(result.outputs[0].token_ids)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tiny_folder], timeout=300)
    assert [json.loads(output)] == models.samples(tiny_llm.generate("a", greedy()))
