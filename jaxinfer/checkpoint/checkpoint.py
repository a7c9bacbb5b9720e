"""A model as the engine opens it: first its settings, and only then its weights."""

import dataclasses
import logging
from functools import partial
from itertools import chain
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.converted import (
    OWN_LAYOUT,
    format_version,
    list_converted,
    read_own_layout,
)
from jaxinfer.checkpoint.dummy import dummy_maker, dummy_sources, dummy_weights
from jaxinfer.checkpoint.hf_config import family_of
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.model_config import make_spec, read_config
from jaxinfer.checkpoint.quantized.plain import dequantized
from jaxinfer.checkpoint.quantized.rounding import ROUNDINGS, rounded, rounding_settings
from jaxinfer.checkpoint.quantized.settings import Quantization, find_settings, parse_settings
from jaxinfer.checkpoint.safetensors_files import list_tensors
from jaxinfer.checkpoint.sources import Stored, WeightSources, build_weights
from jaxinfer.checkpoint.transformers_layout import in_transformers_layout
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights
from pallas_kernels import Backend

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Checkpoint:
    def __init__(
        self, config: EngineConfig, has_bfloat16: bool = True, group_size: int | None = None
    ) -> None:
        self.files = ModelFiles(config.model, config.revision)
        self.settings = read_config(self.files, config.hf_overrides)
        self.tensor_names = family_of(self.settings).tensor_names
        self.spec = make_spec(self.settings, config.dtype, config.max_model_len)
        if config.dtype == "auto" and self.spec.dtype == "bfloat16" and not has_bfloat16:
            logger.warning("this GPU has no bfloat16, so the model runs in float16")
            self.spec = dataclasses.replace(self.spec, dtype="float16")
        self._generation = self.files.read_json("generation_config.json") or {}
        self._dummy = config.load_format == "dummy"
        self.rounding: dict[str, Any] | None = None  # settings, if it is quantized as it is read
        if config.quantization in ROUNDINGS:
            self.rounding = rounding_settings(config.quantization, self.spec, group_size)
        self.quantization = self._quantization(config.quantization)

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(chain.from_iterable(self.stop_ids_by_file.values()))

    @property
    def stop_ids_by_file(self) -> dict[str, list[int]]:
        files = {"config.json": self.settings, "generation_config.json": self._generation}
        found = {name: values.get("eos_token_id") for name, values in files.items()}
        return {k: v if isinstance(v, list) else [v] for k, v in found.items() if v is not None}

    def default_sampling(self) -> SamplingParams:
        """What generation_config.json recommends."""
        values: dict[str, Any] = {key: self._generation.get(key) for key in _SAMPLING_KEYS}
        values["max_tokens"] = self._generation.get("max_new_tokens")
        try:
            return SamplingParams(**{key: v for key, v in values.items() if v is not None})
        except ValueError as error:
            raise ValueError(f"generation_config.json: {error}; pass SamplingParams") from None

    def load(
        self, mesh: Mesh, matmul_backend: Backend = "xla", outputs_first: bool = False
    ) -> tuple[ModelSpec, Weights]:
        """The weights can show that the head is not tied after all, so the spec comes with them."""
        if self._dummy:
            return self.spec, dummy_weights(
                self.spec, self.tensor_names, self.quantization, mesh, matmul_backend, outputs_first
            )
        sources = self.sources()
        return sources.spec, sources.load(mesh, matmul_backend, outputs_first)

    def load_in_float32(self, mesh: Mesh) -> tuple[ModelSpec, Weights]:
        """On a mesh of one device, with nothing left quantized."""
        quantized: Any
        if self._dummy:
            spec = self.spec
            quantized = dummy_sources(spec, self.tensor_names, self.quantization)
            dense = dummy_maker(spec, mesh)
        else:
            sources = self.sources()
            spec = sources.spec
            quantized = sources.quantized
            exact = dataclasses.replace(sources, spec=dataclasses.replace(spec, dtype="float32"))
            dense = partial(exact.place, mesh=mesh)

        def make(name: str, tensor: Tensor) -> jax.Array:
            if name in quantized:
                return jax.device_put(dequantized(quantized[name], tensor), sharding(mesh))
            return dense(name, tensor).astype("float32")

        return spec, build_weights(spec, make)

    def sources(self) -> WeightSources:
        if format_version(self.files) == OWN_LAYOUT:
            return read_own_layout(self.tensors(), self.spec)
        return in_transformers_layout(
            self.tensors(), self.spec, self.tensor_names, self.quantization
        )

    def tensors(self) -> list[Stored]:
        if format_version(self.files):
            return list_converted(self.files)
        tensors = list_tensors(self.files.weight_files())
        if not self.rounding:
            return tensors
        # The originals are checked first, so that errors name what is in the files.
        in_transformers_layout(tensors, self.spec, self.tensor_names)
        return list(rounded(tensors, self.rounding, self.spec.dtype))

    def _quantization(self, asked: str | None) -> Quantization | None:
        name, found = self.files.name, find_settings(self.files, self.settings)
        stored = parse_settings(*found) if found else None
        if self.rounding:
            if stored or format_version(self.files):
                already = f"quantized ({stored.quant_method})" if stored else "converted"
                raise ValueError(f"{name} is already {already}; round the original to {asked}")
            return parse_settings("quantization", self.rounding)
        if asked and not stored:
            raise ValueError(
                f"quantization is {asked!r}, but {name} is not quantized; 'int4' and 'int8' round "
                "its weights as they load"
            )
        if asked and stored and not stored.is_called(asked.removesuffix("_marlin")):
            raise ValueError(
                f"quantization is {asked!r}, but {name} is {stored.quant_method}; leave it out"
            )
        return stored
