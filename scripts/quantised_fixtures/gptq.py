"""GPTQ checkpoints, written by GPTQModel or auto-round, and all read back by GPTQModel."""

from pathlib import Path
from typing import Any

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import FORMAT
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from .models import EXPERTS, VOCAB, random_model, random_tokens
from .reference import Quantised, modules_with


def act_order(scratch: Path) -> Quantised:
    random_model(scratch, "llama", torch.float16)
    return _quantise(scratch)


def v2_head(scratch: Path) -> Quantised:
    random_model(scratch, "llama", torch.float16)
    return _quantise(scratch, format=FORMAT.GPTQ_V2, sym=False, lm_head=True)


def one_group(scratch: Path) -> Quantised:
    random_model(scratch, "llama", torch.float16)
    return _quantise(scratch, bits=8, group_size=-1, sym=False, desc_act=False)


def mixed(scratch: Path) -> Quantised:
    random_model(scratch, "llama", torch.float16)
    dynamic = {
        r"+:.*\.v_proj$": {"bits": 8, "group_size": 64},
        r"-:model\.layers\.1\.mlp\.up_proj$": {},
    }
    return _quantise(scratch, dynamic=dynamic)


def experts(scratch: Path) -> Quantised:
    random_model(scratch, "qwen3_moe", torch.float16, **EXPERTS)
    return _quantise(scratch)


def auto_round(scratch: Path) -> Quantised:
    from auto_round import AutoRound  # slow to import, and only this fixture needs it

    original = scratch / "original"
    random_model(original, "qwen2", torch.float16)
    _save_tokenizer(original)
    quantiser = AutoRound(
        str(original),
        bits=4,
        group_size=64,
        sym=True,
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
    )
    quantiser.quantize_and_save(str(scratch / "quantised"), format="auto_gptq")
    (config,) = (scratch / "quantised").rglob("config.json")
    saved = config.parent
    assert all((t["scales"] < 0).any() for t in modules_with(saved, "scales").values())
    return Quantised(original, saved, _dequantise(saved), tolerance=0.2)


def _quantise(original: Path, **overrides: Any) -> Quantised:
    settings = {"bits": 4, "group_size": 32, "sym": True, "desc_act": True} | overrides
    # Group-aware ordering would leave g_idx sorted.
    config = QuantizeConfig(**settings, act_group_aware=False, offload_to_disk=False, device="cpu")
    _save_tokenizer(original)
    model = GPTQModel.load(str(original), config, dtype=torch.float16)
    calibration = [
        {"input_ids": row.tolist(), "attention_mask": [1] * len(row)}
        for row in random_tokens(8, 128, seed=2)
    ]
    model.quantize(calibration, backend=BACKEND.TORCH)
    saved = original / "quantised"
    model.save(str(saved))

    for name, tensors in modules_with(saved, "g_idx").items():
        g_idx = tensors["g_idx"]
        # GPTQModel gives the head settings of its own: 8 bits, symmetric, in order.
        if settings["desc_act"] and name != "lm_head" and g_idx.max() > 0:
            assert (g_idx.diff() < 0).any(), f"{name} has a sorted g_idx"
    # GPTQ gives up accuracy in the weights for accuracy in the outputs.
    tolerance = 0.25 if settings["bits"] == 4 else 0.02
    return Quantised(original, saved, _dequantise(saved), tolerance)


def _save_tokenizer(folder: Path) -> None:
    """Both libraries insist on a tokenizer, though neither is given any text."""
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCAB))]
    tokenizer = Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def _dequantise(folder: Path) -> dict[str, torch.Tensor]:
    model = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    saved = modules_with(folder, "qweight")
    weights = {}
    for name, module in model.model.named_modules():
        if isinstance(module, TorchLinear):
            module.scales = module.scales.float()
            assert torch.equal(module.scales, saved[name]["scales"].float()), name
            weights[name] = module.dequantize_weight().T
    return weights
