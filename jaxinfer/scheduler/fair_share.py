"""Who runs next and who gives way, when calls compete for the slots.

Clients get equal shares. A client's share goes to its calls of the lowest priority value, in equal
parts, and a call's part goes to its sequences in the order that they came. Between equals, the one
that has waited longest for a turn goes first.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import count

from jaxinfer.scheduler.sequence import Caller, Sequence


class FairShare:
    """Holds the waiting sequences, and counts the running ones of each client and call."""

    def __init__(self) -> None:
        self._queues: dict[Caller, deque[Sequence]] = {}
        self.paused: set[Caller] = set()
        self._running_by_client: Counter[str] = Counter()
        self._running_by_caller: Counter[Caller] = Counter()
        self._clock = count(1)
        self._waiting_since: dict[Caller, int] = {}
        self._last_turn_by_client: dict[str, int] = {}
        # These are worked out again only after a change, since most steps bring none.
        self._candidates: list[Sequence] | None = None
        self._smallest_idle: Sequence | None = None
        self._is_ranked = True

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.caller, deque()).append(sequence)
        self._waiting_since.setdefault(sequence.caller, next(self._clock))
        self._candidates = None

    def add_first(self, sequence: Sequence) -> None:
        """Puts it ahead of its call's other waiting sequences."""
        self._queues.setdefault(sequence.caller, deque()).appendleft(sequence)
        self._waiting_since.setdefault(sequence.caller, sequence.admitted_at)
        self._candidates = None

    def candidates(self) -> list[Sequence]:
        """Each client's next sequence. The first has the best claim to a slot."""
        if self._candidates is None or any(seq.is_finished for seq in self._candidates):
            self._drop_finished()
            self._smallest_idle = None
            by_client: dict[str, list[Caller]] = defaultdict(list)
            for caller in self._queues.keys() - self.paused:
                by_client[caller.client].append(caller)
            callers = [min(calls, key=self._claim_within_client) for calls in by_client.values()]
            callers.sort(key=self._claim_among_clients)
            self._candidates = [self._queues[caller][0] for caller in callers]
        return self._candidates

    def take(self, candidate: Sequence) -> None:
        """Takes a candidate out of its queue, as its call's and its client's turn."""
        self._queues[candidate.caller].popleft()
        candidate.admitted_at = next(self._clock)
        self._waiting_since[candidate.caller] = candidate.admitted_at
        self._last_turn_by_client[candidate.caller.client] = candidate.admitted_at
        self._candidates = None

    def count_running(self, caller: Caller, change: int) -> None:
        self._running_by_client[caller.client] += change
        self._running_by_caller[caller] += change
        if not self._running_by_caller[caller]:
            del self._running_by_caller[caller]
        self._candidates = None
        self._is_ranked = False

    def smallest_idle(self) -> Sequence | None:
        """The shortest next sequence of a call that has none running, and that no call of the same
        client outranks."""
        if self._smallest_idle and self._smallest_idle.is_finished:
            self._candidates = None
        candidates = self.candidates()
        if self._smallest_idle is None:
            priorities = {seq.caller.client: seq.caller.priority for seq in candidates}
            idle = [
                self._queues[caller][0]
                for caller in self._queues
                if caller not in self._running_by_caller
                and caller not in self.paused
                and caller.priority == priorities[caller.client]
            ]
            self._smallest_idle = min(idle, key=lambda seq: len(seq.token_ids), default=None)
        return self._smallest_idle

    def next_without_extras(self) -> Sequence | None:
        """Of the calls whose next sequence has none, that of the one with the best claim."""
        self.candidates()  # This drops those that have finished.
        heads = {caller: self._queues[caller][0] for caller in self._queues.keys() - self.paused}
        plain = [caller for caller, head in heads.items() if not (head.extras or head.is_finished)]

        def claim(caller: Caller) -> tuple[int, ...]:
            return self._running_by_client[caller.client], *self._claim_within_client(caller)

        return heads[min(plain, key=claim)] if plain else None

    def set_paused(self, callers: set[Caller]) -> None:
        self.paused = callers
        self._candidates = None

    def rank(self, running: list[Sequence]) -> None:
        """Sorts them in place, so that the last is the one to give way."""
        if self._is_ranked:
            return
        self._is_ranked = True
        running.sort(key=lambda sequence: sequence.admitted_at)
        if len(self._running_by_caller) > 1:
            in_call = _places(running, [sequence.caller for sequence in running])
            by_claim = sorted(running, key=lambda seq: (seq.caller.priority, in_call[seq]))
            in_client = _places(by_claim, [sequence.caller.client for sequence in by_claim])
            running.sort(key=in_client.__getitem__)

    def rivals(self, candidate: Sequence, ranked: list[Sequence]) -> list[Sequence]:
        """The sequences of a client or a call that has more than its share beside the candidate.

        A lead of one is no reason to give way, or the two would swap places for ever.
        """
        caller = candidate.caller
        largest = ranked[-1].caller.client
        if self._running_by_client[largest] > self._running_by_client[caller.client] + 1:
            return [seq for seq in ranked if seq.caller.client == largest]
        siblings = (seq.caller for seq in reversed(ranked) if seq.caller.client == caller.client)
        last = next(siblings, None)
        if last is None or last.priority < caller.priority:
            return []
        has_more = self._running_by_caller[last] > self._running_by_caller[caller] + 1
        if has_more or last.priority > caller.priority:
            return [seq for seq in ranked if seq.caller is last]
        return []

    def _claim_within_client(self, caller: Caller) -> tuple[int, int, int]:
        return caller.priority, self._running_by_caller.get(caller, 0), self._waiting_since[caller]

    def _claim_among_clients(self, caller: Caller) -> tuple[int, int]:
        last_turn = self._last_turn_by_client.get(caller.client, 0)
        return self._running_by_client[caller.client], max(last_turn, self._waiting_since[caller])

    def _drop_finished(self) -> None:
        for caller, queue in list(self._queues.items()):
            while queue and queue[0].is_finished:
                queue.popleft()
            if not queue:
                del self._queues[caller]
                del self._waiting_since[caller]


def split_evenly(room: int, wanted: dict[Sequence, int]) -> dict[Sequence, int]:
    """Equal parts of at least one token. What a short prompt does not need goes to the others."""
    parts: dict[Sequence, int] = {}
    for sequence in sorted(wanted, key=wanted.__getitem__):
        parts[sequence] = min(wanted[sequence], max(1, room // (len(wanted) - len(parts))))
        room -= parts[sequence]
    return parts


def _places(sequences: list[Sequence], groups: Iterable[object]) -> dict[Sequence, int]:
    """How many of the same group come before each sequence."""
    seen: Counter[object] = Counter()
    places = {}
    for sequence, group in zip(sequences, groups, strict=True):
        places[sequence] = seen[group]
        seen[group] += 1
    return places
