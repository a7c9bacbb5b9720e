"""The sampler's stages in their order. A chain is the set of them that one program holds.

A stage leaves a row that does not ask for it unchanged, so a request gets the same token from any
chain that has the stages it needs.
"""

import enum
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.config import SamplingParams
from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.sampling import draw, filters
from jaxinfer.sampling.rows import select
from jaxinfer.sampling.settings import SamplingSettings, is_random


class Stages(enum.IntFlag):
    GREEDY = 0
    ADJUST = enum.auto()  # biases, penalties and banned tokens
    RANDOM = enum.auto()  # temperature and min-p
    FILTER = enum.auto()  # top-p, and top-k up to `SMALL_TOP_K`
    LARGE_TOP_K = enum.auto()
    ALL = ADJUST | RANDOM | FILTER | LARGE_TOP_K


def chains_for(on_cpu: bool, deterministic: bool) -> tuple[Stages, ...]:
    """Those that an engine compiles, the cheapest first."""
    if deterministic:
        # With one program, a request's rounding cannot depend on what the others ask for.
        return (Stages.ALL,)
    filtered = Stages.RANDOM | Stages.FILTER
    if on_cpu:
        # A CPU skips the stages that a row does not need, so fewer chains do.
        return Stages.GREEDY, Stages.RANDOM, filtered, Stages.ALL
    chains = Stages.GREEDY, Stages.RANDOM, filtered
    return *chains, *(chain | Stages.ADJUST for chain in chains), Stages.ALL


@functools.cache
def cheapest_chain(chains: tuple[Stages, ...], needed: Stages) -> Stages:
    return next(chain for chain in chains if needed in chain)


def stages_for(params: SamplingParams) -> Stages:
    """Banned tokens come and go, so they are left to the caller."""
    stages = Stages.ADJUST if adjusts_logits(params) else Stages.GREEDY
    if not is_random(params):
        return stages
    stages |= Stages.RANDOM
    if params.top_k > 0 or params.top_p < 1:
        stages |= Stages.FILTER
    if params.top_k > filters.SMALL_TOP_K:
        stages |= Stages.LARGE_TOP_K
    return stages


def choose_token(
    stages: Stages,
    logits: Float[Array, " vocab"],
    is_real: Bool[Array, " vocab"],
    settings: SamplingSettings,
    position: Int[Array, ""],
) -> Int[Array, ""]:
    """Takes one row of adjusted logits, and the position of the token that is chosen."""
    logits = jnp.where(is_real, logits, -jnp.inf)
    if Stages.RANDOM not in stages:
        return draw.greedy(logits)
    return select(
        settings.temperature > 0,
        lambda: _random_token(stages, logits, settings, position),
        lambda: draw.greedy(logits),
    )


def _random_token(
    stages: Stages, logits: Array, settings: SamplingSettings, position: Array
) -> Array:
    output_position = position - settings.prompt_length
    key = draw.noise_key(
        settings.seed_high, settings.seed_low, settings.sample_index, output_position
    )
    gaps = filters.apply_temperature(logits, settings.temperature)
    cutoff = filters.min_p_cutoff(settings.min_p)
    if Stages.FILTER not in stages:
        return draw.sample(filters.keep_within(gaps, cutoff), key)

    top_k_cutoff: Callable[[Array, Array], Array] = filters.small_top_k_cutoff
    if Stages.LARGE_TOP_K in stages:
        top_k_cutoff = filters.top_k_cutoff
    both_cutoffs = select(
        settings.top_k > 0,
        lambda: jnp.minimum(cutoff, top_k_cutoff(gaps, settings.top_k)),
        lambda: cutoff,
    )
    return draw.sample_top_p(filters.keep_within(gaps, both_cutoffs), key, settings.top_p)
