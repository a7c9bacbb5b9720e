"""Tiny random models whose outputs are sensitive to mistakes in dequantisation."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

VOCAB = 96
SIZES = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {
    "num_hidden_layers": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


def random_model(folder: Path, family: str, dtype: torch.dtype, **settings: Any) -> PreTrainedModel:
    """Saves a model in `folder` and returns it."""
    config = AutoConfig.for_model(family, **(SIZES | settings))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            values = 0.2 * torch.randn(parameter.shape)
        elif "norm" in name:
            values = 0.6 + 0.8 * torch.rand(parameter.shape)
        elif "embed_tokens" in name:
            values = torch.randn(parameter.shape)
        else:
            values = _uneven_matrix(parameter.shape)
        parameter.data.copy_(values)
    model.save_pretrained(folder)
    return model.eval()


def _uneven_matrix(shape: torch.Size) -> torch.Tensor:
    """Varies by row, column and run of 32 inputs, so that groups differ in scale and zero point."""
    *rows, inputs = shape
    runs = (*rows, inputs // 32, 1)
    values = torch.randn(*rows, inputs // 32, 32) + 0.4 * torch.randn(runs)
    values = (values * _spread(*runs)).reshape(shape) * _spread(*rows, 1) * _spread(inputs)
    return 0.1 * values / values.std()


def _spread(*shape: int) -> torch.Tensor:
    return 2 ** (1.5 * torch.rand(shape))


def random_tokens(*shape: int, seed: int) -> torch.Tensor:
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def linears(model: PreTrainedModel) -> dict[str, torch.nn.Linear]:
    """Every linear layer but the output head."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }
