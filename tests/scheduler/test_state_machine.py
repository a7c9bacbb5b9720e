"""The scheduler against a pretend device whose KV slots record the text that was written there."""

from collections import Counter, defaultdict, deque

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxinfer import SamplingParams
from jaxinfer.scheduler.batch import (
    ON_DEVICE,
    BatchResult,
    Chunk,
    DraftResult,
    ScoredTokens,
    SparseStats,
)
from jaxinfer.scheduler.compressed_cache import CompressedCache
from jaxinfer.scheduler.cut_plan import CutPlan
from jaxinfer.scheduler.hybrid_cache import HybridCache
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.pages import CompressedPool
from jaxinfer.scheduler.policies.speculation import DraftLimits
from jaxinfer.scheduler.scheduled_batch import ScheduledBatch
from jaxinfer.scheduler.scheduler import Scheduler
from jaxinfer.scheduler.sequence import Caller, Sequence, Status
from jaxinfer.scheduler.step_size import StepSize

pytestmark = pytest.mark.quick

SPARSE_FROM = 6
DRAFTS = 2
CUT_PLANS = [
    CutPlan(budget=4, window=2, every=None, beta=None, num_layers=1),
    CutPlan(budget=3, window=0, every=1, beta=None, num_layers=1),
    CutPlan(budget=5, window=2, every=3, beta=2, num_layers=2),
]
CALLERS = [Caller("a"), Caller("a"), Caller("a", priority=-1), Caller("b")]


