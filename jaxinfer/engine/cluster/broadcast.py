"""Messages from host 0 to a group of hosts, each written once however many read it."""

from jaxinfer.engine.cluster.hosts import LEADER, Hosts

# No reader can delete a message that others may still need. So readers say how far they have come
# after each block of this many, and host 0 deletes the blocks that all have passed.
# It is small because a batch with grammar masks can take megabytes.
BLOCK = 32


class Broadcast:
    def __init__(self, hosts: Hosts, receivers: list[int]) -> None:
        self.receivers = receivers
        self._hosts = hosts
        self._channel = f"broadcast/{receivers[0]}"
        self._num_messages = 0
        self._num_deleted_blocks = 0

    def send(self, message: bytes) -> None:
        self._hosts.put(self._next_key(), message)
        if self._num_messages % BLOCK == 0:
            self._delete_read_blocks()

    def receive(self) -> bytes:
        message = self._hosts.get(self._next_key(), LEADER)
        num_blocks, rest = divmod(self._num_messages, BLOCK)
        if rest == 0:
            self._hosts.put(f"{self._channel}/read/{self._hosts.index}", str(num_blocks).encode())
        return message

    def _next_key(self) -> str:
        block, place = divmod(self._num_messages, BLOCK)
        self._num_messages += 1
        return f"{self._channel}/{block}/{place}"

    def _delete_read_blocks(self) -> None:
        progress = self._hosts.get_folder(f"{self._channel}/read")
        num_read = min(map(int, progress)) if len(progress) == len(self.receivers) else 0
        for block in range(self._num_deleted_blocks, num_read):
            self._hosts.delete(f"{self._channel}/{block}")
        self._num_deleted_blocks = num_read
