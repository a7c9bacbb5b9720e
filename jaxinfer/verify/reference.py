"""The interface of a reference: the same model on the CPU, in float32 and without a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

# The keys that a sparse prompt attended: bool[heads, query blocks, keys] for each layer. Queries
# after the prompt are dense.
SparseMasks = list[np.ndarray]


@dataclass
class ReferenceOutput:
    """What a reference computes for one sequence."""

    logits: np.ndarray  # [tokens, vocab]
    sketches: np.ndarray  # [layers, tokens, sketch size]
    largest_head_value: float  # This is the largest magnitude among queries, keys and values.
    largest_residual: float
    # The plain reference reports none, since it has the engine's.
    rope_frequencies: list[np.ndarray] = field(default_factory=list)

    def logprobs(self, position: int, token_ids: list[int]) -> np.ndarray:
        row = self.logits[position].astype(float)
        return row[token_ids] - logsumexp(row)


Reference = Callable[[list[int], SparseMasks | None], ReferenceOutput]
