"""A roofline model: the least time that a workload could take, given its bytes and its FLOPs.

It assumes dense attention and one token a step, so sparsity and speculation can beat it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.machine import Ceilings
from jaxinfer.bench.workloads import Workload
from jaxinfer.config import EngineConfig
from jaxinfer.model.mlps.experts import experts_in
from jaxinfer.model.sharding import tensor_parallel
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import describe_weights
from jaxinfer.utils.rounding import cdiv


class Figures(NamedTuple):
    """The speed of one workload, whether measured or at its limit."""

    tokens_per_second: float  # It counts output tokens, over the whole run.
    first_token_seconds: float  # This is the median time to the first token (TTFT).
    token_seconds: float | None  # This is the median time per later output token (TPOT).


class Limits:
    """Computes the best figures that a model could reach on its devices.

    `config` has the settings in effect. `weight_bytes` and `ceilings` are for one device.
    """

    def __init__(
        self, spec: ModelSpec, config: EngineConfig, weight_bytes: int, ceilings: Ceilings
    ) -> None:
        self._spec = spec
        self._num_replicas = config.data_parallel_size
        self._max_sequences = (config.max_num_seqs or 1) * self._num_replicas
        self._head_parameters = spec.vocab_size * spec.hidden_size
        layer_parameters, self._active_parameters = _count_layer_parameters(spec)

        # A step reads the active part of the layers and the whole head, but not the embedding.
        head_bytes = self._head_parameters * jnp.dtype(spec.dtype).itemsize
        embedding_bytes = 0 if spec.tied_head else head_bytes
        replica_bytes = weight_bytes * config.tensor_parallel_size
        layer_bytes = max(replica_bytes - head_bytes - embedding_bytes, 0)
        self._step_bytes = layer_bytes * self._active_parameters / layer_parameters + head_bytes

        num_devices = config.tensor_parallel_size * self._num_replicas
        self._bytes_per_second = num_devices * ceilings.bytes_per_second
        self._flops_per_second = num_devices * ceilings.operations_per_second

    def best_figures(self, work: Workload) -> Figures:
        prompts = np.array(work.prompt_lengths)
        outputs = np.array(work.output_lengths)
        num_decoded = int(outputs.sum()) - len(outputs)  # Prefill gives each first token.
        num_steps = max(int(outputs.max()) - 1, num_decoded / self._max_sequences)
        pairs = self._attended_pairs(prompts + outputs - 1) - self._attended_pairs(prompts)
        cache_bytes = float(pairs @ [cache.bytes_per_token for cache in self._spec.paged_caches])
        # Each token reads its recurrent states and writes them again.
        states = (
            cache.bytes_per_state(tensor_parallel(1)) for cache in self._spec.recurrent_caches
        )
        cache_bytes += 2 * num_decoded * sum(states)
        bytes_read = num_steps * self._num_replicas * self._step_bytes + cache_bytes
        compute_seconds = self._flops(num_decoded, num_decoded, pairs) / self._flops_per_second
        decode_seconds = max(bytes_read / self._bytes_per_second, compute_seconds)

        prefill_seconds = self._prefill_seconds(prompts)
        if len(prompts) == 1:
            total_seconds = decode_seconds + prefill_seconds
        else:
            # Prompts can share steps with decodes, and then the weights are read once for both.
            total_seconds = max(decode_seconds, prefill_seconds + compute_seconds)
        # The median request gets its first token when half of the prompts have been computed.
        first_half = prompts[: cdiv(len(prompts), 2)]
        return Figures(
            tokens_per_second=int(outputs.sum()) / total_seconds,
            first_token_seconds=self._prefill_seconds(first_half),
            token_seconds=decode_seconds / num_steps if num_steps else None,
        )

    def _prefill_seconds(self, lengths: np.ndarray) -> float:
        flops = self._flops(int(lengths.sum()), len(lengths), self._attended_pairs(lengths))
        return max(self._step_bytes / self._bytes_per_second, flops / self._flops_per_second)

    def _flops(self, num_tokens: int, num_sampled: int, pairs: np.ndarray) -> float:
        """Counts two FLOPs for each multiply-add. Attention has two matmuls for each pair."""
        query_sizes = [cache.num_heads * cache.head_size for cache in self._spec.paged_caches]
        attention = 2 * float(pairs @ query_sizes)
        matmuls = num_tokens * self._active_parameters + num_sampled * self._head_parameters
        return 2 * (matmuls + attention)

    def _attended_pairs(self, lengths: np.ndarray) -> np.ndarray:
        """Counts, for each layer, the pairs of a query and a key that it can see."""
        pairs = []
        for cache in self._spec.paged_caches:
            window = np.minimum(lengths, cache.window or lengths).astype(float)
            pairs.append((window * (window + 1) / 2 + (lengths - window) * window).sum())
        return np.array(pairs)


def _count_layer_parameters(spec: ModelSpec) -> tuple[int, float]:
    """Returns the number of parameters in the layers, and the number that one token uses."""
    total = 0
    active = 0.0
    for layer, tensors in zip(spec.layers, describe_weights(spec).layers, strict=True):
        for tensor in jax.tree.leaves(tensors):
            active_fraction = 1.0
            if (experts := experts_in(layer.mlp)) and tensor.has_experts:
                active_fraction = experts.top_k / experts.num_experts
            total += math.prod(tensor.shape)
            active += active_fraction * math.prod(tensor.shape)
    return total, active
