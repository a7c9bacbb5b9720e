"""The scheduler against a pretend device whose KV slots record the text that was written there."""

from collections import Counter, defaultdict

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxinfer import SamplingParams
from jaxinfer.scheduler.batch import ON_DEVICE, Chunk, Tally
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.scheduler import Drafting, ScheduledBatch, Scheduler
from jaxinfer.scheduler.sequence import Caller, Sequence
from jaxinfer.scheduler.step_size import StepSize

pytestmark = pytest.mark.quick

SPARSE_FROM = 6
DRAFTS = 2
CALLERS = [Caller("a"), Caller("a"), Caller("a", priority=-1), Caller("b")]


def origin(sequence, text, position):
    """All that a position's keys depend on: in a sparse prompt, the whole of its segment."""
    if not (size := sequence.segment):
        return text[: position + 1], None, sequence.extended_rope
    sparse_end = min(position // size * size + size, sequence.prompt_length)
    return text[: position + 1], text[:sparse_end], sequence.extended_rope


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
    )
    def start(self, windows, pages, page_size, slots, budget, segment, drafts, rope_length):
        self.cache = KVCache(dict.fromkeys(windows, pages), page_size, segment)
        self.segment, budget = segment, max(budget, segment or 0)
        step_size = StepSize([size for size in (2, 6) if size < budget] + [budget], step_cost=1)
        drafting = Drafting(DRAFTS, most_sequences=2, max_length=1000) if drafts else None
        self.scheduler = Scheduler(self.cache, slots, step_size, drafting, rope_length)
        self.rope_length = rope_length or 1000
        self.slots, self.budget = slots, budget
        self.sequences, self.in_flight = [], (ScheduledBatch(), [])
        # The device knows only what batches have told it.
        self.memory, self.last_tokens, self.owners, self.heard = {}, {}, {}, {}
        self.page_tables = defaultdict(dict)

    @rule(
        stem=st.sampled_from([[], [0] * 9, [0, 1] * 4]),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=6),
        new=st.integers(1, 10),
        n=st.integers(1, 3),
        scores_prompt=st.booleans(),
        on_host=st.booleans(),
        caller=st.sampled_from(CALLERS),
    )
    def add(self, stem, tail, new, n, scores_prompt, on_host, caller):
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
        for sequence in group:
            sequence.caller = caller
        leader.followers, leader.scores_prompt = followers, scores_prompt
        if on_host:
            leader.mask, leader.may_speculate = b"mask", False
        self.sequences += group
        self.scheduler.add(leader)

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
        scheduler.commit_decodes(scheduled, [tokens[0] for tokens in sampled[:count]])
        decodes = zip(scheduled.decoding, scheduled.decoding_epochs, strict=True)
        live = [sequence for sequence, epoch in decodes if epoch == sequence.epoch]
        for sequence, tokens in zip(scheduled.decoding, sampled, strict=False):
            if sequence in live and scheduler.drafting:
                for token in tokens[1 : 1 + sequence.max_length - len(sequence.tokens)]:
                    scheduler.accept(sequence, token)
                drafted = DRAFTS if scheduled.batch.draft_rows else 0
                scheduler.record_drafts(sequence, drafted, len(tokens) - 1)
        rows = scheduled.prefilling, scheduled.prefilling_epochs, scheduled.batch.chunks
        for sequence, epoch, chunk, tokens in zip(*rows, sampled[count:], strict=True):
            if epoch == sequence.epoch:
                tally = Tally(len(chunk.tokens)) if chunk.sparse else None
                scheduler.commit_chunk(sequence, chunk, tokens[0] if tokens else None, tally)
                if tally and all(pool.window != 1 for pool in self.cache.pools):
                    assert sequence.tally.pairs == chunk.end
                live.append(sequence)
        for sequence in live:
            assert len(sequence.tokens) <= sequence.max_length
            if len(sequence.tokens) == sequence.max_length:
                scheduler.finish(sequence)

    @precondition(lambda self: self.live())
    @rule(data=st.data())
    def abort(self, data):
        self.scheduler.finish(self.live()[data.draw(st.integers(0, len(self.live()) - 1))])

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        running = self.scheduler.running
        self.scheduler.admission.preempt(running[data.draw(st.integers(0, len(running) - 1))])

    @rule(caller=st.sampled_from(CALLERS), pauses=st.booleans())
    def pause_or_resume(self, caller, pauses):
        (self.scheduler.admission.pause if pauses else self.scheduler.admission.resume)(caller)

    @invariant()
    def every_page_is_free_or_held_by_a_sequence_with_a_slot(self):
        holders = self.scheduler.running + self.scheduler.admission.paused
        for number, pool in enumerate(self.cache.pools):
            held = Counter(p for s in holders for p in s.tables[number].held())
            assert pool.holders == [held[page] for page in range(pool.size)]
            assert pool.free_count == pool.size - len(held)
            for sequence in holders if pool.window else ():
                behind = max(0, sequence.committed - pool.window + 1) // self.cache.page_size
                assert sequence.tables[number].first_held == behind

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for caller in CALLERS:
            self.scheduler.admission.resume(caller)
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

    def run_on_device(self, scheduled, accepted):
        """Returns each row's sampled tokens. With drafts, the first `accepted` are right."""
        batch = scheduled.batch
        for new in batch.new_sequences:
            self.owners[new.slot], self.heard[new.slot] = new, []
        for slot, pool, first_column, pages in batch.new_pages:
            self.page_tables[slot, pool].update(enumerate(pages, first_column))
        for slot, tokens in batch.new_token_ids.items():
            self.heard[slot] += tokens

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
            text = (*sequence.tokens[: chunk.start], *chunk.tokens)
            assert len(text) == chunk.end
            assert batch.masks.get(chunk.slot) == sequence.mask
            assert sequence.mask is None or chunk.end <= len(sequence.tokens)
            assert chunk.sparse == bool(sequence.segment and chunk.start < sequence.prompt_length)
            if chunk.sparse:
                assert (len(chunks), chunk.start % sequence.segment) == (1, 0)
                assert chunk.end == min(chunk.start + sequence.segment, sequence.prompt_length)
            if batch.draft_rows:
                assert tuple(self.heard[chunk.slot]) == text
                for ahead in range(DRAFTS):
                    text += (next_token(text, sequence.index) ^ (ahead >= accepted),)
            for number, position, page in self.places(chunk.slot, chunk.start, len(text), False):
                assert self.cache.pools[number].holders[page] == 1, "a shared page is written"
                assert writers.setdefault((number, page), sequence) is sequence
                place = number, page, position % self.cache.page_size
                self.memory[place] = origin(sequence, text, position)
            rows.append((sequence, chunk, text))

        sampled = []
        for sequence, chunk, text in rows:
            for number, position, page in self.places(chunk.slot, chunk.start, len(text), True):
                found = self.memory[number, page, position % self.cache.page_size]
                assert found == origin(sequence, text, position), "attention reads another's keys"
            owner = self.owners[chunk.slot]
            assert owner.extended_rope == (max(len(text), len(sequence.tokens)) > self.rope_length)
            assert owner.prompt_length == sequence.prompt_length
            count = 1 + accepted if batch.draft_rows else int(chunk.samples)
            tokens = [next_token(text[: chunk.end + n], owner.sample_index) for n in range(count)]
            if tokens:
                self.last_tokens[chunk.slot] = tokens[-1]
            sampled.append(tokens)
        return sampled

    def places(self, slot, start, end, reading):
        """The pool, position and page of each token that a row writes, or that it reads."""
        for number, pool in enumerate(self.cache.pools):
            first = max(0, start - (pool.window or end) + 1) if reading else start
            table = self.page_tables[slot, number]
            for position in range(first, end):
                yield number, position, table[position // self.cache.page_size]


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
