"""Joining a cluster, and passing messages through its coordinator.

Messages use the coordinator's key-value store and not a collective, which would queue behind the
step that the devices are running, and time out while a program thinks.
"""

import atexit
import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
from jax._src import distributed

from jaxinfer.config import Cluster
from jaxinfer.utils.errors import brief, first_line

LEADER = 0
POLL_MS = 1000
_GONE = "jaxinfer/gone/"
_engine_numbers = itertools.count()
_failed_mid_step = False


class Hosts:
    """One engine's connection to the other hosts. Messages on a topic arrive in order."""

    def __init__(self) -> None:
        self.index = jax.process_index()
        self.count = jax.process_count()
        self.others = [host for host in range(self.count) if host != self.index]
        self._client: Any = distributed.global_state.client
        self._name = f"engine{next(_engine_numbers)}"
        self._root = f"jaxinfer/{self._name}/"
        self._counts: Counter[str] = Counter()
        self._failure: str | None = None
        _announce_exit()
        # Hosts reach a step through different calls. With those in its metadata, each would
        # compile a different program, whose collectives never meet (JAX 0.12 hangs).
        jax.config.update("jax_traceback_in_locations_limit", 0)
        # Likewise, a host must not load a cached program whose labels are those of other code.
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)

    def send(self, topic: str, receivers: Iterable[int], message: bytes) -> None:
        for receiver in receivers:
            self.put(self._next_key(topic, self.index, receiver), message)

    def receive(self, topic: str, sender: int) -> bytes:
        key = self._next_key(topic, sender, self.index)
        message = self.get(key, sender)
        self.delete(key)
        return message

    def put(self, key: str, value: bytes) -> None:
        self._require_health()
        self._client.key_value_set_bytes(self._root + key, value, allow_overwrite=True)

    def get(self, key: str, sender: int) -> bytes:
        """Waits as long as it takes, unless a host that it depends on has gone."""
        gone = None
        while True:
            self._require_health()
            try:
                return self._client.blocking_key_value_get_bytes(self._root + key, POLL_MS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise ConnectionError(f"lost the other hosts: {first_line(error)}") from None
                if gone:  # Its last message was not merely on its way.
                    raise ConnectionError(gone) from None
                gone = self._why_gone(sender)

    def get_folder(self, folder: str) -> list[bytes]:
        """The values that are there now."""
        return [value for _, value in self._client.key_value_dir_get_bytes(self._root + folder)]

    def delete(self, key: str) -> None:
        """If it names a folder, all that is in it goes."""
        self._client.key_value_delete(self._root + key)

    def gather(self, value: Any) -> list[Any]:
        """Every host's value, through JSON."""
        message = json.dumps(value).encode()
        with self.together(mid_step=False):
            self.send("gather", self.others, message)
            found = {host: self.receive("gather", host) for host in self.others} | {
                self.index: message
            }
        return [json.loads(found[host]) for host in range(self.count)]

    def agree(self, values: Mapping[str, Any]) -> None:
        """Raises on every host unless all give the same values."""
        first, *rest = self.gather(values)
        for host, theirs in enumerate(rest, start=1):
            for key in first | theirs:
                if first.get(key) != theirs.get(key):
                    raise ValueError(
                        f"the hosts disagree on {key}: host 0 has {brief(first.get(key))} and "
                        f"host {host} has {brief(theirs.get(key))}"
                    )

    @contextlib.contextmanager
    def together(self, mid_step: bool = True) -> Iterator[None]:
        """After an exception in here the hosts are out of step, so the engine ends on all."""
        global _failed_mid_step
        try:
            yield
        except BaseException as error:
            if self._failure is None:
                self._failure = _describe_failure(self.index, error)
                _failed_mid_step |= mid_step
                _publish(f"{self._name}/{self.index}", self._failure)
            raise

    def require_all(self) -> None:
        self._require_health()
        for host in self.others:
            if gone := self._why_gone(host):
                raise ConnectionError(gone)

    def _require_health(self) -> None:
        if self._failure:
            raise ConnectionError(f"this engine has ended, because {self._failure}")

    def _why_gone(self, sender: int) -> str | None:
        for key, reason in self._client.key_value_dir_get(_GONE):
            if f"/{self._name}/" in key or key.endswith(f"/process/{sender}"):
                return reason
        return None

    def _next_key(self, topic: str, sender: int, receiver: int) -> str:
        channel = f"{topic}/{sender}/{receiver}"
        self._counts[channel] += 1
        return f"{channel}/{self._counts[channel]}"


def join(setting: Cluster | Literal[False] | None) -> Hosts | None:
    """By default an engine spans the cluster that the program has already joined, if any."""
    if setting and not jax.distributed.is_initialized():
        _initialize(setting)
    return Hosts() if setting is not False and jax.process_count() > 1 else None


def _initialize(cluster: Cluster) -> None:
    address = cluster.coordinator_address
    is_explicit = None not in (address, cluster.num_processes, cluster.process_id)
    on_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]"))
    # JAX would swallow SIGTERM, for a preemption protocol that the engine does not use.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            **cluster.model_dump(),
            cluster_detection_method="deactivate" if is_explicit else None,
            coordinator_bind_address=address if on_loopback else None,
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"distributed: cannot join a cluster ({first_line(error)}). Start the program with "
            "srun, or give coordinator_address, num_processes and process_id, before JAX is used"
        ) from None


def _describe_failure(host: int, error: BaseException) -> str:
    # A collective fails on the healthy hosts when another has died, so they must take no blame.
    if isinstance(error, jax.errors.JaxRuntimeError | ConnectionError):
        return f"host {host} could not finish its work, or lost another host: {first_line(error)}"
    return f"host {host} failed: {first_line(error)}"


def _publish(key: str, reason: str) -> None:
    client: Any = distributed.global_state.client
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if client is not None:
            client.key_value_set(_GONE + key, reason, allow_overwrite=True)


@functools.cache
def _announce_exit() -> None:
    """Runs before JAX's own exit handler, which waits minutes for every host to exit too."""
    host = jax.process_index()

    @atexit.register
    def leave() -> None:
        _publish(f"process/{host}", f"host {host} has exited; its own log says why")
        if _failed_mid_step:  # Others may be stuck in a collective until this process is gone.
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(3 * POLL_MS / 1000)  # They can read why while the coordinator is up.
            os._exit(1)
