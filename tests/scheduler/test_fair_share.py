"""No call and no client can keep the others waiting. Time is counted in steps."""

from collections import Counter
from itertools import count

import pytest

from jaxinfer.scheduler.admission import MAX_OVERTAKES
from jaxinfer.scheduler.batch import Extras
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.policies.extras_room import ExtrasLimits
from jaxinfer.scheduler.scheduler import Scheduler
from jaxinfer.scheduler.sequence import Caller
from jaxinfer.scheduler.step_size import StepSize
from tests.support.scheduling import add, step

pytestmark = pytest.mark.quick
TOKENS = count(1000)


def make_scheduler(pages=10_000, segment=None, slots=12):
    return Scheduler(KVCache({None: pages}, 4, segment), slots, StepSize([64]))


def call(scheduler, caller, sequences=1, length=2, new=1000, **fields):
    """Every sequence has a text of its own."""
    return [
        add(scheduler, [next(TOKENS)] * length, new, caller=caller, **fields)
        for _ in range(sequences)
    ]


def run(scheduler, steps):
    for _ in range(steps):
        step(scheduler)
    return Counter(sequence.caller for sequence in scheduler.running)


@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize("pages", [10_000, 30], ids=["slots", "pages"])
def test_a_short_call_does_not_wait_for_one_that_fills_the_engine(client, pages):
    scheduler = make_scheduler(pages)
    call(scheduler, Caller("a"), 128, new=100)
    run(scheduler, 20)
    (short,) = call(scheduler, Caller(client), length=12, new=8)
    run(scheduler, 11)
    assert short.is_finished


def test_clients_get_equal_shares_and_then_their_calls_do():
    scheduler = make_scheduler()
    callers = [Caller("a"), Caller("a"), Caller("a"), Caller("b")]
    for caller in callers:
        call(scheduler, caller, 20)
        running = run(scheduler, 20)
    assert [running[caller] for caller in callers] == [2, 2, 2, 6]
    preemptions = scheduler.counts.preemptions
    assert run(scheduler, 50) == running
    assert scheduler.counts.preemptions == preemptions


def test_a_client_gains_nothing_by_many_calls():
    scheduler, other = make_scheduler(), Caller("b")
    for _ in range(100):
        call(scheduler, Caller("a", priority=-9))
    run(scheduler, 5)
    call(scheduler, other, 20)
    assert run(scheduler, 10)[other] == 6


def test_priority_holds_only_among_a_clients_own_calls():
    scheduler = make_scheduler()
    low, other, high = Caller("a", 5), Caller("b", 9), Caller("a", 4)
    call(scheduler, low, 20)
    call(scheduler, other, 20)
    run(scheduler, 5)
    call(scheduler, high, 20)
    assert run(scheduler, 20) == {other: 6, high: 6}


def test_equal_calls_go_in_order_and_preempt_nothing():
    scheduler = make_scheduler()
    sequences = [call(scheduler, Caller("a"), new=5 + n % 7)[0] for n in range(60)]
    run(scheduler, 60)
    assert all(sequence.is_finished for sequence in sequences)
    assert sorted(sequences, key=lambda sequence: sequence.admitted_at) == sequences
    assert scheduler.counts.preemptions == 0


@pytest.mark.parametrize("segment", [None, 64])
@pytest.mark.parametrize(("client", "length"), [("a", 20), ("b", 20), ("b", 200)])
def test_a_long_prompt_lets_another_call_past(client, length, segment):
    scheduler = make_scheduler(segment=segment)
    (long,) = call(scheduler, Caller("a"), length=6400, new=1, segment_size=segment)
    run(scheduler, 2)
    (short,) = call(scheduler, Caller(client), length=length, new=2)
    run(scheduler, 10)
    assert short.is_finished
    assert long.num_computed_tokens >= 6 * 64


def test_a_clients_long_prompts_go_in_turn_and_share_their_prefix():
    scheduler = make_scheduler()
    _, second = (add(scheduler, [*range(640), n], caller=Caller("a")) for n in range(2))
    run(scheduler, 15)
    assert second.num_cached_tokens == 640


def test_a_long_prompt_does_not_clear_the_pool_of_other_clients():
    scheduler, first = make_scheduler(pages=100), Caller("a")
    call(scheduler, first, 10)
    run(scheduler, 2)
    call(scheduler, Caller("b"), length=390, new=1)
    assert run(scheduler, 10) == {first: 10}


@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize(("slots", "pages"), [(1, 1000), (12, 6)])
def test_calls_take_turns_where_only_one_sequence_fits(client, slots, pages):
    scheduler = make_scheduler(pages, slots=slots)
    call(scheduler, Caller("a"), 128, length=14, new=10)
    run(scheduler, 3)
    (short,) = call(scheduler, Caller(client), length=14, new=8)
    run(scheduler, 2 * 10 + 8)
    assert short.is_finished


@pytest.mark.parametrize("clients", ["abc", "aaa"])
def test_a_prompt_that_waits_for_pages_lets_a_limited_number_past(clients):
    scheduler = make_scheduler(pages=1000)
    call(scheduler, Caller(clients[0]), length=40, new=1000)
    run(scheduler, 2)
    (large,) = call(scheduler, Caller(clients[1]), length=3990, new=1)
    served = 0
    for _ in range(MAX_OVERTAKES + 5):
        (short,) = call(scheduler, Caller(clients[2]), new=2)
        run(scheduler, 3)
        served += short.is_finished
    assert served == MAX_OVERTAKES
    run(scheduler, 1000)
    assert large.is_finished and short.is_finished


def test_the_sparse_prompts_of_two_clients_take_turns():
    scheduler = make_scheduler(segment=64)
    call(scheduler, Caller("a"), length=6400, new=1, segment_size=64)
    run(scheduler, 2)
    (short,) = call(scheduler, Caller("b"), length=128, new=1, segment_size=64)
    run(scheduler, 6)
    assert short.is_finished


def test_a_prompt_does_not_lose_its_turn_by_starting_beside_one_that_needs_its_pages():
    scheduler = make_scheduler(pages=100)
    call(scheduler, Caller("a"), 128, length=300, new=20)
    run(scheduler, 10)
    (other,) = call(scheduler, Caller("b"), length=300, new=8)
    run(scheduler, 70)
    assert other.is_finished


@pytest.mark.parametrize("clients", ["abc", "aaa"])
def test_a_call_that_waits_for_an_adapters_slot_costs_the_plain_ones_nothing(clients):
    limits = ExtrasLimits(1, 1, 1, 100, 1)
    scheduler = Scheduler(KVCache({None: 1000}, 4), 12, StepSize([64]), extras_limits=limits)
    holder, plain, waiting = map(Caller, clients)
    call(scheduler, holder, new=30, extras=Extras("x"))
    call(scheduler, plain, sequences=6)
    run(scheduler, 2)
    call(scheduler, waiting, extras=Extras("y"))
    call(scheduler, holder, extras=Extras("x"))
    call(scheduler, plain, sequences=8)
    assert run(scheduler, 10) == {holder: 1, plain: 11}
    assert not scheduler.counts.preemptions
    assert run(scheduler, 30)[waiting] == 1
