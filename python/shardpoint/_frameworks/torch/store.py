"""The key-value store of PyTorch's default process group, as a `KeyValueStore`."""

import sys
import uuid
from typing import Any


def connect_again(store: Any) -> Any:
    """Opens a second connection to the store, as the job may be waiting on the first."""
    if hasattr(store, "clone"):
        return store.clone()
    # An older PyTorch has no `clone`.
    dist = sys.modules["torch.distributed"]
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    if not isinstance(inner, dist.TCPStore):
        return store
    # The job's prefix sets it apart from its earlier attempts, but cannot be read. So every process
    # takes the prefix that the first of them proposes.
    prefix = store.compare_set("shardpoint/prefix", "", uuid.uuid4().hex).decode()
    return dist.PrefixStore(prefix, dist.TCPStore(inner.host, inner.port, timeout=inner.timeout))


class TorchStore:
    """Stores each value after its length, and appends a large one in parts."""

    # PyTorch's server drops a connection that sends it more than 8 MiB at once.
    PART_BYTES = 4 << 20
    LENGTH_BYTES = 8
    # This is shorter than any stored value, so a `compare_set` with it changes nothing.
    ABSENT = b"absent"

    def __init__(self, store: Any, prefix: str) -> None:
        """`prefix` sets the keys of one process group apart from those of the others."""
        # In process 0 this may own the server, which must outlive `destroy_process_group`.
        self._jobs_store = store
        self._store = connect_again(store)
        if prefix:
            self._store = sys.modules["torch.distributed"].PrefixStore(prefix, self._store)

    def put(self, key: str, value: bytes) -> None:
        stored = len(value).to_bytes(self.LENGTH_BYTES) + value
        self._store.set(key, stored[: self.PART_BYTES])
        for start in range(self.PART_BYTES, len(stored), self.PART_BYTES):
            self._store.append(key, stored[start : start + self.PART_BYTES])

    def get(self, key: str) -> bytes | None:
        # `get` would wait for a key that is absent, or that is deleted right after a `check`.
        stored: bytes = self._store.compare_set(key, self.ABSENT, self.ABSENT)
        length = int.from_bytes(stored[: self.LENGTH_BYTES])
        is_whole = len(stored) == self.LENGTH_BYTES + length
        return stored[self.LENGTH_BYTES :] if is_whole else None

    def delete(self, key: str) -> None:
        self._store.delete_key(key)
