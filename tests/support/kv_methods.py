"""The KV cache methods in float64 NumPy, as masks over one uncached pass, and transformers under
those masks."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from scipy.special import softmax

from jaxinfer.config import EngineConfig
from jaxinfer.scheduler.cut_plan import CutPlan
from tests.support import models


def round_to_fp8(array, scale=1.0):
    scaled = (torch.tensor(np.asarray(array, np.float32)) / scale).clamp(-448, 448)
    return scaled.to(torch.float8_e4m3fn).double().numpy() * scale


def own_scores(head):
    """A method of one's own, which the reference knows too."""
    return head.keys[:, head.index] + head.values[:, head.layer]


@dataclass
class Methods:
    """What one request gets from an engine's settings."""

    config: EngineConfig
    full_layers: list[int]
    prompt_length: int
    context_length: int
    scales: dict | None = None  # For each layer, of its keys and values.

    def attend(self, layer, queries, keys, values, scale, window, soft_cap=None, allowed=True):
        """The arrays are [heads, tokens, head size]."""
        queries, keys, values = (np.asarray(x, np.float64) for x in (queries, keys, values))
        if self.config.kv_cache_dtype == "fp8":
            scales = self.scales[layer] if self.scales else (1.0, 1.0)
            keys, values = map(round_to_fp8, (keys, values), scales)
        groups = queries.reshape(len(keys), -1, *queries.shape[1:])
        logits = np.einsum("hgqd,hkd->hgqk", groups, keys) * scale
        if soft_cap:
            logits = soft_cap * np.tanh(logits / soft_cap)
        distance = np.arange(keys.shape[1])[:, None] - np.arange(keys.shape[1])
        masks = (distance >= 0) & (distance < (window or np.inf))
        if not window:
            heads = zip(groups, keys, values, logits, strict=True)
            masks = np.stack([self._mask(layer, n, *arrays) for n, arrays in enumerate(heads)])
            masks = masks[:, None]
        masks = masks & np.broadcast_to(allowed, (len(queries), *distance.shape)).reshape(
            logits.shape
        )
        weights = softmax(np.where(masks, logits, -np.inf), axis=3)
        return np.einsum("hgqk,hkd->hgqd", weights, values).reshape(queries.shape)

    def _mask(self, layer, head, queries, keys, values, logits):
        mask = np.zeros(logits.shape[1:], bool)
        held = []
        for position in range(len(keys)):
            if self._is_cut_at(position):
                held = self._cut(layer, head, position, np.array(held), keys, values, logits)
            held.append(position)
            quest = self.config.sparse_decode
            is_sparse = quest and layer >= quest.dense_layers and position >= self.context_length
            seen = self._select(held, queries[:, position], keys) if is_sparse else held
            mask[position, seen] = True
        return mask

    def _is_cut_at(self, position):
        settings = self.config.kv_compression
        if not settings or position <= settings.budget:
            return False
        num_outputs = position - self.prompt_length
        is_due = settings.every and num_outputs > 0 and num_outputs % settings.every == 0
        return position == self.context_length or is_due

    def _cut(self, layer, head, position, held, keys, values, logits):
        settings = self.config.kv_compression
        window = settings.window or 0
        if settings.method == "streaming_llm":
            scores = np.float64(held)
        elif settings.kernel:
            last = np.arange(position - window, position)
            weights = softmax(
                np.where(held <= last[:, None], logits[:, last][..., held], -np.inf), 2
            )
            earlier = weights.sum(axis=(0, 1))[:-window]
            padded = np.pad(earlier, settings.kernel // 2)
            scores = np.pad(np.convolve(padded, np.ones(settings.kernel), "valid"), (0, window))
        else:
            scores = keys[held, head] + values[held, layer]
        scores[: settings.sinks or 0] = scores[len(held) - window :] = np.inf
        # A pyramid's budgets are checked against kvpress's elsewhere.
        budgets = CutPlan.from_settings(settings, len(self.full_layers)).budgets_at(position)
        budget = budgets[self.full_layers.index(layer) if settings.beta else 0]
        return sorted(held[np.argsort(-scores, kind="stable")[:budget]])

    def _select(self, held, queries, keys):
        size = self.config.block_size
        *full, own = (held[start : start + size] for start in range(0, len(held), size))

        def upper_bound(page):
            return np.maximum(queries * keys[page].min(0), queries * keys[page].max(0)).sum()

        count = self.config.sparse_decode.budget // size - 1
        return sum(sorted(full, key=upper_bound, reverse=True)[:count], own)


def _attention(module, queries, keys, values, mask, scaling, **options):
    window = options.get("sliding_window")
    arrays = queries[0], keys[0], values[0]
    methods = module.config.kv_methods[0]
    output = methods.attend(module.layer_idx, *arrays, scaling, window, options.get("softcap"))
    return torch.tensor(output).to(queries.dtype).transpose(0, 1)[None], None


transformers.AttentionInterface.register("kv_methods", _attention)


def under_methods(model, llm, result, context_tokens=None, scales=None):
    """Returns a copy of a transformers model that attends as the engine should for this result."""
    model = copy.deepcopy(model)
    model.config._attn_implementation = "kv_methods"
    caches = llm._engine.layout.spec.caches
    full_layers = [layer for layer, cache in enumerate(caches) if not getattr(cache, "window", 1)]
    length = len(result.prompt_token_ids)
    context = min(context_tokens or length, length)
    model.config.kv_methods = [Methods(llm.config, full_layers, length, context, scales)]
    return model


def assert_matches(model, llm, result, context_tokens=None, **options):
    models.assert_matches(under_methods(model, llm, result, context_tokens), result, **options)


def preempt_now_and_then(llm, monkeypatch):
    scheduler = llm._engine.replicas[0].scheduler
    schedule = scheduler.schedule
    calls = itertools.count(1)

    def preempt_and_schedule():
        if next(calls) % 17 == 0 and len(scheduler.running) > 1:
            scheduler.admission.preempt(scheduler.running[0])
        return schedule()

    monkeypatch.setattr(scheduler, "schedule", preempt_and_schedule)


def portable_model():
    """Its weights do not depend on how torch or transformers draw theirs."""
    model = models.random_model(num_hidden_layers=4)
    rng = np.random.default_rng(0)
    for _, parameter in sorted(model.named_parameters()):
        values = 0.2 * rng.standard_normal(parameter.shape) + (parameter.ndim == 1)
        parameter.data = torch.tensor(values, dtype=torch.float32)
    return model
