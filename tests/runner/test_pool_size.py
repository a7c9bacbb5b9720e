import dataclasses
import math

import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model.sharding import tensor_parallel
from jaxinfer.runner.host_memory import GIB
from jaxinfer.runner.pool_size import PoolSizer, gpu_budget
from jaxinfer.runner.shapes import StepShapes
from pallas_kernels import pages_shape

SHAPES = StepShapes(max_sequences=256, max_tokens=8192, page_size=64, max_length=131072)
PAGE_BYTES = 8 * 2 * 64 * 128 * 2  # in one layer of Llama-3.1-8B


@pytest.fixture(scope="module")
def spec():
    return Checkpoint(EngineConfig(model="llama-3.1-8b", load_format="dummy")).spec


def test_budget_becomes_whole_pages_on_each_device(spec):
    assert PoolSizer(spec, SHAPES, tensor_parallel(1)).pages(16 * GIB + 5) == {None: 2048}
    assert PoolSizer(spec, SHAPES, tensor_parallel(4)).pages(16 * GIB) == {None: 8192}
    assert PoolSizer(spec, SHAPES, tensor_parallel(1)).bytes_for(1) == 16 * GIB


def test_no_layers_pool_reaches_the_size_at_which_offsets_wrap(spec, caplog):
    (pages,) = PoolSizer(spec, SHAPES, tensor_parallel(1)).pages(200 * GIB).values()
    assert 0.999 * 2**31 < math.prod(pages_shape(pages, 8, 64, 128)) < 2**31
    assert "2**31" in caplog.text


def test_windowed_layers_leave_room_for_the_full_length(spec):
    mixer = dataclasses.replace(spec.layers[0].mixer, window=1024)
    windowed = dataclasses.replace(spec.layers[0], mixer=mixer)
    spec = dataclasses.replace(spec, layers=(windowed,) * 28 + spec.layers[:4])
    pages = PoolSizer(spec, SHAPES, tensor_parallel(1)).pages(5 * GIB)
    assert pages[None] * 64 >= 131072
    assert pages[1024] * 64 >= 1024 + 2 * 8192
    assert 4.99 * GIB < (28 * pages[1024] + 4 * pages[None]) * PAGE_BYTES <= 5 * GIB


@pytest.mark.parametrize(
    ("fraction", "utilization", "in_use", "pool", "warns"),
    [(0.95, 0.9, 16, 54, False), (0.75, 0.9, 16, 42, True), (0.95, 0.5, 56, 18, False)],
    ids=["alone", "JAX started first", "beside another engine"],
)
def test_gpu_budget(monkeypatch, caplog, fraction, utilization, in_use, pool, warns):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", str(fraction))
    memory = {"bytes_limit": int(80 * GIB * fraction), "bytes_in_use": in_use * GIB}
    budget = gpu_budget(memory, utilization, held=16 * GIB, working=2 * GIB)
    assert budget == pytest.approx(pool * GIB)
    assert ("XLA_PYTHON_CLIENT_MEM_FRACTION=0.9" in caplog.text) == warns
    with pytest.raises(ValueError, match=r"model takes 16\.0 .* tensor_parallel_size"):
        gpu_budget(memory, 0.2, held=16 * GIB, working=2 * GIB)


def test_engine_sizes_its_pool_from_a_device_that_reports_memory(make_llm, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "1")
    monkeypatch.setattr("jaxinfer.runner.memory_budget.GPU_HEADROOM", 0)
    memory = {"bytes_limit": 8 << 20, "bytes_in_use": 0}
    monkeypatch.setattr("jaxinfer.runner.memory_budget.gpu_memory", lambda mesh: memory)
    stats = make_llm(gpu_memory_utilization=0.5).stats()
    assert 3 << 20 < stats.pages_total * 2048 + stats.weight_bytes_per_device < 4 << 20


def test_more_memory_never_gives_a_hybrid_model_fewer_states():
    spec = Checkpoint(EngineConfig(model="qwen3.5-9b", max_model_len=131072)).spec
    sizer = PoolSizer(spec, SHAPES, tensor_parallel(1))
    assert sizer.state_bytes == 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    budgets = range(GIB, 50 * GIB, GIB // 8)
    states = [sizer.num_states(budget) for budget in budgets]
    assert states == sorted(states)
    for budget, count in zip(budgets, states, strict=True):
        in_pages = sizer.bytes_of(sizer.pages(budget))
        assert 0.99 * budget < in_pages + count * sizer.state_bytes <= budget
        assert budget / 4 < (count + 1) * sizer.state_bytes <= budget / 2 + sizer.state_bytes
    assert sizer.pages(sizer.bytes_for(1))[None] >= SHAPES.max_pages
