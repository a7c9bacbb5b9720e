"""The preferred reference, which is transformers' model. Only this module imports torch."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.verify.memory import needs_eager_attention
from jaxinfer.verify.reference import ReferenceOutput, SparseMasks
from jaxinfer.verify.sketch import sketch
from pallas_kernels import BLOCK

# These are the ends of modules' names, so "v_proj" also matches "qkv_proj".
_HEAD_PROJECTIONS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "q_b_proj",
    "kv_b_proj",
    "c_attn",
    "query_key_value",
)

# It loads the text model alone, whose tensors a multimodal checkpoint has under other names.
_OUT_OF_WRAPPER = {
    r"^model\.language_model\.": "model.",
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}


class TransformersReference:
    """Loads the checkpoint's files with transformers, and reads its layers through hooks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._spec = checkpoint.spec
        transformers.utils.logging.disable_progress_bar()
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.files.folder,
            config=_config(checkpoint.hf_config),
            dtype=torch.float32,
            attn_implementation="eager" if needs_eager_attention(self._spec) else "sdpa",
            key_mapping=_OUT_OF_WRAPPER,
            use_safetensors=True,
            output_loading_info=True,
        )
        self._model, loading = loaded
        if loading["missing_keys"]:
            raise ValueError(f"it did not find {min(loading['missing_keys'])}")
        # Given a method that it does not know, such as ModelOpt, it takes the codes for weights.
        if scales := [key for key in loading["unexpected_keys"] if key.endswith(".weight_scale")]:
            raise ValueError(f"it did not apply {min(scales)}")
        for module in self._model.modules():
            # compressed-tensors would quantize the activations too, which the engine never does.
            if hasattr(module, "quantization_scheme"):
                module.quantization_enabled = False

    def __call__(self, token_ids: list[int], masks: SparseMasks | None) -> ReferenceOutput:
        model = self._model
        num_tokens = len(token_ids)
        sketches = []
        residuals = []
        head_values = []

        def record_layer(_: Any, __: Any, output: torch.Tensor) -> None:
            sketches.append(sketch(output[0, :num_tokens].numpy()))
            residuals.append(output[0, :num_tokens].abs().max().item())

        def record_heads(_: Any, __: Any, output: torch.Tensor) -> None:
            head_values.append(output[0, :num_tokens].abs().max().item())

        with ExitStack() as hooks, torch.no_grad():
            if self._spec.original_rope_length:
                model(torch.tensor([token_ids[:1]]))  # Only a short input resets dynamic NTK.
            for name, module in model.named_modules():
                if name.endswith(_HEAD_PROJECTIONS):
                    hooks.enter_context(module.register_forward_hook(record_heads))
            for number, layer in enumerate(_child(model.base_model, "layers", "h")):
                hooks.enter_context(layer.register_forward_hook(record_layer))
                if masks:
                    hook = partial(_narrow_mask, masks[number])
                    attention = _child(layer, "self_attn", "attention", "attn")
                    hooks.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
            # Dynamic NTK follows the largest position, while the engine's extended frequencies are
            # those of max_model_len. An extra token at that position makes the two agree.
            last = self._spec.max_length - 1 if self._spec.extends_rope(num_tokens) else 0
            positions = torch.tensor([[*range(num_tokens), last]])
            logits = model(
                torch.tensor([token_ids + token_ids[-1:]]),
                attention_mask=torch.ones_like(positions),
                position_ids=positions,
                use_cache=False,
            ).logits[0, :num_tokens]
        frequencies = [
            buffer.numpy()
            for name, buffer in model.named_buffers()
            if name.endswith("inv_freq") and "original" not in name
        ]
        return ReferenceOutput(
            logits.numpy(), np.stack(sketches), np.max(head_values), np.max(residuals), frequencies
        )


def _child(module: Any, *names: str) -> Any:
    """Older families have other names for the same parts."""
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _config(settings: dict[str, Any]) -> Any:
    # AutoConfig makes the same exception.
    if settings["model_type"] == "mistral" and settings.get("layer_types"):
        return transformers.MinistralConfig.from_dict(settings | {"model_type": "ministral"})
    config = parse_config(settings)
    # A family of the user's own may borrow another's config class, and would be run as that one.
    if type(config).model_type != settings["model_type"]:
        raise ValueError(f"it has no model of the type {settings['model_type']!r}")
    return config


def _narrow_mask(sparse_mask: np.ndarray, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that hides from an attention layer the keys that the engine skipped."""
    num_heads, _, prompt_length = sparse_mask.shape
    length = (args[0] if args else kwargs["hidden_states"]).shape[1]
    allowed = torch.ones((1, num_heads, length, length), dtype=torch.bool)
    by_query = sparse_mask.repeat(BLOCK, axis=1)[:, :prompt_length]
    allowed[0, :, :prompt_length, :prompt_length] = torch.from_numpy(by_query)

    given = kwargs["attention_mask"]
    if given is None:
        narrowed = allowed.tril_()
    elif given.dtype == torch.bool:
        narrowed = allowed & given
    else:
        narrowed = torch.where(allowed, given, torch.finfo(given.dtype).min)
    return args, kwargs | {"attention_mask": narrowed}
