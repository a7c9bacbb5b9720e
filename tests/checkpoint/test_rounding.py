"""`convert --quantize` and `quantization="int4"`, against transformers with compressed-tensors."""

import pytest
import torch
import transformers

from jaxinfer.checkpoint import safetensors_files
from tests.support import models
from tests.support.models import greedy, random_prompt

SIZES = {"hidden_size": 64, "intermediate_size": 160}


@pytest.mark.parametrize(("rounding", "levels"), [("int4", 15), ("int8", 254)])
def test_transformers_reads_what_convert_writes(
    jaxinfer, make_llm, tmp_path, monkeypatch, rounding, levels
):
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 100_000)
    original = models.random_model("qwen2", tie_word_embeddings=True, **SIZES)
    original.model.layers[0].mlp.up_proj.weight.data[3] = 0
    source = models.save(original, tmp_path / "source")
    assert jaxinfer("convert", source, "out", "--quantize", rounding)[0] == 0
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").eval()
    prompt, params = random_prompt(12), greedy(3, prompt_logprobs=3)
    (result,) = make_llm(tmp_path / "out").generate(prompt, params)
    models.assert_matches(theirs, result)
    assert make_llm(source, quantization=rounding).generate(prompt, params) == [result]

    # Nearest: no weight moves by more than half a step.
    before, after = (m.model.layers[0].mlp.up_proj.weight.view(-1, 32) for m in (original, theirs))
    steps = 2 * before.abs().amax(1, keepdim=True) / levels
    assert not torch.equal(before, after)
    assert ((before - after).abs() <= 0.501 * steps).all()


@pytest.mark.parametrize(
    "family", ["mixtral", pytest.param("qwen3_moe", marks=pytest.mark.exhaustive)]
)
def test_experts_are_rounded_and_their_router_is_not(jaxinfer, make_llm, tmp_path, family):
    sizes = SIZES | {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    source = models.save(models.random_model(family, num_hidden_layers=1, **sizes), tmp_path / "in")
    assert jaxinfer("convert", source, "out", "--quantize", "int4")[0] == 0
    llm = make_llm(tmp_path / "out")
    block = llm._engine.runners[0].weights.layers[0].feed_forward
    assert block.router.weight.shape == (3, 64)  # outputs first, on a CPU
    assert block.down.weight.parts[0].matrices.words.shape[0] == 3
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").eval()
    models.assert_matches(theirs, llm.generate(random_prompt(6), greedy(1, prompt_logprobs=3))[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantize", "int4", "--group-size", "32"], "does not divide a layer's 48 inputs"),
        (["--group-size", "8"], "needs --quantize"),
        (["--quantize", "int3"], "int3"),
    ],
)
def test_bad_options_write_nothing(jaxinfer, tiny_folder, tmp_path, options, message):
    status, _, errors = jaxinfer("convert", tiny_folder, "out", *options)
    assert status != 0
    assert message in errors
    assert not (tmp_path / "out").exists()
