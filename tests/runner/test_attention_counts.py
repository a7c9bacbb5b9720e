"""What attention adds to Llama-3.1-8B's steps, compiled for an H100. Nothing here runs on a GPU."""

import math
import re

import jax
import pytest

from jaxinfer.config import EngineConfig
from jaxinfer.runner.host_memory import GIB
from scripts.gpu.compiler import steps
from tests.support.gpus import needs_compiler

pytestmark = [needs_compiler, pytest.mark.optimized]


def compile_step(decode, layers=2, backend="mosaic", **settings):
    overrides = {"num_hidden_layers": layers}
    config = EngineConfig(model="llama-3.1-8b", hf_overrides=overrides, **settings)
    return steps.compile_step(config, decode, 2 * GIB, backend=backend)


def entry_instructions(step):
    return step.compiled.as_text().partition("\nENTRY")[2].splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_one_long_decode_is_spread_over_the_card(invariant):
    from scripts.gpu.compiler.attention_counts import attention_imbalance

    assert 1 <= attention_imbalance(invariant) <= 1.2


@pytest.mark.slow
def test_prefill_plans_once_and_copies_no_queries_or_outputs():
    step = compile_step(decode=False, layers=3)
    lines = entry_instructions(step)
    kernels = [line for line in lines if re.search(r"mosaic_gpu.*attention_kernel", line)]
    operands = [
        re.findall(r"%[\w.-]+", line.split("custom-call(")[1].split(")")[0]) for line in kernels
    ]
    assert len(kernels) == 3
    # After the queries and the pages come the page table and the plan.
    assert operands[0][2:] == operands[1][2:] == operands[2][2:]

    # In each layer RoPE writes the queries, and no other fusion or copy makes as many 16-bit values
    # with a head as their last axis.
    made = re.findall(r"= bf16\[([\d,]+,128)\]\S* (?:fusion|copy|transpose)\(", "\n".join(lines))
    sizes = [math.prod(map(int, shape.split(","))) for shape in made]
    pool = math.prod(step.pool[0])
    assert [size for size in sizes if 8192 * 4096 <= size != pool] == [8192 * 4096] * 3
    *_, last_merge, kernel, merge = step.kernel_launches()
    assert merge == kernel + 1
    assert merge - last_merge <= 12


@pytest.mark.parametrize("backend", ["mosaic", pytest.param("xla", marks=pytest.mark.exhaustive)])
def test_a_deterministic_step_sorts_nothing(backend):
    step = compile_step(decode=False, layers=1, backend=backend, deterministic=True)
    code = step.compiled.as_text()
    assert "kv_write" in code
    assert not re.search(r" sort\(|DeviceRadixSort", code)


def test_xla_decode_is_one_cuda_graph_with_its_loops_inside():
    step = compile_step(decode=True, backend="xla")
    assert step.thunks.count("kWhile") == 2
    if jax.__version_info__ >= (0, 12):  # JAX 0.11 leaves the loops outside the graph
        assert (step.graphs(), step.outside_graphs()) == (1, 0)
    assert step.compiled.memory_analysis().temp_size_in_bytes < 200 << 20
