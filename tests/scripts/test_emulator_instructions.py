"""The emulator's instructions, against values worked out from the PTX manual's definitions."""

import struct

import numpy as np
import pytest

from scripts.gpu.emulator import KernelFault, Unsupported, grid
from scripts.gpu.emulator.memory import buffer_address
from scripts.gpu.emulator.tensor_map import TensorMap
from tests.support.ptx import run_ptx

THREAD = np.arange(128)
LANE = THREAD % 32
WARP_START = THREAD - LANE
POISON = 0xFFFFFFFF
NAN = float("nan")
AS_FLAG = "; selp.b32 %r0, 1, 0, %p0"
FROM_HALF = "; cvt.u32.u16 %r0, %h0"


def bits(value):
    if isinstance(value, float):
        return struct.unpack("I", struct.pack("f", value))[0]
    return value % 2**32


@pytest.mark.parametrize(
    ("code", "inputs", "expected"),
    [
        ("add.s32 %r0, %r1, -1", [-(2**31)], 2**31 - 1),
        ("mul.lo.s32 %r0, %r1, %r2", [-3, 5], -15),
        ("mul.hi.s32 %r0, %r1, %r2", [-(2**30), 12], -3),
        ("mul.hi.u32 %r0, %r1, %r2", [2**32 - 1, 2**32 - 1], 2**32 - 2),
        ("mov.b64 %d0, -1; mul.hi.u64 %d0, %d0, 7; cvt.u32.u64 %r0, %d0", [], 6),
        ("mad.wide.s32 %d0, %r1, %r2, 1; mov.b64 {_, %r0}, %d0", [-(2**20), 2**20], -256),
        ("div.s32 %r0, %r1, %r2", [-7, 2], -3),
        ("div.u32 %r0, %r1, %r2", [2**32 - 1, 2], 2**31 - 1),
        ("rem.s32 %r0, %r1, %r2", [-7, 2], -1),
        ("abs.s32 %r0, %r1; neg.s32 %r0, %r0", [-7], -7),
        ("min.s32 %r0, %r1, %r2", [-1, 1], -1),
        ("min.u32 %r0, %r1, %r2", [-1, 1], 1),
        ("shr.s32 %r0, %r1, %r2", [-8, 40], -1),
        ("shr.u32 %r0, %r1, %r2", [-8, 28], 15),
        ("shl.b32 %r0, %r1, %r2", [1, 32], 0),
        ("shf.l.wrap.b32 %r0, %r1, %r2, 40", [0xAB000000, 0x12], 0x12AB),
        ("shf.r.clamp.b32 %r0, %r1, %r2, 40", [5, 9], 9),
        ("lop3.b32 %r0, %r1, %r2, %r3, 0xEA", [0b1100, 0b1010, 0b0001], 0b1001),
        ("prmt.b32 %r0, %r1, %r2, 0xF470U", [0x33221100, 0x87665544], 0xFF448700),
        ("bfe.u32 %r0, %r1, 4, 8", [0xABCD], 0xBC),
        ("bfe.s32 %r0, %r1, 4, 8", [0xABCD], 0xBC - 256),
        ("bfi.b32 %r0, %r1, %r2, 4, 8", [0x123, 0xABCD], 0xA23D),
        ("popc.b32 %r0, %r1", [0xF011], 6),
        ("clz.b32 %r0, %r1", [0x1000], 19),
        ("bfind.u32 %r0, %r1", [0x1001], 12),
        ("bfind.shiftamt.u32 %r0, %r1", [0], -1),
        ("brev.b32 %r0, %r1", [0x103], 0xC0800000),
        ("mov.b32 {%h0, %h1}, %r1; mov.b32 %r0, {%h1, %h0}", [0x11112222], 0x22221111),
        ("mov.b32 %r0, %r7", [], POISON),
        ("ld.global.s8 %r0, [%row+4]", [0x180], -128),
        ("ld.global.u16 %r0, [%row+6]", [0x80010000], 0x8001),
        # Rounding the product first would lose its last term and give 0.
        ("fma.rn.f32 %r0, %r1, %r1, %r2", [1 + 2**-12, -1 - 2**-11], 2.0**-24),
        ("fma.rm.f32 %r0, %r1, %r1, %r2", [1.375, 2.0**23], 2.0**23 + 1),
        ("add.rp.f32 %r0, %r1, %r2", [1.0, 2.0**-30], 1 + 2**-23),
        ("div.full.f32 %r0, %r1, 0f40800000", [3.0], 0.75),
        ("ex2.approx.f32 %r0, %r1", [-130.0], 2.0**-130),
        ("ex2.approx.ftz.f32 %r0, %r1", [-130.0], 0.0),
        ("rsqrt.approx.f32 %r0, %r1", [16.0], 0.25),
        ("add.sat.f32 %r0, %r1, %r1", [0.75], 1.0),
        ("copysign.f32 %r0, %r1, %r2", [-1.0, 3.0], -3.0),
        ("max.f32 %r0, %r1, %r2", [NAN, 1.0], 1.0),
        ("max.NaN.f32 %r4, %r1, %r2; testp.notanumber.f32 %p0, %r4" + AS_FLAG, [NAN, 1.0], 1),
        ("max.f32 %r0, %r1, %r2, %r3", [1.0, 2.0, 3.0], 3.0),
        ("mul.bf16x2 %r0, %r1, %r2", [0x40003FC0, 0xC0404000], 0xC0C04040),
        ("fma.rn.relu.f16x2 %r0, %r1, %r1, %r2", [0x40003C00, 0x3C00C400], 0x45000000),
        ("setp.ne.f32 %p0, %r1, %r2" + AS_FLAG, [NAN, 1.0], 0),
        ("setp.geu.f32 %p0, %r1, %r2" + AS_FLAG, [NAN, 1.0], 1),
        ("setp.lt.u32 %p0, %r1, %r2" + AS_FLAG, [-1, 1], 0),
        ("mov.pred %p2, 0; setp.lt.and.s32 %p1|%p0, %r1, %r2, !%p2" + AS_FLAG, [1, -1], 1),
        ("setp.lt.f16x2 %p1|%p0, %r1, %r2" + AS_FLAG, [0x3C004000, 0x40003C00], 1),
        ("cvt.rn.bf16x2.f32 %r0, %r1, %r2", [1 + 3 * 2**-8, 2 + 2**-7], 0x3F824000),
        ("cvt.rz.bf16.f32 %h0, %r1" + FROM_HALF, [-1 - 3 * 2**-8], 0xBF81),
        ("cvt.rp.f16.f32 %h0, %r1" + FROM_HALF, [1 + 2**-20], 0x3C01),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r2" + FROM_HALF, [1e4, -1.0], 0x7EB8),
        ("mov.b16 %h0, 0x7EB8; cvt.rn.f16x2.e4m3x2 %r0, %h0", [], 0x5F00BC00),
        ("cvt.rzi.s32.f32 %r0, %r1", [-2.75], -2),
        ("cvt.rni.s32.f32 %r0, %r1", [2.5], 2),
        ("cvt.rzi.s32.f32 %r0, %r1", [1e20], 2**31 - 1),
        ("cvt.rzi.u32.f32 %r0, %r1", [NAN], 0),
        ("cvt.rmi.f32.f32 %r0, %r1", [-2.25], -3.0),
        ("cvt.rn.f32.s32 %r0, %r1", [-5], -5.0),
        ("cvt.s32.s8 %r0, %r1", [0x1FE], -2),
        ("cvt.sat.u8.s32 %r0, %r1", [300], 255),
    ],
)
def test_scalar_instruction(code, inputs, expected):
    assert set(run_ptx(code + ";", *map(bits, inputs)).tolist()) == {bits(expected)}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1", THREAD ^ 5),
        ("shfl.sync.idx.b32 %r0, %thread, 3, 31, -1", WARP_START + 3),
        ("shfl.sync.idx.b32 %r0, %thread, 3, 0x181F, -1", THREAD // 8 * 8 + 3),
        ("shfl.sync.up.b32 %r0, %thread, 2, 0, -1", np.where(LANE < 2, THREAD, THREAD - 2)),
        ("shfl.sync.down.b32 %r4|%p0, %thread, 2, 31, -1" + AS_FLAG, LANE < 30),
        ("vote.sync.ballot.b32 %r0, %p1, -1", np.repeat([POISON, 0xFF, 0, 0], 32)),
        ("vote.sync.all.pred %p0, %p1, -1" + AS_FLAG, THREAD < 32),
        ("vote.sync.any.pred %p0, %p1, -1" + AS_FLAG, THREAD < 64),
        ("vote.sync.uni.pred %p0, %p1, -1" + AS_FLAG, WARP_START != 32),
        ("redux.sync.add.s32 %r0, %thread, -1", 32 * WARP_START + 496),
        ("redux.sync.max.u32 %r0, %thread, -1", WARP_START + 31),
        ("elect.sync _|%p0, -1" + AS_FLAG, LANE == 0),
        ("@%p1 activemask.b32 %r0", np.repeat([POISON, 0xFF, 0], [32, 8, 88])),
    ],
)
def test_warp_instruction(code, expected):
    np.testing.assert_array_equal(run_ptx(f"setp.lt.u32 %p1, %thread, 40; {code};"), expected)


