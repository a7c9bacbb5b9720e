"""LoRA adapters against PEFT."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from jaxinfer import LLM, BeamSearchParams, LoRARequest
from jaxinfer.checkpoint.quantized.dequantize import _dequantize_matrix
from jaxinfer.checkpoint.safetensors_files import list_tensors
from tests.support import models, quantized
from tests.support.adapters import linear_modules, save_adapter
from tests.support.families import FAMILIES
from tests.support.models import assert_matches, greedy, random_prompt
from tests.support.tiers import ci_runs

TOLERANCE = 3e-3
LORA = {"enable_lora": True, "max_loras": 4}
ATTENTION = ["q_proj", "v_proj"]
KINDS = {
    "plain": {},
    "queries and values": {"target_modules": ATTENTION, "layers_to_transform": [1]},
    "rslora": {"use_rslora": True, "r": 16, "lora_alpha": 2},
    "patterns": {
        "rank_pattern": {"layers.1.self_attn.k_proj": 1, "k_proj": 7, r"(up|down)_proj": 2},
        "alpha_pattern": {"^model.layers.0.mlp.gate_proj": 20, "proj": 99, "v_proj": 1},
    },
    "dora": {"use_dora": True, "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"]},
    "bias": {"lora_bias": True},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "dora on both": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "saved modules": {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]},
}


def save_all(model, folder, kinds):
    """Returns pairs of a request and PEFT's model, with the base model last."""
    return [
        (LoRARequest(name, seed, folder / name), save_adapter(model, folder / name, seed, **config))
        for seed, (name, config) in enumerate(kinds.items(), start=1)
    ] + [(None, model)]


def assert_each_matches(llm, adapters, **settings):
    """All share one prompt and one batch, so a page that two of them shared would show."""
    requests = [request for request, _ in adapters]
    prompts = [list(range(20, 31))] * len(adapters)
    params = greedy(4, **{"prompt_logprobs": 1} | settings)
    results = llm.generate(prompts, params, lora_request=requests)
    for (request, reference), result in zip(adapters, results, strict=True):
        print(request)
        assert_matches(reference, result, TOLERANCE, is_greedy=False)
    assert len({result.outputs[0].cumulative_logprob for result in results}) == len(results)
    return results


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return save_all(tiny_model, tmp_path_factory.mktemp("adapters"), KINDS)


@pytest.fixture(scope="module")
def llm(make_llm):
    return make_llm(**LORA, max_loras_with_embeddings=2)


@pytest.mark.quick
def test_every_kind_matches_peft_in_one_call_and_shares_no_page(llm, adapters):
    llm.reset_prefix_cache()
    first = assert_each_matches(llm, adapters, prompt_logprobs=None)
    assert [result.num_cached_tokens for result in first] == [0] * len(adapters)
    again = assert_each_matches(llm, adapters[::-1], prompt_logprobs=None, n=2)
    assert [result.num_cached_tokens for result in again] == [8] * len(adapters)
    assert_each_matches(llm, adapters)


def test_adapters_share_steps_and_are_swapped_without_compiling(llm, adapters, monkeypatch):
    extras = llm._engine.runners[0].extras
    steps = []
    of_rows = extras._of_rows
    monkeypatch.setattr(extras, "_of_rows", lambda own: steps.append(of_rows(own)) or of_rows(own))
    assert_each_matches(llm, [*adapters[:3], adapters[-1]])
    assert max(len(set(rows)) for rows in steps) == 4
    assert_each_matches(llm, adapters[:4])
    compilations = llm.stats().compilations
    for chosen in (adapters[3:7], adapters[:4], adapters[2:6]):
        assert_each_matches(llm, chosen)
    assert llm.stats().compilations == compilations


def test_the_base_model_alone_runs_no_program_with_adapters(make_llm, tiny_model):
    llm = make_llm(**LORA)
    assert_matches(tiny_model, *llm.generate(random_prompt(5), greedy(2)))
    programs = llm._engine.runners[0].compiler._programs
    executables = [piece for own in programs if own.compiled for piece in own.compiled.pieces]
    assert executables
    assert not any("lora" in executable.as_text() for executable in executables)


def test_prompts_that_take_turns_among_many_adapters_still_fill_the_batch(llm, adapters):
    requests = [request for request, _ in adapters[:6]] * 4
    stream = llm.stream([random_prompt(2)] * len(requests), greedy(5), lora_request=requests)
    first_four = {next(stream).request_id for _ in range(4)}
    stream.close()
    assert first_four == {"0", "6", "12", "18"}


