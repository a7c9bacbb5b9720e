"""transformers' model, read from the same files. Only this module imports torch."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.model.mixers.attention import attention_layers
from jaxinfer.verify.reference import Expected
from jaxinfer.verify.sketch import sketch
from jaxinfer.verify.subject import SparseMasks
from pallas_kernels import BLOCK

_HEAD_PROJECTIONS = ("q_proj", "k_proj", "v_proj")  # the last is also the end of qkv_proj


class TransformersReference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._spec = checkpoint.spec
        has_cap = any(layer.score_cap for layer in attention_layers(self._spec))
        transformers.utils.logging.disable_progress_bar()
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.files.folder,
            config=_config(checkpoint.settings),
            dtype=torch.float32,
            attn_implementation="eager" if has_cap else "sdpa",  # sdpa has no cap
            use_safetensors=True,
            output_loading_info=True,
        )
        self._model, loading = loaded
        if loading["missing_keys"]:
            raise ValueError(f"it did not find {min(loading['missing_keys'])}")
        for module in self._model.modules():
            if hasattr(module, "quantization_scheme"):  # compressed-tensors would round the inputs
                module.quantization_enabled = False

    def __call__(self, tokens: list[int], masks: SparseMasks | None) -> Expected:
        count, model = len(tokens), self._model
        sketches, residuals, head_values = [], [], []

        def watch_layer(_: Any, __: Any, output: torch.Tensor) -> None:
            sketches.append(sketch(output[0, :count].numpy()))
            residuals.append(output[0, :count].abs().max().item())

        def watch_heads(_: Any, __: Any, output: torch.Tensor) -> None:
            head_values.append(output[0, :count].abs().max().item())

        with ExitStack() as hooks, torch.no_grad():
            if self._spec.original_rope_length:
                model(torch.tensor([tokens[:1]]))  # Only a short input resets dynamic NTK.
            for name, module in model.named_modules():
                if name.endswith(_HEAD_PROJECTIONS):
                    hooks.enter_context(module.register_forward_hook(watch_heads))
            for number, layer in enumerate(model.model.layers):
                hooks.enter_context(layer.register_forward_hook(watch_layer))
                if masks:
                    hook = partial(_narrow_mask, masks[number])
                    hooks.enter_context(
                        layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
                    )
            # Dynamic NTK follows the largest position, and our extended frequencies are those of
            # max_model_len.
            last = self._spec.max_length - 1 if self._spec.extends_rope(count) else 0
            positions = torch.tensor([[*range(count), last]])
            logits = model(
                torch.tensor([tokens + tokens[-1:]]),
                attention_mask=torch.ones_like(positions),
                position_ids=positions,
                use_cache=False,
            ).logits[0, :count]
        frequencies = [
            buffer.numpy()
            for name, buffer in model.named_buffers()
            if name.endswith("inv_freq") and "original" not in name
        ]
        largest = np.max(head_values), np.max(residuals)
        return Expected(logits.numpy(), np.stack(sketches), *largest, frequencies)


def _config(settings: dict[str, Any]) -> Any:
    if settings["model_type"] == "mistral" and settings.get("layer_types"):  # as AutoConfig does
        return transformers.MinistralConfig.from_dict(settings | {"model_type": "ministral"})
    return parse_config(settings)


def _narrow_mask(mask: np.ndarray, _: Any, arguments: Any, named: dict[str, Any]) -> Any:
    length, given, prompt = named["hidden_states"].shape[1], named["attention_mask"], mask.shape[2]
    allowed = torch.ones((1, len(mask), length, length), dtype=torch.bool)
    allowed[0, :, :prompt, :prompt] = torch.from_numpy(mask.repeat(BLOCK, axis=1)[:, :prompt])
    if given is None or given.dtype == torch.bool:
        narrowed = allowed.tril_() if given is None else allowed & given
    else:
        narrowed = torch.where(allowed, given, torch.finfo(given.dtype).min)
    return arguments, named | {"attention_mask": narrowed}
