"""What a step takes, and what it costs the host."""

from collections import deque

import pytest

from jaxinfer.scheduler.batch import NewPages
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.pages import PagePool
from jaxinfer.scheduler.scheduler import Scheduler
from jaxinfer.scheduler.sequence import Caller, Status
from jaxinfer.scheduler.step_size import StepSize
from tests.support.scheduling import add, step

pytestmark = pytest.mark.quick

ON_A_GPU = StepSize([128, 256, 384, 512, 4096, 6144, 8192], step_cost=256)


@pytest.mark.parametrize(
    ("num_decodes", "prompt_length", "chunk_sizes"),
    [
        (0, 4100, [4096, 4]),
        (0, 300, [300]),  # a second step would cost more than the padding
        (200, 100, [56, 44]),
        (200, 170, [170]),  # it nearly fills its bucket
        (255, 70, [70]),  # and not one token in each of 70 steps
    ],
)
def test_a_step_is_cut_back_to_a_bucket_where_that_pays(num_decodes, prompt_length, chunk_sizes):
    scheduler = Scheduler(KVCache({None: 1000}, 64), 256, ON_A_GPU)
    for number in range(num_decodes):
        add(scheduler, [number])
    while len(scheduler.running) < num_decodes or not all(
        seq.status is Status.DECODING for seq in scheduler.running
    ):
        step(scheduler)
    add(scheduler, range(prompt_length))
    batches = [step(scheduler) for _ in range(3)]
    assert [len(chunk.token_ids) for batch in batches for chunk in batch.chunks] == chunk_sizes
    assert len(batches[0].decodes) == num_decodes


def test_a_batch_carries_only_what_has_changed():
    scheduler = Scheduler(KVCache({None: 10}, 4), 1, ON_A_GPU)
    add(scheduler, range(6))
    batches = [step(scheduler) for _ in range(5)]
    assert [len(batch.new_sequences) for batch in batches] == [1, 0, 0, 0, 0]
    first, third = NewPages(0, 0, 0, [0, 1]), NewPages(0, 0, 2, [2])
    assert [batch.new_pages for batch in batches] == [[first], [], [], [third], []]


@pytest.mark.parametrize("window", [None, 3000])
@pytest.mark.parametrize("cached", [0, 1000])
def test_a_waiting_prompt_is_not_looked_up_at_every_step(monkeypatch, window, cached):
    scheduler = Scheduler(KVCache({window: 800}, 4), 2, ON_A_GPU)
    running = add(scheduler, [*range(cached), *[7] * (2000 - cached)])
    step(scheduler)
    waiting = add(scheduler, range(3000))
    step(scheduler)
    if window is None:
        assert len(waiting.page_hashes) == cached // 4 + 1  # it stopped at the first miss

    find, lookups = PagePool.find, []
    monkeypatch.setattr(PagePool, "find", lambda *given: lookups.append(1) or find(*given))
    for _ in range(40):
        assert not step(scheduler).chunks
    assert len(lookups) == 40 // 4  # one to publish each of the running sequence's pages
    scheduler.finish(running)
    assert [chunk.start for chunk in step(scheduler).chunks] == [cached]


def test_a_waiting_prompt_starts_once_another_has_computed_enough_of_its_prefix():
    scheduler = Scheduler(KVCache({None: 12}, 4), 2, StepSize([64]))
    add(scheduler, range(40))
    add(scheduler, range(42))
    assert [len(step(scheduler).chunks) for _ in range(2)] == [1, 1]
    assert [sequence.num_cached_tokens for sequence in scheduler.running] == [0, 40]


def test_many_prompts_with_many_samples_fork_about_a_batch_at_a_time():
    slots, caller = 8, Caller()
    scheduler = Scheduler(KVCache({None: 1000}, 4), slots, StepSize([64]))
    samples = []
    for number in range(20):
        first = add(scheduler, [number], new=3, caller=caller)
        first.pending_forks = deque(first.make_sibling(index, 4) for index in range(1, slots))
        samples += [first, *first.pending_forks]
    other = add(scheduler, [99], new=1, caller=Caller("another client"))
    step(scheduler)
    assert other.is_finished
    for _ in range(100):
        assert len(scheduler.admission.parked) < 2 * slots
        step(scheduler)
    assert all(sample.is_finished for sample in samples)
    assert scheduler.counts.prefilled_tokens == 21
