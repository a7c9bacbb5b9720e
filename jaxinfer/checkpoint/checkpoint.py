"""A model as the engine opens it: first its settings, and only then its weights."""

import dataclasses
import logging
from typing import Any

from jax.sharding import Mesh

from jaxinfer.checkpoint.converted import is_converted, read_converted
from jaxinfer.checkpoint.dummy import dummy_weights
from jaxinfer.checkpoint.model_config import make_spec, read_config
from jaxinfer.checkpoint.safetensors_files import list_tensors
from jaxinfer.checkpoint.sources import WeightSources
from jaxinfer.checkpoint.transformers_layout import in_transformers_layout
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Weights
from jaxinfer.model_files import ModelFiles

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Checkpoint:
    def __init__(self, config: EngineConfig, has_bfloat16: bool = True) -> None:
        self.files = ModelFiles(config.model, config.revision)
        self.settings = read_config(self.files, config.hf_overrides)
        self.spec = make_spec(self.settings, config.dtype, config.max_model_len)
        if config.dtype == "auto" and self.spec.dtype == "bfloat16" and not has_bfloat16:
            logger.warning("this GPU has no bfloat16, so the model runs in float16")
            self.spec = dataclasses.replace(self.spec, dtype="float16")
        self._generation = self.files.read_json("generation_config.json") or {}
        self._dummy = config.load_format == "dummy"

    @property
    def stop_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for source in (self.settings, self._generation):
            value = source.get("eos_token_id")
            ids.update(value if isinstance(value, list) else [value] if value is not None else [])
        return frozenset(ids)

    def default_sampling(self) -> SamplingParams:
        """What generation_config.json recommends."""
        values: dict[str, Any] = {key: self._generation.get(key) for key in _SAMPLING_KEYS}
        values["max_tokens"] = self._generation.get("max_new_tokens")
        try:
            return SamplingParams(**{key: v for key, v in values.items() if v is not None})
        except ValueError as error:
            raise ValueError(f"generation_config.json: {error}; pass SamplingParams") from None

    def load(self, mesh: Mesh) -> tuple[ModelSpec, Weights]:
        """The weights can show that the head is not tied after all, so the spec comes with them."""
        if self._dummy:
            return self.spec, dummy_weights(self.spec, mesh)
        sources = self.sources()
        return sources.spec, sources.load(mesh)

    def sources(self) -> WeightSources:
        if is_converted(self.files):
            return read_converted(self.files, self.spec)
        return in_transformers_layout(list_tensors(self.files.weight_files()), self.spec)