def test_a_matrix_transposed_in_registers():
    """Each element holds 8 * row + column, and a lane holds two neighbors of a row."""
    found = run_ptx("movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;", 2 * LANE * 0x10001 + 0x10000)
    transposed = np.arange(64).reshape(8, 8).T.ravel()
    np.testing.assert_array_equal(found.copy().view(np.uint16), np.tile(transposed, 4))


def test_lanes_that_loop_different_times_meet_again_at_a_shuffle():
    """The loop lies after the shuffle, so program order alone would not bring them together."""
    code = """
        bra LOOP;
    JOIN:
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
        bra END;
    LOOP:
        setp.eq.u32 %p0, %r1, 0;
        @%p0 bra JOIN;
        add.u32 %r0, %r0, %r1;
        sub.u32 %r1, %r1, 1;
        bra LOOP;
    END:
    """
    counts = THREAD % 7
    np.testing.assert_array_equal(run_ptx(code, counts), (counts * (counts + 1) // 2)[THREAD ^ 1])


def test_a_masked_store_checks_and_writes_only_its_active_lanes():
    table = np.zeros(5, np.uint32)
    code = "setp.lt.u32 %p0, %thread, 3; mad.wide.u32 %d0, %thread, 4, %table;"
    run_ptx(code + "@%p0 st.b32 [%d0], %r1;", THREAD + 10, table=table)
    assert table.tolist() == [10, 11, 12, 0, 0]


def test_a_barrier_orders_two_warpgroups():
    code = """
        mad.lo.u32 %r4, %thread, 4, %smem;
        st.shared.b32 [%r4], %thread;
        BARRIER
        xor.b32 %r4, %thread, 128;
        mad.lo.u32 %r4, %r4, 4, %smem;
        ld.shared.b32 %r0, [%r4];
    """
    found = run_ptx(code.replace("BARRIER", "bar.sync 0;"), threads=256)
    np.testing.assert_array_equal(found, np.arange(256) ^ 128)
    assert POISON in run_ptx(code.replace("BARRIER", ""), threads=256)


def test_atomics_give_each_thread_its_own_ticket():
    table = np.zeros(2, np.uint32)
    code = """
        st.shared.b32 [%smem], 0;
        bar.sync 0;
        atom.shared.add.u32 %r0, [%smem], 1;
        red.relaxed.gpu.global.add.f32 [%table], 0f3F000000;
        atom.global.cas.b32 %r4, [%table+4], 0, 7;
        setp.eq.u32 %p0, %r4, 0;
        @%p0 red.global.add.u32 [%table+4], 100;
    """
    assert sorted(run_ptx(code, table=table, blocks=3)) == list(range(128))
    assert table.tolist() == [bits(3 * 128 * 0.5), 107]


COPY_TWO_GROUPS = """
    st.shared.v2.b32 [%smem], {0, 0};
    cp.async.ca.shared.global [%smem], [%table], 4;
    cp.async.commit_group;
    cp.async.ca.shared.global [%smem+4], [%table+4], 4, 2;
    cp.async.commit_group;
"""


@pytest.mark.parametrize(
    ("groups_left", "expected"), [(2, [POISON, POISON]), (1, [5, POISON]), (0, [5, 0x5678])]
)
def test_cp_async_lands_only_the_groups_that_are_waited_for(groups_left, expected):
    table = np.uint32([5, 0x12345678])
    code = f"""{COPY_TWO_GROUPS}
        cp.async.wait_group {groups_left};
        ld.shared.b64 %d0, [%smem];
        st.global.b64 [%table], %d0;
        cp.async.wait_all;
    """
    run_ptx(code, table=table)
    assert table.tolist() == expected


START_BARRIER = """
    setp.eq.u32 %p0, %thread, 0;
    @%p0 mbarrier.init.shared.b64 [%smem+512], 1;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%smem+512], 32;
"""
BULK_LOAD = f"""{START_BARRIER}
    @%p0 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes
        [%smem], [%table], 32, [%smem+512];
"""
WAIT = "mbarrier.try_wait.parity.shared.b64 %p1, [%smem+512], 0;"


def test_a_bulk_load_lands_when_its_barrier_is_waited_for():
    table = np.arange(8, dtype=np.uint32)
    read = "ld.shared.b32 %r0, [%smem+28];"
    assert run_ptx(BULK_LOAD + WAIT + read, table=table)[0] == 7
    assert run_ptx(BULK_LOAD + read + WAIT, table=table)[0] == POISON


def test_a_bulk_store_is_poisoned_where_its_source_changes_before_the_wait():
    table = np.zeros(4, np.uint32)
    code = """
        setp.eq.u32 %p0, %thread, 0;
        st.shared.v4.b32 [%smem], {1, 2, 3, 4};
        @%p0 cp.async.bulk.global.shared::cta.bulk_group [%table], [%smem], 16;
        cp.async.bulk.commit_group;
        st.shared.v2.b32 [%smem+8], {5, 6};
        cp.async.bulk.wait_group.read 0;
    """
    run_ptx(code, table=table)
    assert table.tolist() == [1, 2, POISON, POISON]


def load_box(row):
    """Loads two rows of a [3, 4] tensor."""
    code = f"""{START_BARRIER}
        cvta.param.u64 %d0, table_pointer;
        @%p0 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [%smem], [%d0+128, {{0, {row}}}], [%smem+512];
        {WAIT}
        mad.lo.u32 %r4, %thread, 4, %smem;
        ld.shared.b32 %r0, [%r4];
    """
    tensor = TensorMap(buffer_address(1), np.dtype("uint32"), (3, 4), (4, 1), (2, 4), 16)
    return run_ptx(code, table=np.arange(12, dtype=np.uint32), tensor_map=tensor)[:8].tolist()


def test_a_tensor_box_may_hang_over_the_edge_but_not_miss_the_tensor():
    assert load_box(2) == [8, 9, 10, 11, 0, 0, 0, 0]
    with pytest.raises(KernelFault, match="out of bounds"):
        load_box(3)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("ld.global.b32 %r0, [%table+256];", "out of bounds: bytes 256 to 260 of table"),
        ("st.global.b32 [%table+-4], 0;", "out of bounds: bytes -4 to 0 of table"),
        ("ld.shared.b32 %r0, [%smem+1024];", "out of bounds: .* of shared memory"),
        ("ld.global.b32 %r0, [%d0];", "in no buffer"),
        ("ld.global.b64 %d0, [%table+4];", "misaligned"),
        ("st.param.b32 [table_pointer], 0;", "read-only"),
        ("bar.sync 1, 256;", "deadlock: .* at `bar.sync 1, 256`"),
        (START_BARRIER + WAIT, "deadlock: .* at `mbarrier.try_wait"),
        (START_BARRIER + "mbarrier.arrive.shared.b64 _, [%smem+512];", "too many arrivals"),
        (WAIT, "no mbarrier has been initialized"),
        (BULK_LOAD, "never waited for"),
        (COPY_TWO_GROUPS, "a cp.async was never waited for"),
        ("AGAIN: bra AGAIN;", "endless loop"),
        ("trap;", "trapped"),
    ],
)
def test_fault(code, message, monkeypatch):
    monkeypatch.setattr(grid, "MAX_JUMPS", 100)
    with pytest.raises(KernelFault, match=message):
        run_ptx(code)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("tcgen05.fence::after_thread_sync;", "the instruction tcgen05"),
        ("add.rz.f64 %d0, %d1, %d2;", r"the modifier \.rz"),
        ("add.cc.u32 %r0, %r1, %r2;", r"the modifier \.cc"),
        ("ld.local.b32 %r0, [%d0];", r"the modifier \.local"),
        ("add.u32 %r0, %r1, %r2, %r3;", "so many operands"),
        ("mov.u32 %r0, %clock;", "the operand %clock"),
        (".local .b8 depot[8];", "the declaration"),
    ],
)
def test_what_is_not_emulated_is_named_even_where_it_never_runs(code, message):
    with pytest.raises(Unsupported, match=message):
        run_ptx(f"bra END; {code} END:")
