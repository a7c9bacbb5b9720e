"""The third gate: each kernel's compiled PTX, run in the emulator against float64 NumPy."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import decode_attention
from scripts.gpu.emulator import KernelFault, emulating, lowering
from tests.pallas_kernels.test_line_masses import check as check_line_masses
from tests.pallas_kernels.test_matmul import check as check_matmul
from tests.pallas_kernels.test_matmul import check_grouped, check_row_invariance
from tests.pallas_kernels.test_paged_attention import (
    check_decode,
    check_prefill,
    check_selected_pages,
)
from tests.pallas_kernels.test_sparse_attention import check as check_sparse
from tests.support import delta
from tests.support.attention import HEAD_512, LATENT, SINKS, Case, make_batch
from tests.support.gpus import needs_compiler

pytestmark = needs_compiler

LLAMA = Case(group=4, kv_heads=2, head_size=128)
HEAD_64 = Case(group=3, kv_heads=2, page_size=16, dtype="float16")
HEAD_96 = Case(group=1, head_size=96, page_size=8, window=150)
HEAD_256 = Case(group=2, head_size=256, page_size=128, window=200, soft_cap=2.0)
FP8 = replace(LLAMA, is_fp8=True)
FP8_256 = Case(group=2, head_size=256, dtype="float16", is_fp8=True)
# With four KV heads, these make more jobs than any card has resident thread blocks.
MANY_LENGTHS = [1500, *range(3, 240, 3)]

# To put a kernel through the gate, add a check that takes `backend`, and raises if it is wrong.
KERNELS = {
    "decode": partial(check_decode, LLAMA, lengths=[600, 37, 0, 128]),
    "decode, head 64": partial(check_decode, HEAD_64, lengths=[600, 37]),
    "decode, head 96": partial(check_decode, HEAD_96, lengths=[600, 37]),
    "decode, head 256": partial(check_decode, HEAD_256, lengths=[600, 37]),
    "decode, head 256, pages of 8": partial(
        check_decode, Case(head_size=256, page_size=8), lengths=[300, 37]
    ),
    "decode, head 512": partial(check_decode, HEAD_512, lengths=[600, 37]),
    "decode, latent": partial(check_decode, LATENT, lengths=[600, 37]),
    "decode, latent, 128 heads": partial(
        check_decode, replace(LATENT, group=128, page_size=16), lengths=[100, 37]
    ),
    "decode, sinks": partial(check_decode, replace(SINKS, window=None), lengths=[1100, 37]),
    "decode, drafts": partial(check_decode, LLAMA, lengths=[514, 5], tokens=5),
    "decode, many rows": partial(check_decode, Case(kv_heads=4), lengths=MANY_LENGTHS),
    "prefill": partial(check_prefill, LLAMA, lengths=[430, 37], sizes=[70, 37]),
    "prefill, head 64": partial(check_prefill, HEAD_64, lengths=[430, 37], sizes=[70, 37]),
    "prefill, head 96": partial(check_prefill, HEAD_96, lengths=[430, 37], sizes=[70, 37]),
    "prefill, head 256": partial(check_prefill, HEAD_256, lengths=[430, 37], sizes=[70, 37]),
    "prefill, head 512": partial(check_prefill, HEAD_512, lengths=[230, 37], sizes=[20, 37]),
    "prefill, latent": partial(check_prefill, LATENT, lengths=[230, 7], sizes=[10, 7]),
    # These are more jobs than any card has resident thread blocks.
    "prefill, latent, many tiles": partial(
        check_prefill, replace(LATENT, group=128), lengths=[80], sizes=[80]
    ),
    "prefill, sinks": partial(check_prefill, SINKS, lengths=[430, 37], sizes=[70, 37]),
    "mixed, long rows": partial(check_prefill, LLAMA, lengths=[2500, 90, 700], sizes=[1, 40, 1]),
    "mixed, many rows": partial(
        check_prefill, Case(kv_heads=4), lengths=MANY_LENGTHS, sizes=[1, 3] * 40
    ),
    "sparse": partial(check_sparse, LLAMA, start=256, size=100),
    "sparse, head 96": partial(check_sparse, HEAD_96, start=256, size=150),
    "sparse, head 256": partial(check_sparse, HEAD_256, start=256, size=150),
    "sparse, head 512": partial(check_sparse, Case(group=2, head_size=512), start=256, size=100),
    "sparse, sinks": partial(check_sparse, Case(group=3, has_sinks=True), start=256, size=100),
    "line masses": partial(check_line_masses, LLAMA, start=1024, size=100),
    "line masses, head 64": partial(check_line_masses, HEAD_64, start=256, size=100),
    "line masses, head 96": partial(check_line_masses, HEAD_96, start=256, size=9),
    "line masses, head 256": partial(check_line_masses, HEAD_256, start=256, size=100),
    "line masses, head 512": partial(check_line_masses, HEAD_512, start=256, size=100),
    "decode, fp8": partial(check_decode, FP8, lengths=[300, 37]),
    "decode, fp8, head 256": partial(check_decode, FP8_256, lengths=[200, 37]),
    "decode, fp8, head 96": partial(check_decode, replace(HEAD_96, is_fp8=True), lengths=[200, 37]),
    "decode, selected pages": partial(check_selected_pages, LLAMA),
    "prefill, fp8": partial(check_prefill, FP8, lengths=[430, 7], sizes=[40, 7]),
    "prefill, fp8, head 512": partial(
        check_prefill, replace(HEAD_512, is_fp8=True), lengths=[130], sizes=[20]
    ),
    "sparse, fp8": partial(check_sparse, FP8, start=256, size=100),
    "line masses, fp8": partial(check_line_masses, FP8, start=256, size=100),
    "int4": partial(check_matmul, "int4", 3, 2304, 128, 128, False, "bfloat16", splits=2),
    "int4, many tokens": partial(check_matmul, "int4", 130, 384, 64, 16, True, "float16"),
    "int8": partial(check_matmul, "int8", 20, 640, 192, 64, True, "bfloat16"),
    "float8": partial(check_matmul, "float8", 8, 640, 128, 128, False, "bfloat16", splits=1),
    "float8, many tokens": partial(check_matmul, "float8", 200, 192, 128, 32, False, "float16"),
    "mxfp4": partial(check_matmul, "mxfp4", 8, 320, 192, 32, False, "bfloat16"),
    "mxfp4, fp16": partial(check_matmul, "mxfp4", 8, 128, 64, 32, False, "float16"),
    "experts": partial(check_grouped, None, "bfloat16", result_dtype="bfloat16"),
    "experts, int4": partial(check_grouped, "int4", "float16"),
    "experts, float8": partial(check_grouped, "float8", "bfloat16", result_dtype="bfloat16"),
    "experts, mxfp4": partial(check_grouped, "mxfp4", "bfloat16"),
    "delta decode": partial(delta.check_decode, delta.REAL_SIZE),
    "delta prefill": partial(delta.check_prefill, delta.Heads()),
    "delta invariant": partial(delta.check_invariance, delta.REAL_SIZE),
    "invariant": partial(check_row_invariance, None),
    "invariant, float8": partial(check_row_invariance, "float8"),
    "invariant, int4": partial(check_row_invariance, "int4"),
}
IN_CI = {
    "a100": ["decode", "int4", "experts, float8"],
    "h100": [
        "decode",
        "decode, latent",
        "mixed, long rows",
        "prefill, fp8",
        "sparse",
        "line masses",
        "int4",
        "experts",
        "mxfp4",
        "delta decode",
        "invariant",
    ],
    "b200": ["prefill", "int8"],
}


@pytest.mark.parametrize(
    ("card", "kernel"),
    [
        pytest.param(card, kernel, marks=[] if kernel in quick else [pytest.mark.exhaustive])
        for card, quick in IN_CI.items()
        for kernel in KERNELS
    ],
)
def test_kernel(card, kernel):
    with emulating(card) as launches:
        KERNELS[kernel](backend="mosaic")
    assert launches


# Each changes one match of a pattern in the PTX of a case that passes above.
PLANTED_FAULTS = {
    "mma's left operand in the wrong registers": (
        ("a100", "int4"),
        r"(mma\.sync[^}]*\},\s*\{%r\d+),\s*(%r\d+),\s*(%r\d+)",
        r"\1, \3, \2",
    ),
    "wgmma's left operand in the wrong registers": (
        ("h100", "int4"),
        r"(wgmma\.mma_async[^}]*\},\s*\{%r\d+),\s*(%r\d+),\s*(%r\d+)",
        r"\1, \3, \2",
    ),
    "a descriptor with the wrong swizzle": (
        ("h100", "int4"),
        r"(call void @mosaic_gpu_init_tma_desc.*), i64 128,",
        r"\1, i64 16,",
    ),
    "a missing cp.async wait": (("a100", "int4"), r"cp\.async\.wait_group\s+[1-9]\d*;", ""),
    "a missing barrier wait": (
        ("h100", "int4"),
        r"mbarrier\.try_wait\S+\s+(\S+),[^;]*;",
        r"mov.pred \1, 1;",
    ),
    "a missing wgmma wait": (
        ("h100", "int4"),
        r"(wgmma\.wait_group[^;]*;[^;]*(?=wgmma\.wait_group))*wgmma\.wait_group[^;]*;",
        "",
    ),
    "a store that never happens": (("h100", "int4"), r"\sst(\.global)?\.v2\.b32[^;]*;", ""),
}


@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_planted_fault_is_caught(fault, monkeypatch):
    (card, kernel), pattern, replacement = PLANTED_FAULTS[fault]
    load_program = lowering.load_program

    def load_with_fault(listing, num_buffers):
        faulty, count = re.subn(pattern, replacement, listing, count=1)
        if not count:
            pytest.fail(f"the kernel's code has no match for {pattern}")
        return load_program(faulty, num_buffers)

    monkeypatch.setattr(lowering, "load_program", load_with_fault)
    with pytest.raises((KernelFault, AssertionError)) as caught, emulating(card):
        KERNELS[kernel](backend="mosaic")
    assert caught.type is KernelFault or "Not equal to tolerance" in str(caught.value)


@pytest.mark.parametrize("card", ["h100", pytest.param("a100", marks=pytest.mark.exhaustive)])
def test_a_page_outside_the_pool_is_caught(card):
    case = Case()
    queries, pages, table, _ = make_batch(case, [100], [1])
    table[0, 1] = len(pages)
    decode = jax.jit(partial(decode_attention, options=case.options, backend="mosaic"))
    with pytest.raises(KernelFault, match=r"out of bounds.*\.py:\d+"), emulating(card):
        decode(queries[:, None], pages, table, np.int32([100])).block_until_ready()


def launch_blocks(body, *arguments, **options):
    from pallas_kernels.gpu.launch import launch

    return launch(body, arguments, interpret=False, grid_names=("block",), **options)


def test_a_ref_is_updated_in_place_on_each_device_of_a_mesh():
    def body(x, total, doubled):
        doubled[...] = 2 * x[...]
        total[...] += x[...]

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("devices",))

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"), check_vma=False
    )
    def accumulate(x):
        total = jax.new_ref(x + 1)
        out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return launch_blocks(body, x, total, grid=(1,), out_type=out_type), total[...]

    x = np.arange(256, dtype=np.float32)
    with emulating() as launches:
        np.testing.assert_array_equal(accumulate(x), [2 * x, 2 * x + 1])
    assert launches.total() == 2


def test_compiled_atomics_reductions_and_special_functions():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def body(x, by_atomics, by_tma, staged):
        values = plgpu.load(
            x.at[jax.lax.axis_index("block")], layout=plgpu.Layout.WGMMA, optimized=False
        )
        values = jnp.tanh(values) + jnp.log(jnp.exp(values) + 1)
        plgpu.atomic_add(by_atomics, values)
        staged[...] = plgpu.layout_cast(values.sum(axis=0), plgpu.Layout.WGMMA.reduce(0))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged, by_tma, reduction_op="add")
        plgpu.wait_smem_to_gmem(0)

    @jax.jit
    def sum_blocks(x):
        totals = jax.new_ref(jnp.ones((64, 32))), jax.new_ref(jnp.ones(32))
        launch_blocks(body, x, *totals, grid=(3,), scratch_types=[plgpu.SMEM((32,), jnp.float32)])
        return [total[...] for total in totals]

    x = np.random.default_rng(0).standard_normal((3, 64, 32), np.float32)
    expected = np.tanh(np.float64(x)) + np.logaddexp(np.float64(x), 0)
    with emulating():
        by_atomics, by_tma = sum_blocks(x)
        np.testing.assert_allclose(by_atomics, 1 + expected.sum(axis=0), atol=1e-5)
        np.testing.assert_allclose(by_tma, 1 + expected.sum(axis=(0, 1)), rtol=1e-5)
