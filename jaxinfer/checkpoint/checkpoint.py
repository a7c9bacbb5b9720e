"""The entry point for opening a model."""

import dataclasses
import logging
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.cache_options import with_cache_options
from jaxinfer.checkpoint.converted import (
    METADATA_FILE,
    NATIVE_LAYOUT,
    format_version,
    list_converted,
    read_native_layout,
)
from jaxinfer.checkpoint.dummy import dummy_maker, dummy_sources, dummy_weights
from jaxinfer.checkpoint.hf_config import family_of
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.checkpoint.layer_hook import with_layer_hook
from jaxinfer.checkpoint.model_config import make_spec, read_config
from jaxinfer.checkpoint.own_family import import_family
from jaxinfer.checkpoint.quantized.dequantize import dequantize
from jaxinfer.checkpoint.quantized.kv_scales import is_for_fp8, with_stored_scales
from jaxinfer.checkpoint.quantized.methods import Quantization
from jaxinfer.checkpoint.quantized.round_to_nearest import (
    ROUNDING_BITS,
    quantize_tensors,
    rounding_settings,
)
from jaxinfer.checkpoint.quantized.settings import find_settings, parse_settings
from jaxinfer.checkpoint.safetensors_files import list_tensors
from jaxinfer.checkpoint.sources import StoredTensor, WeightSources, build_weights
from jaxinfer.checkpoint.transformers_layout import in_transformers_layout
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.model.sharding import sharding
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor, Weights
from jaxinfer.utils.file_stamps import FileStamp
from jaxinfer.utils.text_files import read_json

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class CheckpointChanged(ValueError):
    """Its weights are no longer those that were loaded from it."""


