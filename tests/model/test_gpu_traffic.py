"""The model's traffic, waits and labels in steps compiled for H100s. Nothing here runs on a GPU."""

import math
import re

import jax
import pytest
from jax import lax

from scripts.gpu.compiler.gpus import described
from scripts.gpu.compiler.model_counts import (
    all_reduce_bytes_per_element,
    compile_layers,
    count_host_waits,
    sparse_host_loops,
)
from tests.support.gpus import needs_compiler
from tests.support.tiers import ci_runs

pytestmark = [needs_compiler, pytest.mark.optimized]
ONE_LAYER = {"num_hidden_layers": 1}
AWQ = {"quantization_config": {"quant_method": "awq"}}


def exhaustive(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def scopes(hlo):
    return {scope for name in re.findall(r'op_name="([^"]*)"', hlo) for scope in name.split("/")}


@pytest.fixture(scope="module")
def sparse_hlo():
    settings = {"overrides": ONE_LAYER, "sparse_attention": {"pattern": "vertical_slash"}}
    return compile_layers(False, **settings).compiled.as_text()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        pytest.param({}, 2, id="bf16"),
        exhaustive({"overrides": AWQ}, 2, id="4-bit"),
        exhaustive({"model": "qwen3-30b-a3b"}, 2, id="experts"),
        exhaustive({"model": "qwen3-30b-a3b", "overrides": AWQ | ONE_LAYER}, 2, id="4-bit experts"),
        exhaustive({"dtype": "float16"}, 4, id="float16"),
    ],
)
def test_gpus_sum_bf16_in_two_bytes_and_float16_in_four(model, expected):
    assert all_reduce_bytes_per_element(**model) == expected


@pytest.mark.slow
def test_gate_up_is_written_in_bf16(sparse_hlo):
    launched = sparse_hlo.partition("\nENTRY")[2]
    assert set(re.findall(r"(\w+)\[8192,(?:28672|2,14336)\]", launched)) == {"bf16"}


def test_the_steps_parts_are_labelled(sparse_hlo):
    parts = {"embedding", "norm", "qkv", "rope", "attention", "output_projection", "mlp"}
    assert parts | {"sparse_selection"} <= scopes(sparse_hlo)


@pytest.mark.slow
def test_the_router_and_the_experts_are_labelled():
    step = compile_layers(True, "qwen3-30b-a3b", ONE_LAYER)
    assert {"router", "experts"} <= scopes(step.compiled.as_text())


def test_vertical_slash_never_waits_for_the_host_and_gathers_no_keys(sparse_hlo):
    assert count_host_waits(sparse_hlo) == 0
    arrays = re.findall(r"= bf16\[([\d,]+)\]\S* (?!parameter)", sparse_hlo)
    sizes = {math.prod(map(int, shape.split(","))) for shape in arrays}
    assert 8192 * 4096 in sizes
    assert 8 * 131072 * 128 not in sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    ci_runs(["vertical_slash"], ["vertical_slash", "a_shape", "block_sparse", "xattention"]),
)
def test_no_pattern_waits_for_the_host(pattern):
    assert sparse_host_loops({"pattern": pattern}) == 0


def test_waits_for_the_host_are_noticed():
    def program(x, count):
        x = lax.fori_loop(0, 50, lambda _, x: lax.sin(x), x)
        x = lax.fori_loop(0, count, lambda _, x: lax.cos(x), x)
        return lax.cond(count > 3, lambda: x @ x, lambda: lax.sort(x))

    with described() as devices:
        placed = jax.NamedSharding(jax.sharding.Mesh(devices, ("gpu",)), jax.P())
        x = jax.ShapeDtypeStruct((64, 64), "bfloat16", sharding=placed)
        count = jax.ShapeDtypeStruct((), "int32", sharding=placed)
        hlo = jax.jit(program).lower(x, count).compile().as_text()
    assert count_host_waits(hlo) == 2
