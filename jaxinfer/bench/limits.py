"""The least time that work could take, by the bytes that it reads and the products that it needs.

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
        self._spec, self._replicas = spec, config.data_parallel_size
        self._most_sequences = (config.max_num_seqs or 1) * self._replicas
        self._head = spec.vocab_size * spec.width
        held = used = 0.0
        for layer, tensors in zip(spec.layers, describe_weights(spec).layers, strict=True):
            for tensor in jax.tree.leaves(tensors):
                share = 1.0
                if layer.routing and tensor.axes[0] == "experts":
                    share = layer.routing.chosen / layer.routing.experts
                held, used = held + math.prod(tensor.shape), used + share * math.prod(tensor.shape)
        self._used = used
        self._itemsize = jnp.dtype(spec.dtype).itemsize
        table = self._head * self._itemsize
        in_layers = weight_bytes * config.tensor_parallel_size - table * (
            1 if spec.tied_head else 2
        )
        self._step_bytes = max(in_layers, 0) * used / held + table
        devices = config.tensor_parallel_size * self._replicas
        self._bandwidth, self._rate = (devices * ceiling for ceiling in ceilings)

    def of(self, work: Workload) -> Figures:
        prompts, outputs = np.array(work.prompt_lengths), np.array(work.output_lengths)
        tokens = int(outputs.sum()) - len(outputs)
        steps = max(int(outputs.max()) - 1, tokens / self._most_sequences)
        pairs = self._pairs(prompts + outputs - 1) - self._pairs(prompts)
        key_and_value = 2 * self._spec.kv_heads * self._spec.head_size * self._itemsize
        read = steps * self._replicas * self._step_bytes + pairs * key_and_value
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

    def _operations(self, tokens: int, draws: int, pairs: float) -> float:
        attention = 2 * pairs * self._spec.heads * self._spec.head_size
        return 2 * (tokens * self._used + draws * self._head + attention)

    def _pairs(self, lengths: np.ndarray) -> float:
        """Of a query and a key that it sees, in all layers."""
        total = 0.0
        for layer in self._spec.layers:
            reach = np.minimum(lengths, layer.window or lengths).astype(float)
            total += (reach * (reach + 1) / 2 + (lengths - reach) * reach).sum()
        return float(total)
