"""An MTP head for a Qwen3.5 model, built from transformers' layers, which have no such head."""

import copy

import torch
from safetensors.torch import load_file, save_file

from tests.support import models


class MtpHead(torch.nn.Module):
    def __init__(self, target, settings):
        super().__init__()
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.body = models.random_model(**settings | one_layer, seed=5).model
        self.target = [target]  # In a list, its weights are not this module's.
        hidden_size = target.config.hidden_size
        self.fc = torch.nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.body.layers[0].input_layernorm)
        self.pre_fc_norm_hidden = copy.deepcopy(target.model.layers[0].input_layernorm)

    def add_to(self, folder):
        tensors = {
            f"mtp.{name.removeprefix('body.')}": tensor
            for name, tensor in self.state_dict().items()
            if "embed_tokens" not in name
        }
        path = folder / "model.safetensors"
        save_file(load_file(path) | tensors, path, {"format": "pt"})

    @torch.no_grad()
    def drafts(self, tokens, count, real_ids):
        """The likeliest tokens to follow these."""
        (target,) = self.target
        hidden = target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        following = list(tokens[1:])
        for _ in range(count):
            embedded = self.pre_fc_norm_embedding(
                target.model.embed_tokens(torch.tensor([following]))
            )
            fused = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], dim=-1))
            output = self.body(inputs_embeds=fused, use_cache=False).last_hidden_state[:, -1:]
            following.append(int(target.lm_head(output)[0, 0, :real_ids].argmax()))
            hidden = torch.cat([hidden, output], dim=1)
        return following[-count:]
