"""Filters against transformers' processors, and samples against their exact distribution."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxinfer import SamplingParams
from jaxinfer.sampling import filters
from jaxinfer.sampling.chain import Stages, choose_token, stages_for
from jaxinfer.sampling.cutoff import cutoff, smallest
from jaxinfer.sampling.rows import by_row
from jaxinfer.sampling.settings import decode_settings, encode_settings

VOCAB = 1000
# So large that a small top-k searches only a shortlist of blocks.
LARGE_VOCAB = 20_000


@pytest.fixture(params=["cpu", "gpu"])
def form(request, monkeypatch):
    """The form that is traced. Either runs on the CPU."""
    for module in ("rows", "cutoff"):
        monkeypatch.setattr(f"jaxinfer.sampling.{module}.for_cpu", lambda: request.param == "cpu")
    return request.param


def choose(logits, params, stages=None, seeds=7, sample_indices=7, positions=7):
    """Takes a `SamplingParams` for each row, or one for all."""
    params = params if isinstance(params, list) else [params] * len(logits)
    seeds, sample_indices, positions = (
        np.broadcast_to(values, len(logits)) for values in (seeds, sample_indices, positions)
    )
    rows = zip(params, seeds.tolist(), sample_indices.tolist(), strict=True)
    words = np.int32([encode_settings(*row, prompt_length=0) for row in rows])
    stages = stages_for(params[0]) if stages is None else stages
    is_real = np.ones(logits.shape[1], bool)

    def run(logits, words, positions):
        def one(logits, settings, position):
            return choose_token(stages, logits, is_real, settings, position)

        return by_row(one, logits, decode_settings(words), positions)

    return np.asarray(jax.jit(run)(logits, words, np.int32(positions)))


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [(1, 0, 50, 1), (0.7, 0, 0, 0.9), (2, 0.05, 0, 1), (1.5, 0.001, 40, 0.8), (1, 0, 999, 0.01)],
)
def test_filters_keep_what_transformers_keeps(form, temperature, min_p, top_k, top_p):
    logits = 3 * np.random.default_rng(0).standard_normal((16, VOCAB), np.float32)
    expected = torch.tensor(logits).double() / temperature
    for warp in (
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or VOCAB),
        TopPLogitsWarper(top_p),
    ):
        expected = warp(None, expected)

    def filtered(logits):
        gaps = filters.apply_temperature(logits, temperature)
        gaps = filters.drop_beyond(gaps, filters.min_p_cutoff(min_p))
        if top_k:
            gaps = filters.drop_beyond(gaps, filters.top_k_cutoff(gaps, top_k))
        if top_p < 1:
            wanted = top_p * filters.relative_probs(gaps).sum()
            gaps = filters.drop_beyond(gaps, filters.top_p_cutoff(gaps, wanted))
        return jax.nn.log_softmax(-gaps)

    found = jax.jit(partial(by_row, filtered))(logits)
    np.testing.assert_allclose(found, expected.log_softmax(1), atol=1e-4)


def awkward_gaps(size):
    """Rows that are random, full of ties, mostly dropped, sorted, flat, and of every magnitude."""
    rng = np.random.default_rng(0)
    plain = np.abs(rng.standard_normal(size))
    mostly_dropped = np.where(rng.random(size) < 20 / size, plain, np.inf)
    every_magnitude = 10 ** rng.uniform(-30, 30, size)
    rows = plain, plain.round(1), mostly_dropped, np.sort(plain)[::-1], 0 * plain, every_magnitude
    return np.float32(rows)


def test_cutoffs_are_those_of_a_sort(form):
    gaps = awkward_gaps(LARGE_VOCAB)
    in_order = np.sort(gaps, axis=1)
    shortlisted = jax.jit(jax.vmap(filters.small_top_k_cutoff, (0, None)))
    for count in (1, 2, 37, filters.SMALL_TOP_K):
        np.testing.assert_array_equal(shortlisted(gaps, count), in_order[:, count - 1])

    counts = np.array([1, 5000, 300, LARGE_VOCAB, 77, LARGE_VOCAB + 1])
    found = jax.jit(lambda *arrays: cutoff(*arrays))(gaps, np.ones_like(gaps), counts)
    expected = np.pad(in_order, ((0, 0), (0, 1)), constant_values=np.inf)[range(6), counts - 1]
    np.testing.assert_array_equal(found[:, 0], expected)
    ranks = np.argsort(np.argsort(gaps, axis=1, kind="stable"), axis=1)
    marked = jax.jit(lambda *arrays: smallest(*arrays))(gaps, counts)
    np.testing.assert_array_equal(marked, ranks < counts[:, None])


@pytest.mark.parametrize("varied", ["high seed", "low seed", "sample_indices", "positions"])
def test_draws_follow_the_softmax_along_every_part_of_the_key(varied):
    count = 8000
    logits = 2 * np.random.default_rng(1).standard_normal((1, VOCAB), np.float32)
    values = np.arange(count) << (32 if varied == "high seed" else 0)
    key = {"seeds" if "seed" in varied else varied: values}
    tokens = choose(logits.repeat(count, 0), SamplingParams(temperature=0.8, top_k=30), **key)

    best = np.argsort(-logits[0])[:30]
    weights = np.exp(logits[0, best].astype(np.float64) / 0.8)
    counts = np.bincount(tokens, minlength=VOCAB)[best]
    assert counts.sum() == count
    assert stats.chisquare(counts, count * weights / weights.sum()).pvalue > 1e-3


@pytest.mark.parametrize("top_p", [1e-40, 0.7, 0.9, 1])
def test_top_p_draws_follow_transformers_distribution(top_p):
    count = 4000
    logits = 2 * np.random.default_rng(1).standard_normal((1, VOCAB), np.float32)
    params = SamplingParams(top_k=60, top_p=top_p)
    tokens = choose(logits.repeat(count, 0), params, positions=np.arange(count))

    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(60)(None, torch.tensor(logits).double()))
    expected = kept.softmax(1)[0].numpy()
    counts = np.bincount(tokens, minlength=VOCAB)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    if top_p > 0.1:
        assert stats.chisquare(counts[counts > 0], count * expected[counts > 0]).pvalue > 1e-3


# What version 0.1.0 samples from these logits, which a seed must go on giving.
RELEASED = [
    (
        SamplingParams(temperature=0.8),
        [2713, 17799, 8674, 13561, 13240, 15596, 6234, 19365, 8301, 3826, 12859, 16203],
    ),
    (
        SamplingParams(temperature=1.3, min_p=0.02),
        [2713, 17781, 8576, 13535, 5483, 15596, 6234, 19365, 8301, 3826, 12859, 18118],
    ),
    (
        SamplingParams(temperature=1.5, top_k=50),
        [2713, 15671, 8648, 13399, 5483, 15596, 6793, 19365, 8301, 3826, 12859, 18118],
    ),
    (
        SamplingParams(temperature=2, top_k=3000),
        [2713, 17799, 8576, 3930, 12468, 14981, 6326, 19335, 8269, 13133, 12859, 1053],
    ),
    (
        SamplingParams(top_p=0.5),
        [2713, 868, 10644, 13296, 6146, 15596, 5793, 19365, 8301, 3826, 12859, 2708],
    ),
    (
        SamplingParams(temperature=1.5, min_p=0.001, top_k=40, top_p=0.6),
        [2713, 868, 3617, 13399, 5483, 15596, 6793, 19365, 8301, 3826, 12859, 18118],
    ),
]


@pytest.mark.parametrize(
    "stages",
    [Stages.RANDOM, Stages.RANDOM | Stages.FILTER, Stages.ALL],
    ids=lambda stages: stages.name,
)
def test_a_seed_gives_the_released_tokens_in_every_chain_that_serves_it(form, stages):
    logits = 3 * np.random.default_rng(0).standard_normal((12, LARGE_VOCAB), np.float32)
    greedy = SamplingParams(temperature=0, top_k=3000), logits.argmax(axis=1).tolist()
    cases = [case for case in [*RELEASED, greedy] if stages_for(case[0]) in stages]
    params = [request for request, _ in cases for _ in logits]
    key = {"seeds": 2**40 + 5, "sample_indices": 1, "positions": np.arange(len(params)) % 12}
    tokens = choose(np.tile(logits, (len(cases), 1)), params, stages, **key)
    assert tokens.reshape(-1, 12).tolist() == [expected for _, expected in cases]
