"""The scheduler against a pretend device whose KV slots record the text that was written there."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxinfer import SamplingParams
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.plan import ON_DEVICE, ScoredToken, Tally
from jaxinfer.scheduler.scheduler import Scheduled, Scheduler, Step
from jaxinfer.scheduler.sequence import Sequence

pytestmark = pytest.mark.quick

SPARSE_FROM = 6


def origin(sequence, text, position):
    """All that a position's keys depend on: in a sparse prompt, the whole of its segment."""
    if not (size := sequence.segment):
        return text[: position + 1], None
    sparse_end = min(position // size * size + size, sequence.prompt_length)
    return text[: position + 1], text[:sparse_end]


def next_token(text, sample_index):
    return hash((*text, sample_index)) % 2


@seed(0)
class Scheduling(RuleBasedStateMachine):
    @initialize(
        windows=st.sampled_from([[None], [None], [5], [3, None], [None, 1]]),
        pages=st.integers(2, 12),
        page_size=st.sampled_from([1, 2, 4]),
        slots=st.integers(1, 4),
        budget=st.integers(1, 12),
        segment=st.sampled_from([None, None, 4, 8]),
    )
    def start(self, windows, pages, page_size, slots, budget, segment):
        self.cache = KVCache(dict.fromkeys(windows, pages), page_size, segment)
        self.segment, budget = segment, max(budget, segment or 0)
        self.scheduler = Scheduler(self.cache, slots, budget)
        self.slots, self.budget = slots, budget
        self.sequences, self.in_flight = [], (Step(), [])
        self.memory, self.last_tokens, self.last_chunks = {}, {}, {}

    @rule(
        stem=st.sampled_from([[], [0] * 9, [0, 1] * 4]),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=6),
        new=st.integers(1, 10),
        n=st.integers(1, 3),
        scores_prompt=st.booleans(),
        on_host=st.booleans(),
    )
    def add(self, stem, tail, new, n, scores_prompt, on_host):
        capacity = self.cache.longest_sequence or 100
        prompt = (stem + tail)[:capacity]
        limit = min(len(prompt) + new, capacity + 1)
        segment = self.segment if len(prompt) >= SPARSE_FROM else None
        leader, *followers = group = [
            Sequence(
                list(prompt), len(prompt), limit, SamplingParams(), index=index, segment=segment
            )
            for index in range(n)
        ]
        leader.followers, leader.scores_prompt = followers, scores_prompt
        leader.mask = b"" if on_host else None
        self.sequences += group
        self.scheduler.add(leader)

    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            step = self.scheduler.plan()
            plan = self.spell_out(step)
            assert sum(len(item.chunk.tokens) for item in plan) <= self.budget
            assert len({item.chunk.slot for item in plan}) == len(plan) <= self.slots
            (step, results), self.in_flight = self.in_flight, (step, self.run_on_device(plan))
            repeats = [ScoredToken(token, 0, 1, []) for _, token in results[: len(step.repeats)]]
            live = [sequence for sequence, _ in self.scheduler.commit_repeats(step, repeats)]
            for item, token in results[len(repeats) :]:
                if not item.void:
                    tally = Tally(len(item.chunk.tokens)) if item.chunk.sparse else None
                    self.scheduler.commit(item, token, tally)
                    if tally and all(pool.window != 1 for pool in self.cache.pools):
                        assert item.sequence.tally.pairs == item.chunk.end
                    live.append(item.sequence)
            for sequence in live:
                assert len(sequence.tokens) <= sequence.max_length
                if len(sequence.tokens) == sequence.max_length:
                    self.scheduler.finish(sequence)

    def spell_out(self, step):
        """Repeats as the chunks that a device would make of them, and then the rest."""
        plan = []
        for sequence, epoch in zip(step.repeats, step.epochs, strict=True):
            last = self.last_chunks[sequence.slot]
            fields = {"tokens": [ON_DEVICE], "draw": last.draw.ahead(1, 0), "sparse": False}
            plan.append(Scheduled(sequence, epoch, replace(last, start=last.end, **fields)))
        plan += step.scheduled
        self.last_chunks |= {item.chunk.slot: item.chunk for item in plan}
        return plan

    @precondition(lambda self: self.live())
    @rule(data=st.data())
    def abort(self, data):
        self.scheduler.finish(self.live()[data.draw(st.integers(0, len(self.live()) - 1))])

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        running = self.scheduler.running
        self.scheduler.preempt(running[data.draw(st.integers(0, len(running) - 1))])

    @invariant()
    def every_page_is_free_or_held_by_a_running_sequence(self):
        for number, pool in enumerate(self.cache.pools):
            held = Counter(p for s in self.scheduler.running for p in s.tables[number].held())
            assert pool.holders == [held[page] for page in range(pool.size)]
            assert pool.free_count == pool.size - len(held)
            for sequence in self.scheduler.running if pool.window else ():
                behind = max(0, sequence.committed - pool.window + 1) // self.cache.page_size
                assert sequence.tables[number].first_held == behind

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(100 * len(self.sequences)):
            if self.live():
                self.step(1)
        assert not self.live(), "the scheduler is stuck"
        assert self.cache.pages_in_use == 0
        for sequence in self.sequences:
            tokens = sequence.tokens
            for end in range(sequence.prompt_length, len(tokens)):
                assert tokens[end] == next_token(tokens[:end], sequence.index)

    def live(self):
        return [sequence for sequence in self.sequences if not sequence.finished]

    def run_on_device(self, plan):
        size, texts, writers = self.cache.page_size, [], {}
        for sequence, _, chunk in plan:
            fed = [self.last_tokens[chunk.slot] if t == ON_DEVICE else t for t in chunk.tokens]
            assert sequence.mask is None or ON_DEVICE not in chunk.tokens
            texts.append(text := (*sequence.tokens[: chunk.start], *fed))
            assert len(text) == chunk.end
            assert chunk.sparse == bool(sequence.segment and chunk.start < sequence.prompt_length)
            if chunk.sparse:
                assert (len(plan), chunk.start % sequence.segment) == (1, 0)
                assert chunk.end == min(chunk.start + sequence.segment, sequence.prompt_length)
            for number, table in enumerate(chunk.page_tables):
                for position in range(chunk.start, chunk.end):
                    page = table[position // size]
                    assert self.cache.pools[number].holders[page] == 1, "a shared page is written"
                    assert writers.setdefault((number, page), sequence) is sequence
                    self.memory[number, page, position % size] = origin(sequence, text, position)

        results = []
        for item, text in zip(plan, texts, strict=True):
            chunk = item.chunk
            for number, table in enumerate(chunk.page_tables):
                window = self.cache.pools[number].window or chunk.end
                for position in range(max(0, chunk.start - window + 1), chunk.end):
                    found = self.memory[number, table[position // size], position % size]
                    assert found == origin(item.sequence, text, position), (
                        "attention would read another's keys"
                    )
            token = None
            if chunk.draw:
                assert chunk.draw.output_position == chunk.end - item.sequence.prompt_length
                token = self.last_tokens[chunk.slot] = next_token(text, chunk.draw.sample_index)
            results.append((item, token))
        return results


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(
    max_examples=400, stateful_step_count=40, deadline=None, database=None
)


def test_a_segment_that_was_finished_by_generated_tokens_is_not_served_to_a_prompt():
    cache = KVCache({None: 10}, page_size=4, segment=8)
    first = Sequence([0] * 9, 6, 20, SamplingParams(), segment=8)
    assert cache.admit(first)
    cache.reserve(first, 8)
    cache.commit(first, 8)
    for prompt_length, hit in [(9, 0), (7, 0), (6, 8)]:  # the last is `first`, after preemption
        later = Sequence([0] * 9, prompt_length, 20, SamplingParams(), segment=8)
        assert cache.admit(later)
        assert later.computed == hit
