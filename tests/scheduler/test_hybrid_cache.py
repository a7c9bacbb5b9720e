"""What a pool with fewer recurrent states than slots still saves."""

from collections import deque

import pytest

from jaxinfer.scheduler.hybrid_cache import HybridCache
from jaxinfer.scheduler.scheduler import Scheduler
from jaxinfer.scheduler.step_size import StepSize
from tests.support.scheduling import add, step

pytestmark = pytest.mark.quick


@pytest.fixture
def scheduler():
    return Scheduler(HybridCache({None: 4000}, 4, num_states=16), 32, StepSize([256]))


def prefilled_tokens(scheduler):
    total = 0
    while (batch := step(scheduler)).num_tokens:
        total += sum(len(chunk.token_ids) for chunk in batch.chunks)
    assert scheduler.cache.pages_in_use == 0
    return total


def test_a_long_queue_still_hits_its_shared_prefix(scheduler):
    for number in range(100):
        add(scheduler, [0] * 200 + [number] * 10, new=20 + number % 7)
    assert 100 * 10 < prefilled_tokens(scheduler) <= 100 * 10 + 5 * 200


def test_a_long_queue_still_forks_its_samples(scheduler):
    for number in range(30):
        first = add(scheduler, [number] * 102, new=20 + number % 7)
        first.pending_forks = deque(first.make_sibling(n, first.max_length) for n in (1, 2, 3))
    assert prefilled_tokens(scheduler) == 30 * (102 + 3)  # A fork's first token is a chunk.
