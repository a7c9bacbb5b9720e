"""Trying many budgets on a dense run, and choosing one for each head."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.model.mixers.attention import Heads
from jaxinfer.sparse.attention import Measures
from jaxinfer.sparse.head_file import BLOCK_SPARSE_HEAD
from jaxinfer.sparse.mass import mass_kept
from jaxinfer.sparse.patterns import FORCED_OFFSETS, MIN_SLASH, MIN_VERTICAL
from jaxinfer.sparse.selector import Budget, ByBudget, Kind, LayerHeads, read_segment, select
from pallas_kernels import (
    BLOCK,
    AttentionOptions,
    Backend,
    Span,
    attended_pairs,
    compute_line_masses,
    prefill_attention,
)

TRIALS_AT_ONCE = 8  # they share the block means, and multiply the index's memory

ByCandidate = Float[np.ndarray, "layers heads candidates"]


def candidates(tokens: int) -> tuple[Budget, ...]:
    """The last one is dense at this length, so that any share of the mass can be reached."""
    sizes = [1 << n for n in range(7, (tokens // 4).bit_length())]
    slashes = [MIN_SLASH, FORCED_OFFSETS, *(FORCED_OFFSETS + size // 2 for size in sizes)]
    return (
        *(Budget(Kind.A_SHAPE, BLOCK, local) for local in [BLOCK, *sizes]),
        *(Budget(Kind.VERTICAL_SLASH, v, s) for v in [MIN_VERTICAL, *sizes] for s in slashes),
        BLOCK_SPARSE_HEAD,
        Budget(Kind.A_SHAPE, BLOCK, tokens),
    )


@dataclass(frozen=True)
class Trials:
    """A `Method` that attends densely, and measures each budget along a last axis."""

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
    ) -> tuple[Heads, Measures]:
        segment = read_segment(queries, pages, page_table, span, options.window)
        masses = compute_line_masses(queries, pages, page_table, span, options, backend)

        def measure(budget: Array) -> tuple[Array, Array]:
            trying = heads._replace(budgets=jnp.broadcast_to(budget, heads.budgets.shape))
            index = select(ByBudget.for_any_of(self.budgets), segment, trying, options, masses)
            return attended_pairs(index, span, options.window), mass_kept(segment, index, options)

        pairs, mass = lax.map(measure, jnp.array(self.budgets), batch_size=TRIALS_AT_ONCE)
        batch = page_table[None], span.end[None], jnp.array([0, span.end - span.start])
        return prefill_attention(queries, pages, *batch, options, backend), Measures(
            pairs.T, mass.T
        )


def cheapest_with_mass(pairs: ByCandidate, mass: ByCandidate, target: float) -> np.ndarray:
    enough = (mass >= target) | (pairs == pairs[..., -1:])  # dense, whatever the rounding
    return np.where(enough, pairs, np.inf).argmin(axis=2)


def best_within_density(pairs: ByCandidate, mass: ByCandidate, target: float) -> np.ndarray:
    """Finds the lowest price for a pair, in mass, at which the heads together buy few enough."""
    shares = pairs / pairs[..., -1].sum()
    if (least := shares.min(axis=2).sum()) > target:
        raise ValueError(
            f"a density of {target} is out of reach at this length, where the least is "
            f"{least:.3f}; raise the density or the number of tokens"
        )

    def bought(log_price: float) -> np.ndarray:
        return (mass - np.exp(log_price) * shares).argmax(axis=2)

    low, high = -30.0, 30.0
    for _ in range(50):
        middle = (low + high) / 2
        fits = of_choice(shares, bought(middle)).sum() <= target
        low, high = (low, middle) if fits else (middle, high)
    return bought(high)


def of_choice(values: ByCandidate, choice: np.ndarray) -> Float[np.ndarray, "layers heads"]:
    return np.take_along_axis(values, choice[..., None], axis=2)[..., 0]
