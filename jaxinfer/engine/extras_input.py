"""Checks what a request asks of the model's inside, and describes that for the scheduler."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxinfer.config import SamplingParams
from jaxinfer.scheduler.batch import Extras


class NamedAdapter(Protocol):
    """All that the host needs of an adapter."""

    @property
    def digest(self) -> str: ...

    @property
    def has_embeddings(self) -> bool: ...


@dataclass(frozen=True)
class ExtrasInput:
    num_layers: int
    hidden_size: int
    states_per_step: int

    def check(self, params: SamplingParams, segment_size: int | None) -> None:
        """`segment_size` is set if the prompt is sparse."""
        for layer in params.hidden_states:
            self._check_layer("hidden_states", layer)
        for steering in params.steering:
            self._check_layer("steering", steering.layer)
            if len(steering.vector) != self.hidden_size:
                raise ValueError(
                    f"steering: the vector for layer {steering.layer} has {len(steering.vector)} "
                    f"values, and the model's hidden size is {self.hidden_size}"
                )
        if segment_size and needs_prompt_states(params):
            most = self.states_per_step // segment_size
            if len(self.layers_read(params)) > most:
                raise ValueError(
                    f"hidden_states: a sparse segment of {segment_size} tokens has room for {most} "
                    "layers; ask for fewer, lower the segment, or set hidden_states_pooling='last'"
                )

    def make(self, params: SamplingParams, adapter: NamedAdapter | None) -> Extras | None:
        if not (adapter or params.steering or params.hidden_states):
            return None
        vectors: dict[int, bytes] = {}
        for steering in params.steering:
            layer = steering.layer % self.num_layers
            earlier = vectors.get(layer)
            vectors[layer] = _add(earlier, steering.scaled) if earlier else steering.scaled
        return Extras(
            adapter.digest if adapter else None,
            bool(adapter and adapter.has_embeddings),
            tuple(sorted(vectors.items())),
            self.layers_read(params),
        )

    def layers_read(self, params: SamplingParams) -> tuple[int, ...]:
        return tuple(sorted({layer % self.num_layers for layer in params.hidden_states}))

    def columns(self, params: SamplingParams) -> dict[int, int]:
        """For each layer as the request names it, its place among `layers_read`."""
        layers = self.layers_read(params)
        return {layer: layers.index(layer % self.num_layers) for layer in params.hidden_states}

    def _check_layer(self, field: str, layer: int) -> None:
        if not -self.num_layers <= layer < self.num_layers:
            raise ValueError(
                f"{field}: there is no layer {layer}; the model's are 0 to {self.num_layers - 1}, "
                "and -1 is the last"
            )


def needs_prompt_states(params: SamplingParams) -> bool:
    """The last token's state comes with the first sampled token, so it allows a prefix hit."""
    return bool(params.hidden_states) and params.hidden_states_pooling != "last"


def cache_key(extras: Extras | None) -> str | None:
    """Stands for all that changes the keys and values. Reading hidden states changes none."""
    if not (extras and (extras.adapter or extras.steering)):
        return None
    digest = hashlib.sha256(repr(extras.adapter).encode())
    for layer, vector in extras.steering:
        digest.update(layer.to_bytes(4) + vector)
    return digest.hexdigest()


def _add(first: bytes, second: bytes) -> bytes:
    return (np.frombuffer(first, np.float32) + np.frombuffer(second, np.float32)).tobytes()
