"""The least time that work could take, by the bytes that it reads and the matmuls that it needs.

It is for dense attention and one token a step, so sparsity and speculation can beat it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.bench.machine import Ceilings
from jaxinfer.bench.workloads import Workload
from jaxinfer.config import EngineConfig
from jaxinfer.model.mlps.experts import MixtureOfExperts
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import describe_weights


class Figures(NamedTuple):
    tokens_per_second: float  # of output, over the whole run
    first_token_seconds: float  # the median request's
    token_seconds: float | None  # the median request's mean, after its first token


class Limits:
    def __init__(
        self, spec: ModelSpec, config: EngineConfig, weight_bytes: int, ceilings: Ceilings
    ) -> None:
        """`config` has the settings in effect, and `weight_bytes` is for one device."""
        self._spec = spec
        self._replicas = config.data_parallel_size
        self._max_sequences = (config.max_num_seqs or 1) * self._replicas
        self._head_parameters = spec.vocab_size * spec.hidden_size
        layer_parameters, self._active_parameters = _count_layer_parameters(spec)
        table_bytes = self._head_parameters * jnp.dtype(spec.dtype).itemsize
        num_tables = 1 if spec.tied_head else 2
        layer_bytes = max(weight_bytes * config.tensor_parallel_size - num_tables * table_bytes, 0)
        self._step_bytes = layer_bytes * self._active_parameters / layer_parameters + table_bytes
        devices = config.tensor_parallel_size * self._replicas
        self._bandwidth, self._rate = (devices * ceiling for ceiling in ceilings)

    def of(self, work: Workload) -> Figures:
        prompts = np.array(work.prompt_lengths)
        outputs = np.array(work.output_lengths)
        tokens = int(outputs.sum()) - len(outputs)
        steps = max(int(outputs.max()) - 1, tokens / self._max_sequences)
        pairs = self._pairs(prompts + outputs - 1) - self._pairs(prompts)
        cache_bytes = float(pairs @ [cache.bytes_per_token for cache in self._spec.caches])
        read = steps * self._replicas * self._step_bytes + cache_bytes
        decode_operations = self._operations(tokens, tokens, pairs)
        decode = max(read / self._bandwidth, decode_operations / self._rate)
        # Prompts can ride along with decoding, and then cost no reading of their own.
        whole = max(decode, self._prefill(prompts) + decode_operations / self._rate)
        if len(prompts) == 1:
            whole = decode + self._prefill(prompts)
        first_token = self._prefill(prompts[: (len(prompts) + 1) // 2])
        return Figures(int(outputs.sum()) / whole, first_token, decode / steps if steps else None)

    def _prefill(self, prompts: np.ndarray) -> float:
        operations = self._operations(int(prompts.sum()), len(prompts), self._pairs(prompts))
        return max(self._step_bytes / self._bandwidth, operations / self._rate)

    def _operations(self, tokens: int, sampled_tokens: int, pairs: np.ndarray) -> float:
        query_sizes = [cache.heads.num_heads * cache.head_size for cache in self._spec.caches]
        attention = 2 * float(pairs @ query_sizes)
        matmuls = tokens * self._active_parameters + sampled_tokens * self._head_parameters
        return 2 * (matmuls + attention)

    def _pairs(self, lengths: np.ndarray) -> np.ndarray:
        """For each layer, the pairs of a query and a key that it sees."""
        pairs = []
        for cache in self._spec.caches:
            reach = np.minimum(lengths, cache.window or lengths).astype(float)
            pairs.append((reach * (reach + 1) / 2 + (lengths - reach) * reach).sum())
        return np.array(pairs)


def _count_layer_parameters(spec: ModelSpec) -> tuple[int, float]:
    """All of them, and those that one token uses."""
    total = 0
    active = 0.0
    for layer, tensors in zip(spec.layers, describe_weights(spec).layers, strict=True):
        for tensor in jax.tree.leaves(tensors):
            share = 1.0
            if isinstance(layer.mlp, MixtureOfExperts) and tensor.axes[0] == "experts":
                share = layer.mlp.top_k / layer.mlp.num_experts
            total += math.prod(tensor.shape)
            active += share * math.prod(tensor.shape)
    return total, active
