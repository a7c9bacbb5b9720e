"""Host 0's orders, through a dictionary that stands in for the coordinator's store."""

from types import SimpleNamespace

import pytest

from jaxinfer.engine.cluster import broadcast, engines
from jaxinfer.engine.cluster.broadcast import Broadcast

pytestmark = pytest.mark.quick


class Host:
    def __init__(self, index, store):
        self.index, self.store, self.num_writes = index, store, 0

    def put(self, key, value):
        self.store[key] = value
        self.num_writes += 1

    def get(self, key, sender):
        return self.store[key]

    def get_folder(self, folder):
        return [value for key, value in self.store.items() if key.startswith(f"{folder}/")]

    def delete(self, folder):
        for key in [key for key in self.store if key.startswith(f"{folder}/")]:
            del self.store[key]


def test_a_message_is_written_once_and_kept_until_the_slowest_host_has_read_it(monkeypatch):
    monkeypatch.setattr(broadcast, "BLOCK", 4)
    store = {}
    hosts = [Host(index, store) for index in range(3)]
    leader, quick, slow = (Broadcast(host, [1, 2]) for host in hosts)
    messages = [str(number).encode() for number in range(100)]
    for message in messages[:50]:
        leader.send(message)
        assert quick.receive() == message
    assert [slow.receive() for _ in range(50)] == messages[:50]
    for message in messages[50:]:
        leader.send(message)
        assert quick.receive() == slow.receive() == message
    assert hosts[0].num_writes == len(messages)
    assert len(store) == 4 + 2  # the last block, and each reader's progress


def test_hosts_with_the_same_replicas_share_their_orders(monkeypatch):
    monkeypatch.setattr(engines, "hosts_of", lambda mesh: mesh)

    def audiences(*meshes):
        return engines._audiences(SimpleNamespace(meshes=meshes), num_hosts=4)

    assert audiences([0, 1, 2, 3]) == [[1, 2, 3]]
    assert audiences([0, 1], [2, 3]) == [[1], [2, 3]]
    assert audiences([0, 1], [1, 2]) == [[1], [2], [3]]
