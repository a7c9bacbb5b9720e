"""Spends each step's token budget on closing the gap between known and computed tokens."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxinfer.config import adjusts_logits
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.scheduler.plan import ON_DEVICE, Chunk, Draw, History, News, Plan, ScoredToken, Tally
from jaxinfer.scheduler.sequence import Sequence


class Scheduled(NamedTuple):
    sequence: Sequence
    epoch: int
    chunk: Chunk

    @property
    def void(self) -> bool:
        """The sequence finished or was preempted while this chunk was in flight."""
        return self.epoch != self.sequence.epoch


@dataclass
class Step:
    repeats: list[Sequence] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)  # of the repeats
    scheduled: list[Scheduled] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.repeats or self.scheduled)

    def plan(self) -> Plan:
        slots: list[Any] = [sequence.slot for sequence in self.repeats]
        return Plan(slots, [item.chunk for item in self.scheduled])


class Drafting(NamedTuple):
    tokens: int  # for each sequence
    most_sequences: int  # a larger batch gets no drafts
    max_length: int  # of a page table


@dataclass
class Counts:
    """Since the engine started. The names are those of `Stats`."""

    preemptions: int = 0
    computed_tokens: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """First come, first served. At most one planned step is uncommitted when the next is planned.

    Pages and slots are freed at once, even with a step in flight: the device runs steps in order,
    so that step's writes land before those of the next owner.
    """

    def __init__(
        self,
        cache: KVCache,
        max_sequences: int,
        token_budget: int,
        drafting: Drafting | None = None,
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counts = Counts()
        self._drafting = drafting
        self._token_budget = token_budget
        self._ran_segment = False
        self._free_slots = list(range(max_sequences))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def plan(self) -> Step:
        """A sparse segment has a step to itself, so that no company can change its rounding and
        with that its selection. Segments and the other sequences take turns."""
        changing = [sequence for sequence in self.running if not sequence.repeats_left]
        if any(map(self._holds_up_the_plan, changing)):
            return Step()
        step = Step() if self._ran_segment else self._plan_segment(changing)
        step = step or self._plan_dense() or self._plan_segment(self.running)
        chunks = [item.chunk for item in step.scheduled]
        self._ran_segment = any(chunk.sparse for chunk in chunks)
        self.counts.computed_tokens += len(step.repeats) + sum(len(c.tokens) for c in chunks)
        if self._drafting:
            self._make_room_for_drafts(step.scheduled, self._drafting)
        return step

    def commit_repeats(
        self, step: Step, results: list[ScoredToken | None]
    ) -> list[tuple[Sequence, ScoredToken | None]]:
        """Accepts those that came back finite, and returns all that are not void."""
        page_size, eventful, live = self.cache.page_size, self.cache.eventful_offsets, []
        for sequence, epoch, scored in zip(step.repeats, step.epochs, results, strict=True):
            if epoch != sequence.epoch:
                continue
            live.append((sequence, scored))
            if scored:
                end = sequence.committed + 1
                if end % page_size in eventful:
                    self.cache.commit(sequence, end)
                sequence.committed = end
                sequence.tokens.append(scored.token)
                sequence.drawing -= 1
                self.counts.generated_tokens += 1
        return live

    def commit(self, scheduled: Scheduled, token: int | None, tally: Tally | None = None) -> None:
        """Accepts a chunk that came back finite, and the token that it drew."""
        sequence, _, chunk = scheduled
        if tally:
            sequence.tally = sequence.tally.plus(tally)
        self.cache.commit(sequence, chunk.end)
        self.counts.prefilled_tokens += max(0, min(chunk.end, sequence.prompt_length) - chunk.start)
        if token is not None:
            self.counts.generated_tokens += 1
            sequence.tokens.append(token)
            sequence.drawing -= 1
            sequence.scores_prompt = False
            self._start_followers(sequence)

    def record_drafts(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.counts.drafted_tokens += drafted
        self.counts.accepted_tokens += accepted
        sequence.back_off.record(drafted, accepted)
        sequence.awaits_verdict = False

    def accept(self, sequence: Sequence, following: int) -> None:
        """The last token was also the draft, so it has been computed, and has drawn `following`."""
        sequence.computed += 1
        self.counts.computed_tokens += 1
        self.counts.generated_tokens += 1
        self.cache.commit(sequence, sequence.computed)
        sequence.tokens.append(following)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. One that waits is dropped when its turn comes."""
        sequence.finished = True
        if sequence.slot is not None:
            self._evict(sequence)
        self._start_followers(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting.appendleft(sequence)
        self.counts.preemptions += 1

    def _holds_up_the_plan(self, sequence: Sequence) -> bool:
        """Drafts and masks follow the last token. If the others went ahead, the batch would split
        in two."""
        needs_token = sequence.mask is not None or self._wants_drafts(sequence)
        return sequence.awaits_verdict or (sequence.drawing > 0 and needs_token)

    def _wants_drafts(self, sequence: Sequence) -> bool:
        small = self._drafting is not None and len(self.running) <= self._drafting.most_sequences
        has_use = sequence.known < sequence.max_length
        return small and has_use and sequence.may_speculate and not sequence.back_off.pause

    def _make_room_for_drafts(self, step: list[Scheduled], drafting: Drafting) -> None:
        """Only in a step of decoding alone, and never at the cost of a preemption."""
        wanted = [self._wants_drafts(sequence) for sequence, _, _ in step]
        if any(wanted) and all(
            chunk.decoding
            and chunk.draw
            and chunk.tokens != [ON_DEVICE]
            and sequence.may_speculate
            and chunk.end + drafting.tokens <= drafting.max_length
            and self.cache.reserve(sequence, drafting.tokens) == drafting.tokens
            for sequence, _, chunk in step
        ):
            for (sequence, _, chunk), wants_drafts in zip(step, wanted, strict=True):
                chunk.page_tables = [table.pages.copy() for table in sequence.tables]
                chunk.wants_drafts = wants_drafts
                sequence.awaits_verdict = True

    def _plan_segment(self, candidates: list[Sequence]) -> Step:
        sequence = next((sequence for sequence in candidates if sequence.next_segment), None)
        if sequence and (count := self._make_room(sequence, sequence.next_segment)):
            return Step(scheduled=[self._take(sequence, count)])
        return Step()

    def _plan_dense(self) -> Step:
        step, running = Step(), self.running
        budget, preemptions, crowded = self._token_budget, self.counts.preemptions, False
        position = 0
        while budget:
            if position == len(running):
                crowded |= self.counts.preemptions > preemptions
                if crowded or not self._admit():
                    break
            sequence = running[position]
            position += 1
            if sequence.repeats_left:
                sequence.repeats_left -= 1
                sequence.computed += 1
                sequence.drawing += 1
                step.repeats.append(sequence)
                step.epochs.append(sequence.epoch)
                budget -= 1
            elif sequence.segment and sequence.committed < sequence.prompt_length:
                crowded = True  # those behind it wait, and may then hit its pages
            elif wanted := min(sequence.uncomputed, budget):
                count = self._make_room(sequence, wanted)
                crowded |= count < wanted
                if count:
                    step.scheduled.append(self._take(sequence, count))
                    budget -= count
        return step

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not (self.waiting and self._free_slots and self.cache.admit(self.waiting[0])):
            return False
        sequence = self.waiting.popleft()
        sequence.slot = self._free_slots.pop()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(sequence)
        return True

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """Takes pages only from younger sequences, so the oldest always advances."""
        while not (count := self.cache.reserve(sequence, wanted)):
            if self.running[-1] is sequence:
                break
            self.preempt(self.running[-1])
        return count

    def _take(self, sequence: Sequence, count: int) -> Scheduled:
        assert sequence.slot is not None
        start, end, params = sequence.computed, sequence.computed + count, sequence.params
        tokens = sequence.tokens[start:end]
        tokens += [ON_DEVICE] * (count - len(tokens))
        page_tables = [table.pages.copy() for table in sequence.tables]
        chunk = Chunk(
            sequence.slot, start, tokens, page_tables, params, sparse=sequence.next_segment > 0
        )
        if self._drafting:
            chunk.news = News(sequence.told, sequence.tokens[sequence.told :])
            sequence.told = len(sequence.tokens)
        prompt_length = sequence.prompt_length
        chunk.decoding = count == 1 and start >= prompt_length
        if sequence.scores_prompt:
            chunk.targets = sequence.tokens[start + 1 : min(end + 1, prompt_length)]
        if end == sequence.known:
            position = end - prompt_length
            banned = sequence.stop_ids if position < params.min_tokens else frozenset()
            chunk.draw = Draw(sequence.seed, sequence.index, position, banned, sequence.mask)
            if adjusts_logits(params) and not sequence.has_history_on_device:
                known = sequence.tokens
                chunk.history = History(known[:prompt_length], known[prompt_length:])
                sequence.has_history_on_device = True
            sequence.drawing += 1
            if not (banned or chunk.sparse or sequence.mask is not None or self._drafting):
                # Until it needs another page, or reaches the token that is never computed.
                in_page = -end % self.cache.page_size
                sequence.repeats_left = min(in_page, sequence.max_length - sequence.known)
        sequence.computed = end
        return Scheduled(sequence, sequence.epoch, chunk)

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.has_history_on_device = None, False
        sequence.computed = sequence.committed = sequence.drawing = sequence.told = 0
        sequence.repeats_left, sequence.awaits_verdict = 0, False
        sequence.epoch += 1

    def _start_followers(self, leader: Sequence) -> None:
        self.waiting.extendleft(reversed(leader.followers))
        leader.followers = []