class Checkpoint:
    """A model's files and spec. No weight is downloaded or read until it is asked for.

    Bad settings are therefore refused before the slow part of loading.
    """

    def __init__(
        self, config: EngineConfig, has_bfloat16: bool = True, group_size: int | None = None
    ) -> None:
        if config.family:
            import_family(config.family)
        self.files = ModelFiles(config.model, config.revision, config.download_dir)
        self.hf_config = read_config(self.files, config.hf_overrides)  # The content of config.json.
        self.family = family_of(self.hf_config)
        self.spec = make_spec(self.hf_config, config.dtype, config.max_model_len)
        if config.dtype == "auto" and self.spec.dtype == "bfloat16" and not has_bfloat16:
            logger.warning("this GPU has no bfloat16, so the model runs in float16")
            self.spec = dataclasses.replace(self.spec, dtype="float16")
        if config.enable_expert_parallel:
            self.spec = dataclasses.replace(self.spec, expert_parallel=True)
        if config.layer_hook:
            self.spec = with_layer_hook(self.spec, config.layer_hook)
        self.spec = with_cache_options(self.spec, config)
        self._has_fp8_cache = config.kv_cache_dtype == "fp8"
        self._generation_config = self.files.read_json("generation_config.json") or {}
        self._recommended = _recommended_sampling(config, self._generation_config)
        self._stamps: dict[Path, FileStamp] = {}  # Of the files that the weights were read from.
        self.is_dummy = config.load_format == "dummy"
        # This is a `quantization_config` if dense weights are to be quantized as they load.
        self.rounding: dict[str, Any] | None = None
        if config.quantization in ROUNDING_BITS:
            self.rounding = rounding_settings(
                config.quantization, self.spec, self.family, group_size
            )
        self.quantization = self._resolve_quantization(config.quantization)

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(chain.from_iterable(self.stop_ids_by_file.values()))

    @property
    def stop_ids_by_file(self) -> dict[str, list[int]]:
        """The end-of-sequence token ids in each file that lists any."""
        files = {"config.json": self.hf_config, "generation_config.json": self._generation_config}
        by_file = {}
        for filename, values in files.items():
            token_ids = values.get("eos_token_id")
            if token_ids is not None:
                by_file[filename] = token_ids if isinstance(token_ids, list) else [token_ids]
        return by_file

    @property
    def left_unquantized(self) -> tuple[str, ...]:
        """What the checkpoint asks to quantize besides the weights, and the engine does not."""
        asked = self.quantization.left_unquantized if self.quantization else ()
        return tuple(name for name in asked if name != "kv_cache" or not self._takes_stored_scales)

    @property
    def _takes_stored_scales(self) -> bool:
        """Scales that were calibrated for another format would not suit an FP8 cache."""
        stored = None if self.rounding else self.quantization
        return bool(self._has_fp8_cache and stored and is_for_fp8(stored.kv_cache_format))

    def default_sampling(self) -> SamplingParams:
        """Returns the sampling parameters that generation_config.json recommends."""
        values: dict[str, Any] = {key: self._recommended.get(key) for key in _SAMPLING_KEYS}
        values["max_tokens"] = self._recommended.get("max_new_tokens")
        try:
            return SamplingParams(**{key: v for key, v in values.items() if v is not None})
        except ValueError as error:
            raise ValueError(f"generation_config.json: {error}; pass SamplingParams") from None

    def load(self, mesh: Mesh, outputs_first: bool = False) -> tuple[ModelSpec, Weights]:
        """Reads the weights and shards them over the mesh.

        The spec is returned too, since the tensors can show that the LM head is not tied after all,
        and hold the scales of an FP8 cache.
        """
        if self.is_dummy:
            return self.spec, dummy_weights(
                self.spec, self.family, self.quantization, mesh, outputs_first
            )
        self.require_unchanged()
        sources = self.sources()
        spec = sources.spec
        if self._takes_stored_scales:
            spec = with_stored_scales(spec, self.tensors(), self.family)
        return spec, sources.load(mesh, outputs_first)

    def load_in_float32(self, mesh: Mesh) -> tuple[ModelSpec, Weights]:
        """Loads every weight as a plain float32 array, on a mesh of one device."""
        quantized: Any
        if self.is_dummy:
            spec = self.spec
            quantized = dummy_sources(spec, self.family, self.quantization)
            make_dense = dummy_maker(spec, mesh)
        else:
            sources = self.sources()
            spec = sources.spec
            quantized = sources.quantized
            float32_spec = dataclasses.replace(spec, dtype="float32")
            make_dense = partial(dataclasses.replace(sources, spec=float32_spec).place, mesh=mesh)

        def make(name: str, tensor: Tensor) -> jax.Array:
            if name in quantized:
                return jax.device_put(dequantize(quantized[name], tensor), sharding(mesh))
            return make_dense(name, tensor).astype("float32")

        return spec, build_weights(spec, make)

    def sources(self) -> WeightSources:
        """Matches the stored tensors to the model's weights, and checks their shapes."""
        if format_version(self.files) == NATIVE_LAYOUT:
            return read_native_layout(self.tensors(), self.spec)
        sources = in_transformers_layout(self.tensors(), self.spec, self.family, self.quantization)
        if self.quantization and not sources.quantized:
            logger.warning(
                "the model has quantization settings, but none of its weights is quantized"
            )
        return sources

    def tensors(self) -> list[StoredTensor]:
        """Lists the stored tensors, or their quantized forms if they are quantized on loading."""
        self.require_unchanged()
        is_converted = format_version(self.files)
        paths = [self.files.folder / METADATA_FILE] if is_converted else self.files.weight_files()
        if not self.files.revision:  # What the hub has at a commit never changes.
            self._stamps = {path: FileStamp.of(path) for path in paths}
        if is_converted:
            return list_converted(self.files)
        tensors = list_tensors(paths)
        if not self.rounding:
            return tensors
        # The originals are checked first, so that errors name what is in the files.
        in_transformers_layout(tensors, self.spec, self.family)
        return list(quantize_tensors(tensors, self.rounding, self.spec, self.family))

    def require_unchanged(self) -> None:
        """A trainer may save over the folder of an engine that is still running."""
        for path, stamp in self._stamps.items():
            if not path.exists() or FileStamp.of(path) != stamp:
                raise CheckpointChanged(f"'{path}' has changed since the model was loaded from it")

    def _resolve_quantization(self, requested: str | None) -> Quantization | None:
        """Checks the `quantization` argument against the checkpoint's settings."""
        name = self.files.name
        found = find_settings(self.files, self.hf_config)
        stored = parse_settings(*found) if found else None
        if self.rounding:
            if stored or format_version(self.files):
                already = f"quantized ({stored.quant_method})" if stored else "converted"
                raise ValueError(f"{name} is already {already}; round the original to {requested}")
            return parse_settings("quantization", self.rounding)
        if requested and not stored:
            raise ValueError(
                f"quantization is {requested!r}, but {name} is not quantized; 'int4' and 'int8' "
                "round its weights as they load"
            )
        # vLLM's names, such as "awq_marlin", also choose a kernel, which changes no result.
        if requested and stored and not stored.is_called(requested.removesuffix("_marlin")):
            raise ValueError(
                f"quantization is {requested!r}, but {name} is {stored.quant_method}; leave it out"
            )
        return stored


def _recommended_sampling(config: EngineConfig, models_own: dict[str, Any]) -> dict[str, Any]:
    """Only the sampling comes from another source. The model keeps its own stop tokens."""
    if not (folder := config.generation_config_folder):
        return models_own if config.generation_config == "auto" else {}
    path = Path(folder).expanduser() / "generation_config.json"
    if not path.is_file():
        raise ValueError(f"generation_config is auto, vllm or a folder, and there is no '{path}'")
    return read_json(path)