def test_a_paused_stream_gives_up_its_adapters_slot(make_llm, adapters):
    llm = make_llm(enable_lora=True)
    (first, first_model), (second, second_model) = adapters[:2]
    stream = llm.stream(random_prompt(5), greedy(60), lora_request=first)
    tokens = next(stream).outputs[0].token_ids
    assert_matches(second_model, *llm.generate(random_prompt(5), greedy(3), lora_request=second))
    tokens += [token for delta in stream for token in delta.outputs[0].token_ids]
    (whole,) = llm.generate(random_prompt(5), greedy(60), lora_request=first)
    assert tokens == whole.outputs[0].token_ids
    assert_matches(first_model, whole, TOLERANCE)


def test_a_folder_that_is_saved_again_is_read_again(llm, tiny_model, tmp_path):
    request = LoRARequest("same name", 1, tmp_path)
    for seed in (101, 102):
        reference = save_adapter(tiny_model, tmp_path, seed)
        (result,) = llm.generate(random_prompt(11), greedy(3), lora_request=request)
        assert_matches(reference, result, TOLERANCE)
        assert result.num_cached_tokens == 0


def test_beam_search_and_chat_take_an_adapter(llm, adapters):
    request, reference = adapters[0]
    (searched,) = llm.beam_search(random_prompt(5), BeamSearchParams(2, 3), lora_request=request)
    beam = searched.sequences[0]
    logprobs = models.reference_logprobs(reference, beam.tokens[:-1])[4:]
    expected = logprobs[np.arange(len(logprobs)), beam.tokens[5:]].sum()
    assert beam.cum_logprob == pytest.approx(expected, abs=TOLERANCE)
    messages = [{"role": "user", "content": "Hi"}]
    assert_matches(reference, *llm.chat(messages, greedy(2), lora_request=request), TOLERANCE)


def test_an_adapters_folder_loads_its_base_and_can_be_replaced(tiny_folder, adapters, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    reference = save_adapter(base, tmp_path, r=24)
    llm = LLM(tmp_path, **models.ENGINE)
    assert (llm.config.model, llm.config.max_lora_rank) == (str(tmp_path), 24)
    assert_matches(reference, *llm.generate(random_prompt(9), greedy(3)), TOLERANCE)
    compilations = llm.stats().compilations
    request, other = adapters[0]
    llm.update_weights(request.lora_path)
    assert_matches(other, *llm.generate(random_prompt(9), greedy(3)), TOLERANCE)
    assert llm.stats().compilations == compilations

    models.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/gone/model")
    with pytest.raises(ValueError, match=r"its base is not found.*/gone/model"):
        LLM(tmp_path)


TIED = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "adapted and tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
}


def test_tied_and_scaled_embeddings_match_peft_on_four_devices(make_llm, tmp_path):
    model = models.random_model(**FAMILIES["gemma 2"] | {"vocab_size": 322})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    kinds = TIED | {name: KINDS[name] for name in ("patterns", "dora", "bias")}
    llm = make_llm(models.save(model, tmp_path / "base"), **LORA, tensor_parallel_size=4)
    assert_each_matches(llm, save_all(model, tmp_path, kinds))


@pytest.mark.parametrize(
    "name", ci_runs(["gptq-4bit-act-order"], ["gptq-4bit-act-order", "gptq-4bit-v2-head", "awq"])
)
def test_adapters_match_peft_on_a_quantized_base(name, make_llm, tmp_path):
    """Act-order permutes the MLP's units, and DoRA's norms need the dequantized weights."""
    folder = quantized.DATA / name
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    state = {t.name: t.read() for t in list_tensors([folder / "model.safetensors"])}
    for module, matrix in quantized.matrices(folder).items():
        state[f"{module}.weight"] = _dequantize_matrix(matrix).T
    for key, parameter in model.named_parameters():
        parameter.data = torch.tensor(
            np.float32(state.get(key, state.get(key.removeprefix("model."))))
        )
    kinds = {"dora": {"use_dora": True}, "head": KINDS["head"], "bias": KINDS["bias"]}
    llm = make_llm(folder, **LORA, dtype="float32", tensor_parallel_size=2)
    assert_each_matches(llm, save_all(model, tmp_path, kinds))


