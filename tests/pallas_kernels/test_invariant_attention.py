"""Batch-invariant attention gives a query the same bits however its step is batched and split."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import decode_attention, prefill_attention
from pallas_kernels.gpu.tuning import current_tuning, tuned
from scripts.gpu.emulator import emulating
from tests.support.attention import TOLERANCE, Case, make_batch, plain_attention, run, unpaged
from tests.support.gpus import FORMS, GPUS, needs_compiler

LENGTH = 900
CHUNK = 300
# Without a window, the segments start at 0, 128, 256, 384, 512 and 768.
SHORT_SEGMENTS = {"segment_keys": 128, "segment_doublings": (512,), "min_split_keys": 64}
CASES = {
    "head 128": Case(group=3, head_size=128, dtype="float16"),
    "window": Case(group=3, kv_heads=2, page_size=32, window=333, dtype="float16"),
    "head 96, short window": Case(group=1, head_size=96, page_size=16, window=70),
    "head 256, soft cap": Case(group=2, head_size=256, soft_cap=2.0, dtype="float16"),
    "sinks": Case(group=3, has_sinks=True, dtype="float16"),
    "sinks, window": Case(group=3, kv_heads=2, window=128, has_sinks=True, dtype="float16"),
    "head 512": Case(group=1, head_size=512, dtype="float16"),
    "latent": Case(group=2, head_size=576, value_size=512, dtype="float16"),
}


class Step(NamedTuple):
    """A step in which each sequence is a prefix of the same one, and has as many new tokens."""

    is_decode: bool
    lengths: list[int]
    tokens: int
    max_splits: int  # With 1, a job folds every segment. With more, the merge folds the later ones.

    @property
    def positions(self):
        return np.concatenate([np.arange(end - self.tokens, end) for end in self.lengths])


WHOLE_CHUNK = Step(False, [LENGTH], CHUNK, max_splits=1)
ONE_ROW = Step(True, [LENGTH], 1, max_splits=128)
SIXTEEN_ROWS = Step(True, [601, 640, 641, 767, 768, 769, *range(720, 901, 20)], 1, max_splits=2)
# A tile of each of these crosses position 768, so its first rows cannot see its last segment.
DRAFTS = Step(True, [770, 645, 900], 5, max_splits=3)
SHORT_CHUNKS = Step(False, [779, 650], 16, max_splits=128)
MANY_ROWS = Step(True, list(range(LENGTH - CHUNK + 1, LENGTH + 1)), 1, max_splits=128)


class Sequence:
    """One sequence's pages, and the queries of its last `CHUNK` tokens."""

    def __init__(self, case):
        self.case = case
        self.queries, self.pages, (self.table,), _ = make_batch(case, [LENGTH], [CHUNK])
        if case.window is None and case.value_size is None:
            # Two segments' large values cancel two others'. That leaves the fold's last bits in the
            # output, where rounding to 16 bits would otherwise hide them.
            first, second = np.split(self.table[: 512 // case.page_size], 2)
            self.pages[first, :, 1] *= 256
            self.pages[second] = self.pages[first]
            self.pages[second, :, 1] *= -1

    def expected(self):
        kv = unpaged(self.pages, self.table, LENGTH).transpose(2, 0, 1, 3)
        return plain_attention(self.case, np.float64(self.queries), kv)

    def attend(self, step, version):
        options = dataclasses.replace(self.case.options, batch_invariant=True)
        sinks = self.case.sinks
        num_sequences = len(step.lengths)
        queries = self.queries[step.positions - LENGTH]
        cache = self.pages, np.tile(self.table, (num_sequences, 1)), np.int32(step.lengths)

        def operation(backend, queries, *cache):
            with tuned(current_tuning()._replace(**SHORT_SEGMENTS, max_splits=step.max_splits)):
                if step.is_decode:
                    by_sequence = queries.reshape(num_sequences, -1, *queries.shape[1:])
                    return decode_attention(by_sequence, *cache, options, backend, sinks=sinks)
                starts = step.tokens * jnp.arange(num_sequences + 1)
                return prefill_attention(queries, *cache, starts, options, backend, sinks=sinks)

        return run(version, operation, queries, *cache).reshape(*queries.shape[:2], -1)


def exhaustive(*values, **settings):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **settings)


@needs_compiler
@pytest.mark.parametrize(
    ("card", "case", "steps"),
    [
        pytest.param("h100", "head 128", [ONE_ROW, SIXTEEN_ROWS], id="1 and 16 rows"),
        exhaustive("h100", "head 128", [MANY_ROWS], id="300 rows"),
        *(
            exhaustive(card, case, [SIXTEEN_ROWS, DRAFTS, SHORT_CHUNKS], id=f"{card}, {case}")
            for card in ("h100", "a100", "b200")
            for case in CASES
        ),
    ],
)
def test_a_query_has_the_same_bits_as_in_a_chunk_of_300(card, case, steps):
    sequence = Sequence(CASES[case])
    with emulating(card) as launches:
        whole = sequence.attend(WHOLE_CHUNK, "mosaic")
        np.testing.assert_allclose(whole, sequence.expected(), atol=TOLERANCE[CASES[case].dtype])
        for step in steps:
            output = sequence.attend(step, "mosaic")
            np.testing.assert_array_equal(output, whole[step.positions - LENGTH], err_msg=str(step))
    assert launches["pallas_kernels.paged_attention.merge"] == len(steps)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("case", "step"),
    [
        ("head 128", Step(False, [790, 650], 25, max_splits=2)),
        *(exhaustive(case, DRAFTS) for case in ("window", "sinks", "head 512", "latent")),
    ],
)
def test_interpreted_folds_and_merges_have_no_race(case, step, form, monkeypatch):
    # With so few multiprocessors, a thread block uses its running output for several jobs.
    monkeypatch.setitem(GPUS, form, GPUS[form]._replace(multiprocessors=3))
    monkeypatch.setattr(
        "pallas_kernels.paged_attention.plan._busiest_block_cost",
        lambda shape, num_rows, first_block, num_blocks, splits, first_item: -splits.sum(),
    )
    sequence = Sequence(CASES[case])
    expected = sequence.expected()[step.positions - LENGTH]
    np.testing.assert_allclose(sequence.attend(step, form), expected, atol=TOLERANCE["float16"])
