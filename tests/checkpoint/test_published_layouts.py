"""Checkpoints as their makers publish them: in wrappers, quantized, or with tensors to spare."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.verify.transformers_reference import TransformersReference
from tests.support import models
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, edit_json, greedy, random_prompt
from tests.support.tiers import ci_runs

PIXTRAL = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
GEMMA_VISION = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_key_value_heads": 1}
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 1}
WRAPPERS = {
    "mistral": ("mistral3", PIXTRAL | ONE_LAYER),
    "ministral 3": ("mistral3", PIXTRAL | ONE_LAYER),
    "qwen 3.5": ("qwen3_5", QWEN_VISION),
    "qwen 3.5 moe": ("qwen3_5_moe", QWEN_VISION),
    "gemma 4 with shared kv": ("gemma4", GEMMA_VISION | ONE_LAYER),
    "gemma 4 unified": ("gemma4_unified", {"mm_embed_dim": 8}),
}


@pytest.fixture
def check(make_llm):
    def run(model, folder, **settings):
        llm = make_llm(folder, max_num_seqs=2, dtype="float32", **settings)
        (result,) = llm.generate(random_prompt(14), greedy(1, prompt_logprobs=3))
        assert_matches(model, result, 3e-3)

    return run


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, path, {"format": "pt"})


@pytest.mark.parametrize(
    "family", ci_runs(["ministral 3", "qwen 3.5", "gemma 4 with shared kv"], WRAPPERS)
)
@pytest.mark.slow
def test_a_text_model_inside_a_multimodal_one(check, tmp_path, family):
    text_model = models.random_model(**FAMILIES[family])
    model_type, vision = WRAPPERS[family]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_model.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text_model.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    folder = models.save(model, tmp_path / "model")
    assert json.loads((folder / "config.json").read_text())["model_type"] == model_type
    check(text_model, folder)
    reference = TransformersReference(Checkpoint(EngineConfig(model=folder)))
    tokens = random_prompt(9)["prompt_token_ids"]
    expected = text_model(torch.tensor([tokens])).logits[0].detach()
    torch.testing.assert_close(
        torch.tensor(reference(tokens, None).logits), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("family", "spare", "unknown"),
    [
        ("gpt-2", "h.0.attn.bias", "h.0.attn.other"),
        ("pythia", "gpt_neox.layers.0.attention.masked_bias", "gpt_neox.layers.0.mlp.bias"),
        ("qwen 3 next", "mtp.fc.weight", "model.fc.weight"),
        ("deepseek v3", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("glm 4.5", "model.layers.2.enorm.weight", "model.layers.1.enorm.weight"),
        (
            "gemma 4 with shared kv",
            "model.layers.2.self_attn.k_proj.weight",
            "model.layers.2.self_attn.x_proj.weight",
        ),
    ],
)
def test_only_the_tensors_that_are_known_to_be_spare_are_skipped(tmp_path, family, spare, unknown):
    folder = models.save(models.random_model(**FAMILIES[family]), tmp_path)
    edit_tensors(folder, lambda tensors: tensors | {spare: torch.ones(2), unknown: torch.ones(2)})
    with pytest.raises(ValueError, match=f"has 1 tensors .* such as {unknown}"):
        Checkpoint(EngineConfig(model=folder)).sources()


@pytest.mark.parametrize("converted", ci_runs([False], [False, True]))
@pytest.mark.slow
def test_gpt_oss_with_mxfp4_experts(check, jaxinfer, tmp_path, converted):
    """As in the published models, no width is a multiple of 128."""
    model = models.random_model(
        **FAMILIES["gpt-oss"] | {"hidden_size": 96, "intermediate_size": 160}
    )
    packed = {}
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            experts, inputs, outputs = stack.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    folder = models.save(model, tmp_path / "model")
    edit_tensors(folder, lambda tensors: {k: x for k, x in tensors.items() if x.ndim < 3} | packed)
    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": left_out}
    edit_json(folder / "config.json", quantization_config=quantization, dtype=...)
    assert Checkpoint(EngineConfig(model=folder)).spec.dtype == "bfloat16"
    if not converted:
        check(model, folder, tensor_parallel_size=2)
        return
    assert jaxinfer("convert", folder, "out", "--dtype", "float32")[0] == 0
    check(model, tmp_path / "out", tensor_parallel_size=4, enable_expert_parallel=True)


@pytest.mark.parametrize(
    "family", ci_runs(["deepseek v3"], ["deepseek v3", "qwen 3.5 moe", "qwen 3 next", "glm 4.5"])
)
@pytest.mark.slow
def test_fp8_in_blocks_that_straddle_heads(check, tmp_path, family):
    folder = models.save(models.random_model(**FAMILIES[family]), tmp_path / "fp8")
    plain = models.save(models.random_model(**FAMILIES[family]), tmp_path / "plain")
    quantized, dequantized = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(
            ("_proj.weight", "_mqa.weight", "_qkv.weight", "_z.weight", "_qkvz.weight")
        ):
            scales = 0.01 + 0.01 * torch.rand([-(-size // 16) for size in weight.shape])
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[
                : len(weight), : weight.shape[1]
            ]
            codes = (weight / spread).to(torch.float8_e4m3fn)
            quantized |= {name: codes, f"{name}_scale_inv": scales}
            dequantized[name] = codes.float() * spread
    edit_tensors(folder, lambda tensors: tensors | quantized)
    edit_tensors(plain, lambda tensors: tensors | dequantized)
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"}
    edit_json(folder / "config.json", quantization_config=quantization)
    check(transformers.AutoModelForCausalLM.from_pretrained(plain), folder, tensor_parallel_size=2)