def origin(plan, sequence, text, position):
    """All that a position's keys depend on: in a sparse prompt, the whole of its segment."""
    cuts = cuts_until(plan, sequence, position)
    if not (size := sequence.segment_size):
        return text[: position + 1], None, sequence.extended_rope, cuts
    sparse_end = min(position // size * size + size, sequence.prompt_length)
    return text[: position + 1], text[:sparse_end], sequence.extended_rope, cuts


def cuts_until(plan, sequence, position):
    """The positions of the cuts that come before the token at this one."""
    cuts = [0]
    while plan and cuts[-1] <= position:
        cuts.append(plan.next_cut(sequence.context_length, sequence.prompt_length, cuts[-1]))
    return tuple(cuts[1:-1])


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
        drafts=st.sampled_from([False, False, True]),
        rope_length=st.sampled_from([None, None, 8, 11]),
        states=st.sampled_from([0, 0, 0, 2, 3, 5, 12]),
        plan=st.one_of(st.none(), st.sampled_from(CUT_PLANS)),
    )
    def start(
        self, windows, pages, page_size, slots, budget, segment, drafts, rope_length, states, plan
    ):
        self.cache = KVCache(dict.fromkeys(windows, pages), page_size, segment)
        self.plan = plan
        self.pool_names = windows
        if plan:
            states = drafts = 0
            self.pool_names = [*filter(None, windows), *plan.pools]
            sizes = dict.fromkeys(self.pool_names, pages + 8 // page_size)
            self.cache = CompressedCache(sizes, page_size, segment, plan)
        if states:
            segment = None
            self.cache = HybridCache(dict.fromkeys(windows, pages), page_size, states)
        self.has_states, self.states = bool(states), {}
        self.segment, budget = segment, max(budget, segment or 0)
        step_size = StepSize([size for size in (2, 6) if size < budget] + [budget], step_cost=1)
        drafting = DraftLimits(DRAFTS, max_sequences=2, max_length=1000) if drafts else None
        self.scheduler = Scheduler(self.cache, slots, step_size, drafting, rope_length)
        self.rope_length = rope_length or 1000
        self.slots, self.budget = slots, budget
        self.sequences, self.in_flight = [], (ScheduledBatch(), [])
        self.outputs = {}  # Each sequence's tokens when it finished.
        self.beams = {}  # For each, how many more generations fork from it.
        self.forced = defaultdict(set)  # The positions of a beam's tokens, which were not sampled.
        # The device knows only what batches have told it.
        self.memory, self.last_tokens, self.owners, self.heard = {}, {}, {}, {}
        self.page_tables = defaultdict(dict)
        self.num_dropped, self.queries = Counter(), {}

    @rule(
        stem=st.sampled_from([[], [0] * 9, [0, 1] * 4]),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=6),
        new=st.integers(1, 10),
        n=st.sampled_from([1, 2, 3, 6]),
        scores_prompt=st.booleans(),
        on_host=st.booleans(),
        caller=st.sampled_from(CALLERS),
    )
    def add(self, stem, tail, new, n, scores_prompt, on_host, caller):
        self.queue(stem, tail, new, n, scores_prompt, on_host, caller)

    def queue(self, stem, tail, new, n, scores_prompt, on_host, caller):
        capacity = self.cache.longest_sequence or 100
        prompt = (stem + tail)[:capacity]
        limit = min(len(prompt) + new, capacity + 1)
        if self.plan and new > 1:
            capacity = self.cache.longest_after(len(prompt), len(prompt)) or 100
            limit = min(len(prompt) + 2 * new, capacity + 1)
        segment = self.segment if len(prompt) >= SPARSE_FROM else None
        leader = Sequence(prompt, len(prompt), limit, SamplingParams(), caller=caller)
        leader.segment_size = segment
        siblings = [leader.make_sibling(index, limit) for index in range(1, n)]
        leader.pending_forks = deque(siblings)
        leader.needs_prompt_logprobs = scores_prompt
        if on_host:
            leader.token_mask = b"mask"
            leader.first_masked_position = 0
        self.sequences += [leader, *siblings]
        self.scheduler.add(leader)
        return leader

    @rule(
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=9),
        generations=st.integers(1, 3),
        caller=st.sampled_from(CALLERS),
    )
    def add_search(self, tail, generations, caller):
        if self.plan and self.plan.every:
            return
        self.beams[self.queue([], tail, 1, 1, False, False, caller)] = generations

    @precondition(lambda self: self.suspended())
    @rule(data=st.data(), tokens=st.sampled_from([[], [0], [1], [1, 0]]))
    def branch(self, data, tokens):
        self.fork_beam(data.draw(st.sampled_from(self.suspended())), tokens)

    def fork_beam(self, parent, tokens):
        fits = len(parent.token_ids) <= (self.cache.longest_sequence or 100)
        for token in tokens if fits and self.beams[parent] else ():
            child = parent.make_sibling(0, len(parent.token_ids) + 1)
            self.scheduler.fork(parent, child, token)
            self.beams[child] = self.beams[parent] - 1
            self.forced[child] = self.forced[parent] | {len(child.token_ids) - 1}
            self.sequences.append(child)
        self.finish(parent)

    @rule(count=st.integers(1, 4), accepted=st.integers(0, DRAFTS))
    def step(self, count, accepted=1):
        for _ in range(count):
            scheduled = self.scheduler.schedule()
            assert scheduled.batch.num_tokens <= self.budget
            launched = scheduled, self.run_on_device(scheduled, accepted)
            previous, self.in_flight = self.in_flight, launched
            self.commit(*previous)

    def commit(self, scheduled, sampled):
        scheduler, count = self.scheduler, len(scheduled.decoding)
        token_ids = [tokens[0] for tokens in sampled[:count]]
        scheduler.commit_decodes(scheduled, token_ids)
        drafts = []
        for row, (sequence, tokens) in enumerate(zip(scheduled.decoding, sampled, strict=False)):
            if not scheduled.is_stale_decode(row):
                self.finish_if_full(sequence)
            accepted_rows = list(range(len(token_ids), len(token_ids) + len(tokens) - 1))
            drafts.append(DraftResult(DRAFTS if scheduled.batch.draft_rows else 0, accepted_rows))
            token_ids += tokens[1:]
        if scheduler.speculation:
            result = BatchResult(ScoredTokens(token_ids), [], drafts)
            for sequence, _ in scheduler.speculation.commit_drafts(scheduled, result):
                self.finish_if_full(sequence)
        for number, chunk in enumerate(scheduled.batch.chunks):
            if not scheduled.is_stale_chunk(number):
                self.commit_chunk(scheduled.prefilling[number], chunk, sampled[count + number])

    def commit_chunk(self, sequence, chunk, tokens):
        extended = self.scheduler.commit_chunk(sequence, chunk, tokens)
        if chunk.sparse:
            stats = SparseStats(len(chunk.token_ids))
            total = self.scheduler.sparse.commit_segment(sequence, chunk, stats)
            assert bool(total) == (chunk.end == sequence.prompt_length)
            if total and all(pool.window != 1 for pool in self.cache.pools):
                assert total.pairs == chunk.end
        for receiver in extended:
            if receiver in self.beams:
                self.scheduler.admission.suspend(receiver)
            else:
                self.finish_if_full(receiver)

    def finish_if_full(self, sequence):
        assert len(sequence.token_ids) <= sequence.max_length
        if len(sequence.token_ids) == sequence.max_length:
            self.finish(sequence)

    def finish(self, sequence):
        self.outputs[sequence] = sequence.token_ids
        self.scheduler.finish(sequence)

    @precondition(lambda self: self.live())
    @rule(data=st.data())
    def abort(self, data):
        self.finish(self.live()[data.draw(st.integers(0, len(self.live()) - 1))])

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        running = self.scheduler.running
        self.scheduler.admission.preempt(running[data.draw(st.integers(0, len(running) - 1))])

    @rule(callers=st.sets(st.sampled_from(CALLERS), max_size=2))
    def pause(self, callers):
        self.scheduler.admission.set_paused(callers)

    @invariant()
    def every_page_is_free_or_held_by_a_sequence_that_can_be_evicted(self):
        admission = self.scheduler.admission
        holders = [*admission.running, *admission.paused, *admission.parked]
        for number, pool in enumerate(self.cache.pools):
            tables = [sequence.page_tables[number] for sequence in holders]
            held = Counter(page for table in tables for page in table.held())
            held.update(table.copy_source for table in tables if table.copy_source is not None)
            if isinstance(self.pool_names[number], CompressedPool):
                assert self.cache._uncut.keys() | self.cache._coming.keys() <= set(holders)
                for uncut in self.cache._uncut.values():
                    held.update(uncut[number].pages)
                for coming in self.cache._coming.values():
                    held.update(coming.set_aside[number])
            assert pool.ref_counts == [held[page] for page in range(pool.size)]
            assert pool.num_free == pool.size - len(held)
            for sequence, table in zip(holders, tables, strict=True) if pool.window else ():
                behind = max(0, sequence.num_committed_tokens - pool.window + 1)
                assert table.first_held == behind // self.cache.page_size

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        self.scheduler.admission.set_paused(set())
        for turn in range(100 * len(self.sequences)):
            if not self.live():
                break
            self.step(1, accepted=turn % (1 + DRAFTS))
            for beam in self.suspended():
                self.fork_beam(beam, [0, 1])
        assert not self.live(), "the scheduler is stuck"
        assert self.cache.pages_in_use == 0
        for sequence, tokens in self.outputs.items():
            for end in set(range(sequence.prompt_length, len(tokens))) - self.forced[sequence]:
                assert tokens[end] == next_token(tokens[:end], sequence.index)

    def suspended(self):
        return [beam for beam in self.beams if beam.status is Status.SUSPENDED]

    def live(self):
        return [sequence for sequence in self.sequences if not sequence.is_finished]

    def run_on_device(self, scheduled, accepted):
        """Returns each row's sampled tokens. With drafts, the first `accepted` are right."""
        batch = scheduled.batch
        for new in batch.new_sequences:
            self.owners[new.slot], self.heard[new.slot] = new, []
            self.queries[new.slot] = set()
            for pool, count in enumerate(new.num_dropped):
                self.num_dropped[new.slot, pool] = count
        for slot, pool, first_column, pages in batch.new_pages:
            self.page_tables[slot, pool].update(enumerate(pages, first_column))
        for slot, tokens in batch.new_token_ids.items():
            self.heard[slot] += tokens

        self.copy_pages(batch.page_copies)

        decodes = batch.decodes
        assert set(decodes.token_ids) <= {ON_DEVICE}
        chunks = [
            Chunk(slot, position, [self.last_tokens[slot]], samples=True)
            for slot, position in zip(decodes.slots, decodes.positions, strict=True)
        ] + batch.chunks
        assert len({chunk.slot for chunk in chunks}) == len(chunks) <= self.slots
        assert not (batch.draft_rows and batch.chunks)

        rows, writers = [], {}
        for sequence, chunk in zip(scheduled.decoding + scheduled.prefilling, chunks, strict=True):
            text = (*sequence.token_ids[: chunk.start], *chunk.token_ids)
            assert len(text) == chunk.end
            assert batch.masks.get(chunk.slot) == sequence.token_mask
            assert sequence.token_mask is None or chunk.end <= len(sequence.token_ids)
            assert chunk.sparse == bool(
                sequence.segment_size and chunk.start < sequence.prompt_length
            )
            if chunk.sparse:
                assert (len(chunks), chunk.start % sequence.segment_size) == (1, 0)
                assert chunk.end == min(chunk.start + sequence.segment_size, sequence.prompt_length)
            if batch.draft_rows:
                assert tuple(self.heard[chunk.slot]) == text
                for ahead in range(DRAFTS):
                    text += (next_token(text, sequence.index) ^ (ahead >= accepted),)
            self.queries[chunk.slot].update(range(chunk.start, chunk.end))
            assert cuts_until(self.plan, sequence, chunk.start) == cuts_until(
                self.plan, sequence, chunk.end - 1
            )
            for position, place in self.places(sequence, chunk, len(text), False):
                number, page, _ = place
                assert self.is_writable(number, page, position, sequence), "a shared key is written"
                assert writers.setdefault((number, page), sequence) is sequence
                self.memory[place] = origin(self.plan, sequence, text, position)
            rows.append((sequence, chunk, text))

        if self.has_states:
            self.update_states(rows, batch.states)
        sampled = []
        for sequence, chunk, text in rows:
            for position, place in self.places(sequence, chunk, len(text), True):
                expected = origin(self.plan, sequence, text, position)
                assert self.memory[place] == expected, "attention reads another's keys"
            owner = self.owners[chunk.slot]
            assert owner.extended_rope == (
                max(len(text), len(sequence.token_ids)) > self.rope_length
            )
            assert owner.prompt_length == sequence.prompt_length
            count = 1 + accepted if batch.draft_rows else int(chunk.samples)
            tokens = [next_token(text[: chunk.end + n], owner.sample_index) for n in range(count)]
            if tokens:
                self.last_tokens[chunk.slot] = tokens[-1]
            for offset in range(1, chunk.num_forks + 1):
                tokens.append(next_token(text, owner.sample_index + offset))
            sampled.append(tokens)
        for cut in batch.cuts:
            self.run_cut(cut)
        return sampled

    def run_cut(self, cut):
        """It keeps the first token and the latest ones."""
        assert self.queries[cut.slot] >= set(range(cut.position - self.plan.window, cut.position))
        assert cut.length == cut.position - self.num_dropped[cut.slot, cut.pool]
        assert all(map(self.cache.pools[cut.pool].is_exclusive, cut.pages))
        indices = [0, *range(cut.length - cut.num_kept + 1, cut.length)]
        kept = [self.memory[self.place(cut.slot, cut.pool, index)] for index in indices]
        self.page_tables[cut.slot, cut.pool].update(enumerate(cut.pages))
        self.num_dropped[cut.slot, cut.pool] = cut.position - cut.num_kept
        for index, entry in enumerate(kept):
            self.memory[self.place(cut.slot, cut.pool, index)] = entry

    def update_states(self, rows, states):
        """A state records the text that it has seen. The rows of a step run in any order."""
        written = {}
        for row, ((sequence, chunk, text), (source, destinations)) in enumerate(
            zip(rows, states, strict=True)
        ):
            seen = ((), sequence.extended_rope) if source is None else self.states[source]
            assert seen == (text[: chunk.start], sequence.extended_rope), "it reads a wrong state"
            others_read = {other.source for other in states[:row] + states[row + 1 :]}
            for end, state in zip(range(chunk.end, len(text) + 1), destinations, strict=True):
                assert state not in others_read | written.keys()
                written[state] = text[:end], sequence.extended_rope
        self.states |= written

    def copy_pages(self, copies):
        sources = {(pool, source) for pool, source, _ in copies}
        destinations = {(pool, destination) for pool, _, destination in copies}
        assert len(destinations - sources) == len(copies), "the order of the copies would matter"
        for pool, source, destination in copies:
            for offset in range(self.cache.page_size):
                self.memory[pool, destination, offset] = self.memory.get((pool, source, offset))

    def is_writable(self, pool, page, position, writer):
        """Others may hold the page only as forks that need no more than its earlier tokens."""
        if self.cache.pools[pool].ref_counts[page] == 1:
            return True
        return all(
            other.status in (Status.WAITING, Status.ADMITTED)
            and other.num_computed_tokens <= position
            for other in self.live()
            if other is not writer and other.page_tables and page in other.page_tables[pool].held()
        )

    def places(self, sequence, chunk, end, reading):
        """The position and the place of each token that a row writes, or that it reads."""
        for number, pool in enumerate(self.cache.pools):
            first = max(0, chunk.start - (pool.window or end) + 1) if reading else chunk.start
            dropped = self.num_dropped[chunk.slot, number]
            assert dropped == self.expected_drop(sequence, number, chunk.start)
            for position in range(first, end):
                if not 0 < position <= dropped:
                    yield position, self.place(chunk.slot, number, max(0, position - dropped))

    def expected_drop(self, sequence, number, position):
        name = self.pool_names[number]
        if not isinstance(name, CompressedPool):
            return 0
        cuts = cuts_until(self.plan, sequence, position)
        return max([0, *(cut - self.plan.budgets_at(cut)[name.index] for cut in cuts)])

    def place(self, slot, pool, index):
        column, offset = divmod(index, self.cache.page_size)
        return pool, self.page_tables[slot, pool][column], offset


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(
    max_examples=600, stateful_step_count=40, deadline=None, database=None
)


def test_a_segment_that_was_finished_by_generated_tokens_is_not_served_to_a_prompt():
    cache = KVCache({None: 10}, page_size=4, segment_size=8)
    first = Sequence([0] * 9, 6, 20, SamplingParams(), segment_size=8)
    assert cache.admit(first)
    cache.reserve(first, 8)
    cache.commit(first, 8)
    for prompt_length, hit in [(9, 0), (7, 0), (6, 8)]:  # the last is `first`, after preemption
        later = Sequence([0] * 9, prompt_length, 20, SamplingParams(), segment_size=8)
        assert cache.admit(later)
        assert later.num_computed_tokens == hit
