"""Adapters that PEFT makes and saves."""

import copy
import warnings

import peft
import torch
import transformers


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


def linear_modules(model):
    """Beside experts it leaves the MLPs out, since PEFT takes up_proj for the experts too."""
    has_experts = any("experts" in name for name, _ in model.named_modules())
    names = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D)
        and not (has_experts and ".mlp." in name)
    }
    return rf".*\.({'|'.join(sorted(names - {'lm_head', 'embed_out', 'kv_b_proj'}))})"
