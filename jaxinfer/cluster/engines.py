"""The engine on several hosts. Each makes the same calls and gets the same outputs."""

import dataclasses
import hashlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping

from jax.sharding import Mesh

from jaxinfer.checkpoint.sources import WeightSources
from jaxinfer.cluster import messages
from jaxinfer.cluster.hosts import LEADER, Hosts
from jaxinfer.cluster.messages import ORDER_JSON, ORDERS, RESULTS, RESULTS_JSON
from jaxinfer.engine import Engine
from jaxinfer.outputs import RequestOutput, Stats
from jaxinfer.replica import Inbox, Launched, Layout
from jaxinfer.request import Request
from jaxinfer.runner.runner import Runner
from jaxinfer.scheduler.plan import Chunk, ChunkResult


class _ClusterEngine(Engine):
    def __init__(self, layout: Layout, runners: Mapping[int, Runner], hosts: Hosts) -> None:
        super().__init__(layout, runners)
        self._hosts = hosts
        self._call_numbers = itertools.count()

    def warm_up(self) -> None:
        self._hosts.agree({"the call": "warmup"})
        with self._hosts.together():
            super().warm_up()

    def update_weights(self, sources: WeightSources) -> None:
        self._hosts.agree({"the call": "update_weights"})
        super().update_weights(sources)

    def _begin_call(self, requests: list[Request]) -> int:
        digest = hashlib.sha256()
        for request in requests:
            content = [request.prompt.token_ids, request.params.model_dump()]
            digest.update(json.dumps(content, sort_keys=True).encode())
        self._hosts.agree(
            {"the call": "generate", "the prompts and parameters": digest.hexdigest()}
        )
        return next(self._call_numbers)


class Leader(_ClusterEngine):
    """Schedules every replica, and sends each plan to the hosts that have its devices."""

    def run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        call = self._begin_call(requests)
        try:
            yield from self._run(requests, lambda inbox: self._step_and_tell(call, inbox))
        finally:
            if self._hosts.healthy:
                self._order(self._hosts.others, messages.End(call, self.stats()))

    def _step_and_tell(self, call: int, inbox: Inbox) -> list[RequestOutput]:
        with self._hosts.together():
            if deltas := self.step(inbox):
                bare = [dataclasses.replace(d, prompt=None, prompt_token_ids=[]) for d in deltas]
                self._order(self._hosts.others, messages.News(call, bare))
            return deltas

    def _launch(self, replica: int, chunks: list[Chunk]) -> Launched:
        first, *rest = _hosts_of(self.layout.meshes[replica])
        self._order(rest, messages.Launch(replica, chunks, report=False))
        if first == LEADER:
            return super()._launch(replica, chunks)
        self._order([first], messages.Launch(replica, chunks, report=True))

        def wait() -> list[ChunkResult]:
            self._order([first], messages.Report(replica))
            return RESULTS_JSON.validate_json(self._hosts.receive(RESULTS, first))

        return wait

    def _order(self, receivers: list[int], order: messages.Order) -> None:
        if receivers:
            self._hosts.send(ORDERS, receivers, ORDER_JSON.dump_json(order, exclude_unset=True))


class Follower(_ClusterEngine):
    """Carries out host 0's orders while the program is inside a call."""

    def __init__(self, layout: Layout, runners: Mapping[int, Runner], hosts: Hosts) -> None:
        super().__init__(layout, runners, hosts)
        self._unreported: dict[int, deque[Launched]] = defaultdict(deque)
        self._news: dict[int, deque[RequestOutput]] = {}  # for each open call
        self._ended: set[int] = set()
        self._leader_stats: Stats | None = None

    def run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        call = self._begin_call(requests)
        news = self._news[call] = deque()
        try:
            while True:
                self._follow_until(lambda: bool(news) or call in self._ended)
                if not news:
                    return
                delta = news.popleft()
                prompt = requests[int(delta.request_id)].prompt
                delta.prompt, delta.prompt_token_ids = prompt.text, prompt.token_ids
                yield delta
        finally:
            if self._hosts.healthy:
                self._follow_until(lambda: call in self._ended)
            del self._news[call]
            self._ended.discard(call)

    def stats(self) -> Stats:
        """Host 0's, as of the last call that ended."""
        return self._leader_stats or super().stats()

    def _is_busy(self) -> bool:
        return bool(self._news)

    def _follow_until(self, done: Callable[[], bool]) -> None:
        with self._hosts.together():
            while not done():
                self._obey(ORDER_JSON.validate_json(self._hosts.receive(ORDERS, LEADER)))

    def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Launch(replica, chunks, report):
                launched = self._launch(replica, chunks)
                if report:
                    self._unreported[replica].append(launched)
            case messages.Report(replica):
                results = self._unreported[replica].popleft()()
                self._hosts.send(RESULTS, [LEADER], RESULTS_JSON.dump_json(results))
            case messages.News(call, deltas):
                self._news[call].extend(deltas)
            case messages.End(call, stats):
                self._ended.add(call)
                self._leader_stats = stats


def _hosts_of(mesh: Mesh) -> list[int]:
    return sorted({device.process_index for device in mesh.devices.flat})
