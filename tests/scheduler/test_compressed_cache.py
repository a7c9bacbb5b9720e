"""Scheduling with the KV cache methods, and no device."""

import pytest

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig
from jaxinfer.engine.layout import Layout
from jaxinfer.model.sharding import tensor_parallel
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.scheduler import Scheduler
from jaxinfer.scheduler.sequence import Status
from jaxinfer.scheduler.step_size import StepSize
from tests.support.scheduling import add, step

PROMPT = 8192
OUTPUT = 160


def most_decoding_at_once(**settings):
    config = EngineConfig(model="llama-3.1-8b", max_model_len=PROMPT + OUTPUT, **settings)
    spec = Checkpoint(config).spec
    shapes = StepShapes.from_config(config, spec.max_length, on_cpu=False).for_model(spec)
    pages = PoolSizer(spec, shapes, tensor_parallel(1)).pages(12 << 30)
    scheduler = Layout(spec, shapes, "xla", [], pages, 0, None).make_scheduler()
    for number in range(90):
        add(scheduler, [number] * PROMPT, new=OUTPUT)
    most = 0
    for _ in range(OUTPUT):
        step(scheduler)
        most = max(most, sum(own.status is Status.DECODING for own in scheduler.running))
    return most


@pytest.mark.parametrize("method", ["snapkv", "pyramidkv", "streaming_llm"])
def test_an_eighth_of_the_prompt_lets_five_times_as_many_sequences_decode(method):
    compressed = most_decoding_at_once(kv_compression={"method": method, "budget": PROMPT // 8})
    dense = most_decoding_at_once()
    print(compressed, dense)
    assert compressed >= 5 * dense >= 50


def test_a_prefix_hit_leaves_a_sparse_contexts_last_segment_to_report_its_density():
    scheduler = Scheduler(KVCache({None: 20}, 4, 8), 2, StepSize([8]))
    hits = []
    for _ in range(2):
        sequence = add(scheduler, [1] * 30, new=1, segment_size=8)
        sequence.params.context_tokens = 16
        while not sequence.is_finished:
            step(scheduler)
        hits.append(sequence.num_cached_tokens)
    assert hits == [0, 8]
