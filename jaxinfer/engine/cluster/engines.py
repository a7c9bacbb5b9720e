"""The engine on several hosts. Each makes the same calls and gets the same outputs."""

import abc
import dataclasses
import hashlib
import itertools
import json
import zlib
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import jax
import numpy as np

from jaxinfer.checkpoint.sources import WeightSources
from jaxinfer.engine.cluster import messages
from jaxinfer.engine.cluster.broadcast import Broadcast
from jaxinfer.engine.cluster.hosts import LEADER, Hosts
from jaxinfer.engine.cluster.messages import ORDER_JSON, RESULTS_JSON, results_topic
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.layout import Layout
from jaxinfer.engine.replica import Launched
from jaxinfer.engine.request import Inbox, Request
from jaxinfer.outputs import RequestOutput, Stats
from jaxinfer.runner.devices import hosts_of, plain_jax
from jaxinfer.runner.runner import Runner
from jaxinfer.scheduler.batch import Batch


class _ClusterEngine(Engine, abc.ABC):
    """Closing a stream sends nothing, because the garbage collector may do it at any moment."""

    def __init__(self, layout: Layout, runners: Mapping[int, Runner], hosts: Hosts) -> None:
        super().__init__(layout, runners)
        self._hosts = hosts
        self._call_numbers = itertools.count()
        self._broadcasts = [Broadcast(hosts, group) for group in _audiences(layout, hosts.count)]

    @contextmanager
    def checking_input(self) -> Iterator[None]:
        """The other hosts are sent a refusal, so that they do not wait for this call."""
        try:
            yield
        except ValueError:
            with suppress(ValueError):
                self.agree({"the call": "a refusal of its input"})
            raise

    def warm_up(self, use_tqdm: bool) -> None:
        self.agree({"the call": "warmup"})
        with self._hosts.together():
            super().warm_up(use_tqdm)

    def update_weights(self, sources: WeightSources) -> None:
        with plain_jax():
            checksums = {name: _checksum(source.read()) for name, source in sources.by_name.items()}
        self.agree({"the call": "update_weights"} | checksums)
        super().update_weights(sources)

    def _is_busy(self) -> bool:
        return self._hosts.gather(super()._is_busy())[LEADER]

    def _on_all_hosts(self) -> AbstractContextManager[None]:
        return self._hosts.together()

    def _begin_call(self, requests: Sequence[Request]) -> int:
        digest = hashlib.sha256()
        for request in requests:
            adapter = request.adapter and request.adapter.digest
            content = [request.prompt.token_ids, request.params.model_dump(), adapter]
            digest.update(json.dumps(content, sort_keys=True).encode())
        self.agree({"the call": "generate", "the prompts and parameters": digest.hexdigest()})
        # Host 0's last steps for these may reach this host only in its next call.
        self._adapters_in_use = {request.adapter for request in requests}
        return next(self._call_numbers)

    def agree(self, values: Mapping[str, object]) -> None:
        with self._hosts.together(mid_step=False):
            self._catch_up()
        self._hosts.agree(values)

    @abc.abstractmethod
    def _catch_up(self) -> None:
        """Sees to it that every order so far is carried out."""


class Leader(_ClusterEngine):
    """Schedules every replica, and sends each batch to the hosts that have its devices."""

    def run(self, requests: Sequence[Request]) -> Generator[RequestOutput, None, None]:
        call = self._begin_call(requests)
        yield from self._run(requests, lambda inbox: self._step_and_broadcast(call, inbox))

    @contextmanager
    def leading(self) -> Iterator[None]:
        with self._hosts.together():
            yield
            self._catch_up()

    def require_hosts(self) -> None:
        self._hosts.require_all()

    def step(self, inbox: Inbox) -> list[RequestOutput]:
        with self._hosts.together():
            return super().step(inbox)

    def _catch_up(self) -> None:
        self._order(self._hosts.others, messages.NextCall())

    def _step_and_broadcast(self, call: int, inbox: Inbox) -> list[RequestOutput]:
        with self._hosts.together():
            if deltas := self.step(inbox):
                bare = [dataclasses.replace(d, prompt=None, prompt_token_ids=[]) for d in deltas]
                stats = self.stats() if any(delta.finished for delta in deltas) else None
                self._order(self._hosts.others, messages.Deltas(call, bare, stats))
            return deltas

    def _launch(self, replica: int, batch: Batch) -> Launched:
        hosts = self._hosts
        owners = hosts_of(self.layout.meshes[replica])
        self._order(owners, messages.Launch(replica, batch))
        if owners[0] == LEADER:
            return super()._launch(replica, batch)
        return lambda: RESULTS_JSON.validate_json(hosts.receive(results_topic(replica), owners[0]))

    def _order(self, receivers: list[int], order: messages.Order) -> None:
        if broadcasts := [
            broadcast for broadcast in self._broadcasts if broadcast.receivers[0] in receivers
        ]:
            message = ORDER_JSON.dump_json(order, exclude_unset=True)
            for broadcast in broadcasts:
                broadcast.send(message)


