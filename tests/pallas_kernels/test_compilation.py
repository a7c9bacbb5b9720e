"""The kernels compiled for each architecture. Nothing here runs on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

from pallas_kernels import why_not_on
from scripts.gpu.compiler.gpus import CARDS
from scripts.gpu.compiler_report import rows_apart
from tests.support.gpus import needs_compiler, needs_kernels
from tests.support.tiers import ci_runs

ALIKE = ("a100", "b200")  # to their generations' cards with less shared memory
LLAMA = r"kernel: \w+$"


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def has_producer(name):
    if name.startswith("decode"):
        return "head 512" in name or "latent" in name
    return name.startswith("prefill") or (name.startswith("sparse") and "head 256" not in name)


def check(card, only, count):
    rows = rows_apart(card, only)
    (generation, _) = CARDS[card].capability
    assert len(rows) == count
    for row in rows:
        name = row["kernel"]
        assert row["architecture"] == CARDS[card].architecture
        assert row["spilled bytes"] == 0, name
        assert row["blocks a multiprocessor"] >= (2 if name == "W4A16" else 1), name
        assert not row["serialized"], name
        expected = [
            "HGMMA" if generation == 9 else "HMMA",
            "UTMALDG" if generation > 8 else "LDGSTS",
        ]
        if generation == 9 and has_producer(name):
            expected.append("USETMAXREG")
            # With fewer, a warpgroup would wait for ever for the registers that it asks for.
            assert row["registers"] == {384: 168, 512: 128}[row["threads"]]
        assert row["uses"] == expected, name


@needs_compiler
@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=[pytest.mark.exhaustive] * (card in ALIKE)) for card in CARDS]
)
def test_kernels_for_llamas_heads(card):
    check(card, LLAMA, count=5)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "only", "count"),
    [
        ("h100", "(prefill, (head 96|invariant)|decode, head 256|FP8, 8192|experts, 64)", 5),
        *(exhaustive(card, ".*,", 25) for card in CARDS),
    ],
)
def test_kernels_for_other_shapes(card, only, count):
    check(card, f"kernel: {only}", count)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "only", "count"),
    [
        ("h100", r"prefill \(latent \+ invariant", 1),  # It has the fewest registers to spare.
        ("h100", r"(prefill|decode) \(fp8\)", 2),
        *(exhaustive(card, r".* \(fp8", 10) for card in CARDS),
        *(exhaustive(card, r".* \((sinks|head 256)", 13) for card in CARDS),
        *(exhaustive(card, r".* \((head 512|latent)", 14) for card in ("a100", "h100", "b200")),
    ],
)
def test_kernels_with_sinks_wide_heads_or_fp8(card, only, count):
    check(card, f"kernel: {only}", count)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_the_widest_kernels_are_refused_on_cards_with_little_shared_memory(card):
    capability = ".".join(map(str, card.capability))
    device = SimpleNamespace(device_kind=card.name, compute_capability=capability)
    assert why_not_on(device, 256) is None
    assert (why_not_on(device, 512) is None) == (card.shared_memory_kib > 100)


@needs_compiler
@pytest.mark.parametrize("card", ci_runs(["h100"], CARDS))
def test_the_gated_delta_kernel_keeps_its_heads_in_registers(card):
    (row,) = rows_apart(card, "kernel: gated delta")
    assert (row["architecture"], row["spilled bytes"]) == (CARDS[card].architecture, 0)
    assert row["blocks a multiprocessor"] >= 3


@needs_kernels
@pytest.mark.parametrize("columns", [32, 64])
def test_accumulators_and_left_operands_order_a_threads_elements_alike(columns):
    """`mma_from_registers` relies on it, and the interpreter has no layouts."""
    from jax.experimental.pallas.mosaic_gpu import Layout

    def by_thread(layout):
        """[warp, lane, element] of flat positions in the array."""
        shape = layout.tiling.tile_shape((64, columns))
        rows, places = layout.tiling.untile_indices(tuple(np.indices(shape)))
        axes = [axis for axis in layout.warp_dims + layout.lane_dims if isinstance(axis, int)]
        return np.moveaxis(rows * columns + places, axes, range(len(axes))).reshape(4, 32, -1)

    np.testing.assert_array_equal(
        by_thread(Layout.WGMMA.to_mgpu()), by_thread(Layout.MMA_LHS("bfloat16").to_mgpu())
    )
