"""What a reference says about a sequence. Each runs on the CPU in float32, without a cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

from jaxinfer.verify.subject import SparseMasks


@dataclass
class Expected:
    logits: np.ndarray  # [tokens, vocab]
    sketches: np.ndarray  # [layers, tokens, size] of each layer's output
    largest_head_value: float  # of the queries, keys and values
    largest_residual: float
    frequencies: list[np.ndarray] = field(default_factory=list)  # of RoPE, if it has its own

    def logprobs(self, position: int, tokens: list[int]) -> np.ndarray:
        row = self.logits[position].astype(float)
        return row[tokens] - logsumexp(row)


Reference = Callable[[list[int], SparseMasks | None], Expected]
