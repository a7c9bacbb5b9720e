"""The sampler's stages, and the chains of them that are compiled.

A row of logits passes through these, in order:

1. Biases, penalties and banned tokens (`penalties.py`, applied by the runner before this module).
2. Temperature, which turns logits into gaps (`filters.py`).
3. Min-p and top-k, which each give a cutoff on the gaps (`_cutoff_before_top_p`).
4. Top-p, and the random choice itself (`choice.py`).

A chain is the set of stages that one compiled program holds, and each step runs the cheapest chain
that serves all of its requests. A stage must leave a row that does not ask for it unchanged, so
that a request gets the same token from any chain that has the stages it needs.
"""

import enum
import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.config import SamplingParams
from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.sampling import choice, filters
from jaxinfer.sampling.rows import select
from jaxinfer.sampling.settings import SamplingSettings, is_random


class Stages(enum.IntFlag):
    """The optional parts of the sampler. A combination of these flags is a chain."""

    GREEDY = 0
    ADJUST = enum.auto()  # biases, penalties and banned tokens
    RANDOM = enum.auto()  # temperature and min-p
    FILTER = enum.auto()  # top-p, and top-k up to `SMALL_TOP_K`
    LARGE_TOP_K = enum.auto()
    ALL = ADJUST | RANDOM | FILTER | LARGE_TOP_K


def chains_for(on_cpu: bool, deterministic: bool) -> tuple[Stages, ...]:
    """Return the chains that an engine compiles, the cheapest first."""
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
    """Return the first of `chains` that has all of the needed stages."""
    return next(chain for chain in chains if needed in chain)


def stages_for(params: SamplingParams) -> Stages:
    """Return the stages that a request's parameters need.

    The caller adds `ADJUST` for banned tokens, since those change from step to step.
    """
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
    """Sample the token at `position` from one row of logits, after its penalties.

    `is_real` is false for the ids that only pad the model's vocabulary.
    """
    logits = jnp.where(is_real, logits, -jnp.inf)
    if Stages.RANDOM not in stages:
        return choice.greedy(logits)
    return select(
        settings.temperature > 0,
        lambda: _sample_randomly(stages, logits, settings, position),
        lambda: choice.greedy(logits),
    )


def processed_logits(
    stages: Stages,
    logits: Float[Array, " vocab"],
    is_real: Bool[Array, " vocab"],
    settings: SamplingSettings,
    token: Int[Array, ""],
) -> Float[Array, " vocab"]:
    """Return the logits of the distribution that `choose_token` has sampled `token` from.

    A token that could not be sampled has -inf. A greedy row has no temperature and no filters.
    """
    logits = jnp.where(is_real, logits, -jnp.inf)
    if Stages.RANDOM not in stages:
        return logits

    def filtered() -> Array:
        gaps = _gaps_before_top_p(stages, logits, settings)
        if Stages.FILTER in stages:
            target_mass = settings.top_p * filters.relative_probs(gaps).sum()
            cutoff = select(
                settings.top_p < 1,
                # The two ways to apply top-p may round a token at the very edge differently.
                lambda: jnp.maximum(filters.top_p_cutoff(gaps, target_mass), gaps[token]),
                lambda: jnp.float32(jnp.inf),
            )
            gaps = filters.drop_beyond(gaps, cutoff)
        return jnp.where(gaps < jnp.inf, logits / settings.temperature, -jnp.inf)

    return select(settings.temperature > 0, filtered, lambda: logits)


def _sample_randomly(
    stages: Stages, logits: Array, settings: SamplingSettings, position: Array
) -> Array:
    output_position = position - settings.prompt_length
    key = choice.noise_key(
        settings.seed_high, settings.seed_low, settings.sample_index, output_position
    )
    gaps = _gaps_before_top_p(stages, logits, settings)
    if Stages.FILTER not in stages:
        return choice.sample(gaps, key)
    return choice.sample_top_p(gaps, key, settings.top_p)


def _gaps_before_top_p(stages: Stages, logits: Array, settings: SamplingSettings) -> filters.Gaps:
    gaps = filters.apply_temperature(logits, settings.temperature)
    return filters.drop_beyond(gaps, _cutoff_before_top_p(stages, gaps, settings))


def _cutoff_before_top_p(stages: Stages, gaps: filters.Gaps, settings: SamplingSettings) -> Array:
    """Return the largest gap that every filter keeps, which is the least of their cutoffs."""
    cutoff = filters.min_p_cutoff(settings.min_p)
    if Stages.FILTER not in stages:
        return cutoff
    has_large_top_k = Stages.LARGE_TOP_K in stages
    top_k_cutoff = filters.top_k_cutoff if has_large_top_k else filters.small_top_k_cutoff
    return select(
        settings.top_k > 0,
        lambda: jnp.minimum(cutoff, top_k_cutoff(gaps, settings.top_k)),
        lambda: cutoff,
    )
