"""This process's place in its job and the store that it talks through, as a framework has them."""

import sys
from typing import Any, NamedTuple, Protocol


class Store(Protocol):
    """No call waits for another process."""

    def put(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def delete(self, key: str) -> None: ...


class Job(NamedTuple):
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    store: Store | None = None


ALONE = Job(0, 1)


class TorchStore:
    # No message is this, so `compare_set` changes nothing.
    ABSENT = b"\xffabsent"

    def __init__(self, store: Any) -> None:
        # A connection of its own, as the job may be waiting on the first.
        self._store = store.clone()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        # `get` would wait for a key that is absent, or that is deleted right after a `check`.
        value: bytes = self._store.compare_set(key, self.ABSENT, self.ABSENT)
        return None if value in (self.ABSENT, b"") else value

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class JaxStore:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            value: bytes = self._client.key_value_try_get_bytes(key)
        except RuntimeError as error:
            if not str(error).startswith("NOT_FOUND"):
                raise
            return None
        return value

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)


def of_torch(talks: bool) -> Job | None:
    dist = sys.modules.get("torch.distributed")
    if not dist or not dist.is_available() or not dist.is_initialized():
        return None
    job = Job(dist.get_rank(), dist.get_world_size())
    if not talks or job.count == 1:
        return job
    return job._replace(store=TorchStore(dist.distributed_c10d._get_default_store()))


def of_jax(talks: bool) -> Job | None:
    jax = sys.modules.get("jax")
    if not jax or not jax.distributed.is_initialized():
        return None
    client = sys.modules["jax._src.distributed"].global_state.client
    return Job(jax.process_index(), jax.process_count(), JaxStore(client) if talks else None)


def current(talks: bool) -> Job | None:
    """None if no framework has a job, so that the launcher's variables decide."""
    return of_jax(talks) or of_torch(talks)
