"""A fork's page is copied inside the pool, and never by copying the pool."""

from contextlib import nullcontext

import jax
import pytest
from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.model.sharding import MODEL_AXIS
from jaxinfer.runner.arrays import bytes_per_device
from jaxinfer.runner.cuts import Cutter
from jaxinfer.runner.model_step import describe_state
from jaxinfer.runner.page_copies import COPIES_PER_CALL, copy_program, no_copies, pack_copies
from jaxinfer.runner.programs import Compiler
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.batch import PageCopy
from scripts.gpu.compiler.gpus import described
from tests.support.gpus import needs_compiler


@pytest.mark.optimized
@pytest.mark.parametrize("device", ["cpu", pytest.param("h100", marks=needs_compiler)])
def test_the_pool_stays_in_place(device):
    config = EngineConfig(model="llama-3.1-8b", hf_overrides={"num_hidden_layers": 2})
    spec = Checkpoint(config).spec
    shapes = StepShapes.from_config(config, 1024, on_cpu=device == "cpu")
    with described(count=2) if device == "h100" else nullcontext(jax.devices()[:2]) as devices:
        mesh = Mesh(devices, (MODEL_AXIS,))
        caches = describe_state(spec, mesh, shapes, {None: 4096}).caches
        compiled = copy_program(Compiler(mesh), spec, shapes).lower(caches, no_copies(1)).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == bytes_per_device(caches)
    assert memory.temp_size_in_bytes < bytes_per_device(caches) / 100
    assert "all-gather" not in compiled.as_text()


def test_more_copies_than_a_call_takes_are_all_made():
    copies = [PageCopy(0, page, 100 + page) for page in range(COPIES_PER_CALL + 1)]
    copies.append(PageCopy(1, 3, 4))
    made = {
        PageCopy(pool, source, destination)
        for packed in pack_copies(copies, num_pools=2)
        for pool, pages in enumerate(packed.tolist())
        for source, destination in zip(*pages, strict=True)
        if destination < 1000
    }
    assert made == set(copies)


@pytest.mark.parametrize("device", ["cpu", pytest.param("h100", marks=needs_compiler)])
def test_a_cut_copies_no_pool_and_holds_no_square_of_scores(device):
    settings = {"kv_compression": {"budget": 2048}, "hf_overrides": {"num_hidden_layers": 1}}
    config = EngineConfig(model="llama-3.1-8b", max_model_len=32768, **settings)
    spec = Checkpoint(config).spec
    shapes = StepShapes.from_config(config, 32768, on_cpu=device == "cpu").for_model(spec)
    with described(count=2) if device == "h100" else nullcontext(jax.devices()[:2]) as devices:
        mesh = Mesh(devices, (MODEL_AXIS,))
        pages = dict.fromkeys(spec.pools, 32 * shapes.max_pages)
        state = describe_state(spec, mesh, shapes, pages)
        cutter = Cutter(Compiler(mesh), spec, shapes, config.kv_compression)
        program, arguments = next(cutter.calls(state))
        memory = program.lower(*arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes == bytes_per_device(state.caches)
    assert memory.temp_size_in_bytes < bytes_per_device(state.caches) / 8
