"""The attention planner's work items, against the definition of causal attention."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import AttentionOptions, pages_shape
from pallas_kernels.gpu.architecture import H100, Gpu, interpreting
from pallas_kernels.gpu.tuning import TUNINGS, tuned
from tests.support.gpus import needs_kernels

pytestmark = needs_kernels


def planner(queries, kv_heads, sequences, max_keys, gpu=H100, **options):
    """Returns the plan's shape, and a function from lengths and new tokens to the plan."""
    from pallas_kernels.paged_attention.mosaic import configure
    from pallas_kernels.paged_attention.plan import make_plan

    pages = pages_shape(1, kv_heads, 64, 128)
    with interpreting(gpu):
        _, shape = configure(
            (*queries, 128), pages, (sequences, max_keys // 64), AttentionOptions(1.0, **options)
        )
    compiled = jax.jit(functools.partial(make_plan, shape))

    def plan(lengths, sizes):
        padding = (0, sequences - len(lengths))
        starts = np.cumsum([0, *np.pad(sizes, padding)], dtype=np.int32)
        return jax.device_get(compiled(np.pad(np.int32(lengths), padding), starts))

    return shape, plan


def live(fields, count):
    return [type(fields)(*entry) for entry in zip(*fields, strict=True)][: count[0]]


@pytest.mark.parametrize(
    ("group", "window", "gpu", "decode_tokens"),
    [(1, None, Gpu(9, 40), 0), (7, 900, Gpu(8, 108), 0), (3, 700, H100, 5), (71, None, H100, 1)],
)
def test_work_items_cover_each_visible_key_of_each_query_once(group, window, gpu, decode_tokens):
    sequences = 6
    max_keys = 2048
    tokens = 6 * (decode_tokens or 50)
    queries = (sequences, decode_tokens) if decode_tokens else (tokens,)
    shape, make_plan = planner((*queries, 2 * group), 2, sequences, max_keys, gpu, window=window)
    rng = np.random.default_rng(group)
    num_splits = 0
    for _ in range(20):
        sizes = decode_tokens or rng.choice([0, 1, 1, 17, 50], sequences)
        sizes = np.broadcast_to(sizes, sequences)
        lengths = np.maximum(max_keys ** rng.random(sequences) ** 0.3, sizes).astype(int)
        lengths[(sizes == 0) | (rng.random(sequences) < 0.2)] = 0
        plan = make_plan(lengths, sizes)
        items = live(plan.items, plan.num_items)
        assert not plan.items.num_blocks[len(items) :].any()

        owner = np.repeat(np.arange(sequences), sizes * group)
        position_rows = np.concatenate(
            [
                np.arange((end - n) * group, end * group)
                for end, n in zip(lengths, sizes, strict=True)
            ]
        )
        visits = np.zeros((len(owner), max_keys), np.int8)
        for item in items:
            rows = slice(item.query_row, item.query_row + item.num_rows)
            assert item.num_blocks > 0
            assert 0 < item.num_rows <= shape.tile_rows
            assert (owner[rows] == item.sequence).all()
            assert (item.position_row, item.length) == (
                position_rows[rows][0],
                lengths[item.sequence],
            )
            first_key = item.first_block * shape.block_keys
            visits[rows, first_key : first_key + item.num_blocks * shape.block_keys] += 1
        distances = (position_rows // group)[:, None] - np.arange(max_keys)
        visible = (distances >= 0) & (distances < (window or max_keys))
        assert (visits[visible] == 1).all()

        # Splits of one tile differ by a block, so the order holds to within one.
        blocks = plan.items.num_blocks
        assert (blocks <= np.minimum.accumulate(blocks) + 1).all()
        check_merges(shape, plan)
        num_splits += plan.num_merges[0]
    assert num_splits > 10


def check_merges(shape, plan):
    """A tile has one item that writes its output, or one merge of exactly its items' partials."""
    partials_by_tile = {}
    for item in live(plan.items, plan.num_items):
        partials_by_tile.setdefault((item.query_row, item.num_rows), []).append(item.partial)
    merged = {
        (merge.query_row, merge.num_rows): list(merge.first_partial + np.arange(merge.num_partials))
        for merge in live(plan.merges, plan.num_merges)
    }
    assert merged == {tile: slots for tile, slots in partials_by_tile.items() if slots != [-1]}
    slots = [slot for tile_slots in merged.values() for slot in tile_slots]
    assert sorted(slots) == list(range(len(slots)))
    assert len(slots) <= shape.max_partials


def test_a_large_prefill_is_not_split_and_launches_no_idle_thread_block():
    from scripts.gpu.compiler.attention_counts import keys_by_thread_block

    shape, make_plan = planner((8192, 32), 8, 256, 131072)
    for lengths, sizes in [([8192], [8192]), ([131072], [8192]), ([1024] * 8, [1024] * 8)]:
        plan = make_plan(lengths, sizes)
        keys = keys_by_thread_block(shape, plan)
        assert plan.num_merges == 0
        assert len(keys) == H100.multiprocessors
        assert keys.max() < 1.1 * keys.mean()

    # Beside a prompt, only the long decode row is.
    plan = make_plan([131072, 1024], [1, 1024])
    assert [merge.num_rows for merge in live(plan.merges, plan.num_merges)] == [4]


def test_a_long_decode_row_beside_a_short_prompt_is_spread_over_the_card():
    from scripts.gpu.compiler.attention_counts import keys_by_thread_block

    shape, make_plan = planner((256, 32), 8, 256, 131072)
    keys = keys_by_thread_block(shape, make_plan([65536, 200], [1, 200]))
    assert keys.max() < 1.2 * keys.sum() / H100.multiprocessors


def test_random_decode_batches_are_balanced():
    from scripts.gpu.compiler.attention_counts import keys_by_thread_block

    shape, make_plan = planner((64, 1, 32), 8, 64, 131072)
    rng = np.random.default_rng(0)
    for sequences in range(1, 65):
        lengths = np.minimum(16384 * rng.lognormal(0, sequences % 2, sequences), 131072)
        keys = keys_by_thread_block(shape, make_plan(lengths, [1] * sequences))
        assert keys.max() < 1.5 * keys.mean()


def segment_starts(window):
    """The default segments, up to a million keys."""
    if window:
        return np.arange(0, 1 << 21, 1024)
    ends = [0, 1 << 14, 1 << 16, 1 << 17, 1 << 18, 1 << 19, 1 << 21]
    return np.concatenate([np.arange(*ends[n : n + 2], 1024 << n) for n in range(6)])


@pytest.mark.parametrize(
    ("window", "gpu"), [(None, H100), pytest.param(5000, Gpu(8, 108), marks=pytest.mark.exhaustive)]
)
def test_an_invariant_plan_splits_between_segments_and_gives_each_its_own_rows(window, gpu):
    shape, make_plan = planner((512, 8), 2, 6, 1 << 20, gpu, window=window, batch_invariant=True)
    starts = segment_starts(window) // shape.block_keys
    rng = np.random.default_rng(0)
    num_merges = 0
    for _ in range(50):
        sizes = rng.choice([0, 1, 1, 17, 85], 6)
        lengths = np.maximum(2 ** rng.uniform(8, 20, 6), sizes).astype(int) * (sizes > 0)
        plan = make_plan(lengths, sizes)
        merges = {merge.query_row: merge for merge in live(plan.merges, plan.num_merges)}
        num_merges += len(merges)
        tiles = {}
        for item in live(plan.items, plan.num_items):
            tiles.setdefault(item.query_row, []).append(item)
        assert sum(first.num_rows for first, *_ in tiles.values()) == 4 * sizes.sum()

        end_of_partials = 0
        for query_row, (first, *later) in sorted(tiles.items()):
            first_key = max(0, first.position_row // 4 - window + 1) if window else 0
            assert first.first_block == first_key // shape.block_keys
            assert first.num_blocks > 0
            assert first.partial == (end_of_partials if later else -1)
            end = first.first_block + first.num_blocks
            count = 1
            for item in later:
                assert item.first_block == end
                assert item.first_block in starts
                assert item.num_blocks > 0
                assert item.partial == first.partial + count * first.num_rows
                end += item.num_blocks
                count += ((item.first_block <= starts) & (starts < end)).sum()
            assert end - 1 == (first.position_row + first.num_rows - 1) // 4 // shape.block_keys
            if later:
                assert merges.pop(query_row)[1:] == (first.num_rows, first.partial, count)
                end_of_partials += count * first.num_rows
        assert not merges
        assert end_of_partials <= shape.partial_rows
    assert num_merges > 50


def test_an_invariant_plan_spreads_a_long_decode_in_little_memory():
    from scripts.gpu.compiler.attention_counts import keys_by_thread_block

    shape, make_plan = planner((8192, 32), 8, 256, 1 << 20, batch_invariant=True)
    assert shape.partial_rows * 8 * (128 + 8) * 4 < 100 << 20
    for lengths, sizes in [([65536, 200], [1, 200]), ([1 << 20], [8192]), ([1 << 20], [128])]:
        keys = keys_by_thread_block(shape, make_plan(lengths, sizes))
        assert keys.max() < 1.2 * keys.sum() / H100.multiprocessors


def test_a_decode_gets_room_for_its_partial_results_before_a_prompt():
    with tuned(TUNINGS[9]._replace(max_partial_rows=8 * 1000)):
        _, make_plan = planner((256, 32), 8, 4, 1 << 18, batch_invariant=True)
    plan = make_plan([60000, 1 << 18], [64, 1])
    assert [merge.num_rows for merge in live(plan.merges, plan.num_merges)] == [4]
