"""Adapters that PEFT makes and saves."""

import copy
import warnings

import peft
import torch


def save_adapter(model, folder, seed=0, **lora_config):
    """Returns PEFT's model, on a copy of the base. All that it would train is made random."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | lora_config
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()