@pytest.mark.slow
@pytest.mark.parametrize("family", ci_runs(["gpt-2", "qwen 3.5"], FAMILIES))
def test_each_familys_linear_layers_can_be_adapted(family, make_llm, tmp_path):
    model = models.random_model(**FAMILIES[family])
    kinds = {"dora": {"use_dora": True, "target_modules": linear_modules(model)}}
    llm = make_llm(models.save(model, tmp_path / "base"), **LORA, tensor_parallel_size=2)
    assert_each_matches(llm, save_all(model, tmp_path, kinds))


def rewrite(source, folder, config=None, tensors=None):
    shutil.copytree(source, folder)
    models.edit_json(folder / "adapter_config.json", **config or {})
    path = folder / "adapter_model.safetensors"
    changed = load_file(path) | (tensors or {})
    save_file({name: array for name, array in changed.items() if array is not None}, path)
    return LoRARequest("bad", 1, folder)


LAYER = "base_model.model.model.layers.0"
A = f"{LAYER}.self_attn.q_proj.lora_A.weight"
B = f"{LAYER}.self_attn.q_proj.lora_B.weight"
REFUSED = {
    "peft_type is 'IA3'": ({"peft_type": "IA3"}, {}),
    "bias 'all'": ({"bias": "all"}, {}),
    "init_lora_weights 'pissa'": ({"init_lora_weights": "pissa"}, {}),
    "alora_invocation_tokens is not": ({"alora_invocation_tokens": [5]}, {}),
    "layer_replication is not": ({"layer_replication": [[0, 1]]}, {}),
    "target_parameters is not": ({"target_parameters": ["experts.down_proj"]}, {}),
    "of_a_later_version is not": ({"of_a_later_version": True}, {}),
    "gives it the rank 5": ({"r": 5}, {}),
    "rank_pattern.*regular expression": ({"rank_pattern": {"(": 4}}, {}),
    "lacks a magnitude": ({"use_dora": True}, {}),
    "q_proj lacks its lora_B": ({}, {B: None}),
    "is empty": ({}, {A: np.zeros(0, "f")}),
    "holds NaN": ({}, {A: np.full((4, 48), np.nan, "f")}),
    "not finite in float32": ({"lora_alpha": 1e30}, {B: np.full((96, 4), 1e30, "f")}),
    "another base": ({}, {A: np.ones((4, 50), "f")}),
    "rank 17, and max_lora_rank is 16": (
        {"rank_pattern": {"layers.0.self_attn.q_proj": 17}},
        {A: np.ones((17, 48), "f"), B: np.ones((96, 17), "f")},
    ),
    "adapts layers.9.self_attn.q_proj": (
        {},
        {A.replace("0", "9"): np.ones((4, 48), "f"), B.replace("0", "9"): np.ones((96, 4), "f")},
    ),
    "replaces norm": ({}, {"base_model.model.model.norm.weight": np.ones(48, "f")}),
    "adds tokens": ({}, {"base_model.model.lm_head.weight": np.ones((330, 48), "f")}),
    "the tensor .*lora_E is not": ({}, {f"{LAYER}.mlp.up_proj.lora_E": np.ones(4, "f")}),
}  # fmt: skip


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused_by_name(message, llm, adapters, tmp_path):
    request = rewrite(adapters[0][0].lora_path, tmp_path / "bad", *REFUSED[message])
    with pytest.raises(ValueError, match=f"input 1: adapter 'bad': .*{message}"):
        llm.generate(["a", "b"], lora_request=[None, request])


def test_mistakes_in_the_call_are_named(llm, tiny_llm, tiny_folder, adapters):
    request = adapters[0][0]
    with pytest.raises(ValueError, match="enable_lora=True"):
        tiny_llm.generate("a", lora_request=request)
    with pytest.raises(ValueError, match="1 lora_requests for 2 prompts"):
        llm.generate(["a", "b"], lora_request=[request])
    with pytest.raises(ValueError, match="should be a LoRARequest"):
        llm.generate("a", lora_request=request.lora_path)
    with pytest.raises(ValueError, match=r"there is no adapter_config\.json"):
        llm.generate("a", lora_request=LoRARequest("base", 1, tiny_folder))


def test_dora_is_refused_once_its_base_weights_are_updated(make_llm, adapters):
    llm = make_llm(**LORA)
    dora = next(request for request, _ in adapters if request.lora_name == "dora")
    llm.generate("a", greedy(1), lora_request=dora)
    llm.update_weights({"model.layers.0.mlp.down_proj.weight": np.ones((48, 72), "f")})
    with pytest.raises(ValueError, match="weights from update_weights"):
        llm.generate("a", greedy(1), lora_request=dora)
