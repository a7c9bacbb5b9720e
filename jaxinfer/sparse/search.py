"""The search behind `jaxinfer calibrate`: try many budgets, and choose one for each head."""

from dataclasses import dataclass
from itertools import product

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.model.mixers.attention import Heads
from jaxinfer.sparse.attention import Measures
from jaxinfer.sparse.head_file import BLOCK_SPARSE_HEAD
from jaxinfer.sparse.mass import mass_kept
from jaxinfer.sparse.patterns import FORCED_OFFSETS, MIN_SLASH, MIN_VERTICAL
from jaxinfer.sparse.segment import read_segment
from jaxinfer.sparse.selector import Budget, ByBudget, Kind, LayerHeads, select
from pallas_kernels import (
    BLOCK,
    AttentionOptions,
    Backend,
    Span,
    attended_pairs,
    compute_line_masses,
    prefill_attention,
)

# Trials that run together share their block means, but each needs memory for its index.
TRIALS_AT_ONCE = 8

ByCandidate = Float[np.ndarray, "layers heads candidates"]


def candidates(num_tokens: int) -> tuple[Budget, ...]:
    """Returns the budgets to try. The last is dense, so that any target mass can be reached."""
    sizes = [1 << power for power in range(7, (num_tokens // 4).bit_length())]
    verticals = [MIN_VERTICAL, *sizes]
    slashes = [MIN_SLASH, FORCED_OFFSETS, *(FORCED_OFFSETS + size // 2 for size in sizes)]
    return (
        *(Budget(Kind.A_SHAPE, BLOCK, local) for local in [BLOCK, *sizes]),
        *(Budget(Kind.VERTICAL_SLASH, *pair) for pair in product(verticals, slashes)),
        BLOCK_SPARSE_HEAD,
        Budget(Kind.A_SHAPE, BLOCK, num_tokens),
    )


@dataclass(frozen=True)
class Trials:
    """A `Method` that attends densely, and measures every budget as [heads, budgets]."""

    budgets: tuple[Budget, ...]

    def __call__(
        self,
        heads: LayerHeads,
        queries: Heads,
        pages: Array,
        page_table: Int[Array, " max_pages"],
        span: Span,
        options: AttentionOptions,
        backend: Backend,
        sinks: Array | None = None,
    ) -> tuple[Heads, Measures]:
        segment = read_segment(queries, pages, page_table, span, options.window)
        masses = compute_line_masses(queries, pages, page_table, span, options, backend)

        def measure(budget: Array) -> tuple[Array, Array]:
            trial = heads._replace(budgets=jnp.broadcast_to(budget, heads.budgets.shape))
            index = select(ByBudget.for_any_of(self.budgets), segment, trial, options, masses)
            return attended_pairs(index, span, options.window), mass_kept(segment, index, options)

        pairs, mass = lax.map(measure, jnp.array(self.budgets), batch_size=TRIALS_AT_ONCE)
        page_tables = page_table[None]
        lengths = span.end[None]
        query_starts = jnp.array([0, span.end - span.start])
        output = prefill_attention(
            queries, pages, page_tables, lengths, query_starts, options, backend, sinks=sinks
        )
        return output, Measures(pairs.T, mass.T)


def cheapest_with_mass(pairs: ByCandidate, mass: ByCandidate, target: float) -> np.ndarray:
    """Returns, for each head, the candidate with the fewest pairs that keeps the target mass."""
    # A dense candidate always counts, even if rounding leaves its mass below the target.
    is_dense = pairs == pairs[..., -1:]
    return np.where((mass >= target) | is_dense, pairs, np.inf).argmin(axis=2)


def best_within_density(pairs: ByCandidate, mass: ByCandidate, target: float) -> np.ndarray:
    """Returns a candidate for each head, to keep the most mass within a total density.

    Each head maximizes `mass - penalty * density`. Bisection finds the lowest penalty (a Lagrange
    multiplier) at which the heads together meet the target.
    """
    densities = pairs / pairs[..., -1].sum()
    min_density = densities.min(axis=2).sum()
    if min_density > target:
        raise ValueError(
            f"a density of {target} is out of reach at this length, where the least is "
            f"{min_density:.3f}; raise the density or the number of tokens"
        )

    def choose(log_penalty: float) -> np.ndarray:
        return (mass - np.exp(log_penalty) * densities).argmax(axis=2)

    low = -30.0
    high = 30.0
    for _ in range(50):
        middle = (low + high) / 2
        if of_choice(densities, choose(middle)).sum() <= target:
            high = middle
        else:
            low = middle
    return choose(high)


def of_choice(values: ByCandidate, choice: np.ndarray) -> Float[np.ndarray, "layers heads"]:
    """Returns each head's value for its chosen candidate."""
    return np.take_along_axis(values, choice[..., None], axis=2)[..., 0]