class Follower(_ClusterEngine):
    """Carries out host 0's orders while the program is inside a call."""

    def __init__(self, layout: Layout, runners: Mapping[int, Runner], hosts: Hosts) -> None:
        super().__init__(layout, runners, hosts)
        (self._orders,) = (
            broadcast for broadcast in self._broadcasts if hosts.index in broadcast.receivers
        )
        # A thread for each replica, so that waiting for one's step holds up no other's orders.
        self._reporters = {
            replica: ThreadPoolExecutor(1, thread_name_prefix="report")
            for replica in runners
            if hosts_of(layout.meshes[replica])[0] == hosts.index
        }
        self._deltas: dict[int, deque[RequestOutput]] = {}  # What each open call has not read.
        self._leader_stats: Stats | None = None

    def run(self, requests: Sequence[Request]) -> Generator[RequestOutput, None, None]:
        call = self._begin_call(requests)
        unfinished = len(requests)
        prompts = {request.id: request.prompt for request in requests}
        unread = self._deltas[call] = deque()
        try:
            while unfinished:
                with self._hosts.together():
                    while not unread:
                        if isinstance(self._follow(), messages.NextCall):
                            raise RuntimeError(
                                "host 0 has moved on from a stream that is read here"
                            )
                delta = unread.popleft()
                prompt = prompts[delta.request_id]
                delta.prompt = prompt.text
                delta.prompt_token_ids = prompt.token_ids
                unfinished -= delta.finished
                yield delta
        finally:
            del self._deltas[call]

    def follow(self) -> None:
        """For as long as host 0 is `leading`."""
        with self._hosts.together():
            self._catch_up()

    def stats(self) -> Stats:
        """Host 0's, as of the last request that finished."""
        return self._leader_stats or super().stats()

    def _catch_up(self) -> None:
        while not isinstance(self._follow(), messages.NextCall):
            pass

    def _follow(self) -> messages.Order:
        order = ORDER_JSON.validate_json(self._orders.receive())
        with plain_jax():
            self._carry_out(order)
        return order

    def _carry_out(self, order: messages.Order) -> None:
        match order:
            case messages.Launch(replica, batch):
                launched = self._launch(replica, batch)
                if reporter := self._reporters.get(replica):
                    reporter.submit(_report, self._hosts, replica, launched)
            case messages.Deltas(call, deltas, stats):
                self._deltas.get(call, deque()).extend(deltas)
                self._leader_stats = stats or self._leader_stats


def _audiences(layout: Layout, num_hosts: int) -> list[list[int]]:
    """Groups the followers that hold the same replicas, and so get the same orders."""
    groups = defaultdict(list)
    for host in range(LEADER + 1, num_hosts):
        groups[tuple(host in hosts_of(mesh) for mesh in layout.meshes)].append(host)
    return list(groups.values())


def _report(hosts: Hosts, replica: int, launched: Launched) -> None:
    """A failure here ends the engine on every host, which then raises."""
    with hosts.together():
        hosts.send(results_topic(replica), [LEADER], RESULTS_JSON.dump_json(launched()))


def _checksum(array: Any) -> int | None:
    """Of an array that each host has its own copy of."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return None
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
