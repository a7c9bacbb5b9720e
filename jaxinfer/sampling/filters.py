"""Temperature, min-p, top-k and top-p.

They work on gaps: how far each token's tempered logit lies below the best. The best token has gap
0 and survives every filter; a dropped token has an infinite gap.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinfer.sampling.cutoff import cutoff
from jaxinfer.sampling.penalties import Logits
from jaxinfer.sampling.rows import by_row

Gaps = Float[Array, "rows vocab"]
PerRow = Float[Array, " rows"]

# Below this a temperature means greedy.
MIN_TEMPERATURE = 1e-5


def temper(logits: Logits, real: Bool[Array, " vocab"], temperature: PerRow, min_p: PerRow) -> Gaps:
    def one(logits: Array, temperature: Array, min_p: Array) -> Array:
        logits = jnp.where(real, logits, -jnp.inf)
        gaps = (logits.max() - logits) / jnp.maximum(temperature, MIN_TEMPERATURE)
        return jnp.where(gaps <= -jnp.log(min_p), gaps, jnp.inf)

    return by_row(one, logits, temperature, min_p)


def keep_top_k(gaps: Gaps, top_k: PerRow) -> Gaps:
    """Tokens tied with the last one kept are kept too. Rows with top_k <= 0 keep everything."""
    return _keep_best(gaps, jnp.ones_like(gaps), jnp.where(top_k > 0, top_k, jnp.inf))


def keep_top_p(gaps: Gaps, top_p: PerRow) -> Gaps:
    mass = jnp.exp(-gaps)
    return _keep_best(gaps, mass, jnp.where(top_p < 1, top_p * mass.sum(axis=1), jnp.inf))


def _keep_best(gaps: Gaps, mass: Array, wanted: PerRow) -> Gaps:
    return jnp.where(gaps <= cutoff(gaps, mass, wanted), gaps, jnp.inf)
