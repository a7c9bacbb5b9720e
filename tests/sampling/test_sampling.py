"""Filters against transformers' processors, and draws against their exact distribution."""

import jax
import numpy as np
import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxinfer.sampling import draw, filters

VOCAB = 1000
REAL = np.ones(VOCAB, bool)


def filtered(logits, temperature, min_p, top_k, top_p):
    def each(value):
        return np.full(len(logits), value, np.float32)

    gaps = filters.temper(logits, REAL, each(temperature), each(min_p))
    return filters.keep_top_p(filters.keep_top_k(gaps, each(top_k)), each(top_p))


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [(1, 0, 50, 1), (0.7, 0, 0, 0.9), (2, 0.05, 0, 1), (1.5, 0.001, 40, 0.8), (1, 0, 999, 0.01)],
)
def test_filters_keep_what_transformers_keeps(temperature, min_p, top_k, top_p):
    logits = 3 * np.random.default_rng(0).standard_normal((16, VOCAB), np.float32)
    expected = torch.tensor(logits).double() / temperature
    for warp in (
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or VOCAB),
        TopPLogitsWarper(top_p),
    ):
        expected = warp(None, expected)
    gaps = filtered(logits, temperature, min_p, top_k, top_p)
    np.testing.assert_allclose(jax.nn.log_softmax(-gaps), expected.log_softmax(1), atol=1e-4)


@pytest.mark.parametrize("varied", range(4), ids=["high seed", "low seed", "index", "position"])
def test_draws_follow_the_softmax_along_every_part_of_the_key(varied):
    count = 8000
    logits = 2 * np.random.default_rng(1).standard_normal((1, VOCAB), np.float32)
    gaps = filtered(logits, 0.8, 0, 30, 1)
    sources = np.full((count, 4), 7, np.uint32)
    sources[:, varied] = np.arange(count)
    tokens = jax.jit(draw.draw)(gaps.repeat(count, 0), np.ones(count, np.float32), sources)

    best = np.argsort(-logits[0])[:30]
    weights = np.exp(logits[0, best].astype(np.float64) / 0.8)
    counts = np.bincount(tokens, minlength=VOCAB)[best]
    assert counts.sum() == count
    assert stats.chisquare(counts, count * weights / weights.sum()).pvalue > 1e-3


@pytest.mark.parametrize("top_p", [1e-40, 0.7, 0.9, 1])
def test_top_p_draws_follow_transformers_distribution_in_both_forms(top_p, monkeypatch):
    count = 4000
    logits = 2 * np.random.default_rng(1).standard_normal((1, VOCAB), np.float32)
    gaps, ones = filtered(logits, 1, 0, 60, 1).repeat(count, 0), np.ones(count, np.float32)
    sources = np.full((count, 4), 7, np.uint32)
    sources[:, 3] = np.arange(count)
    tokens = jax.jit(draw.draw)(gaps, ones, sources, top_p * ones)

    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(60)(None, torch.tensor(logits).double()))
    expected, counts = kept.softmax(1)[0].numpy(), np.bincount(tokens, minlength=VOCAB)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    if top_p > 0.1:
        assert stats.chisquare(counts[counts > 0], count * expected[counts > 0]).pvalue > 1e-3
    if top_p == 1:  # so a neighbour's top-p changes nothing
        np.testing.assert_array_equal(tokens, jax.jit(draw.draw)(gaps, ones, sources))

    monkeypatch.setattr("jaxinfer.sampling.rows.for_cpu", lambda: False)
    as_on_a_gpu = jax.jit(lambda *rows: draw.draw(*(row[:200] for row in rows)))
    np.testing.assert_array_equal(as_on_a_gpu(gaps, ones, sources, top_p * ones), tokens[:200])


def test_sampling_never_sorts():
    def sample(logits, sources):
        return draw.draw(filtered(logits, 1, 0.1, 5, 1), logits[:, 0], sources, logits[:, 1])

    program = jax.jit(sample).lower(np.zeros((2, VOCAB), np.float32), np.zeros((2, 4), np.uint32))
    assert "stablehlo.sort" not in program.as_text()
