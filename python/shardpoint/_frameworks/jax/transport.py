"""JAX's transfer server, as a `Transport`.

JAX's collectives would not do, because those of a background thread could cross the job's own. A
receiver must know whom to pull from, so the small messages that may come from any process go
through the coordination service instead.

The server sends without a copy, so what is on its way counts against the user's limit on locked
memory, and a connection that passes the limit breaks. A message therefore goes in parts of a size
that suits the limit, each of which the receiver acknowledges.
"""

import collections
import ctypes
import importlib
import itertools
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shardpoint._core.framework import Job

T = TypeVar("T")

# The tag of the messages that are received from any process.
MAILBOX_TAG = 0
# This is added to a message's tag for its acknowledgements.
ACKNOWLEDGEMENT = 256
CONNECT_SECONDS = 60
# A process that lives, but does not answer for this long, is cut off from this one.
ANSWER_SECONDS = 300
SHORTEST_PAUSE_SECONDS = 0.0002
LONGEST_PAUSE_SECONDS = 0.02


def _own_host() -> str:
    """The address from which this process reaches the job's coordinator."""
    coordinator = sys.modules["jax._src.distributed"].global_state.coordinator_address
    host, _, port = coordinator.rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_DGRAM)[
        0
    ]
    # Connecting such a socket sends nothing.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        own: str = probe.getsockname()[0]
    return f"[{own}]" if family == socket.AF_INET6 else own


def _part_bytes() -> int:
    """The size of a part, such that a dozen processes of one user stay below the limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(limit // 64, 4096)


class _Connection:
    """One transfer server, which is of no more use once it has been aborted."""

    def __init__(self, client: Any, job: Job, name: str) -> None:
        transfer = importlib.import_module("jax.experimental.transfer")
        self._client = client
        self._index = job.index
        self._prefix = f"shardpoint/{name}"
        # A backend of our own keeps the messages off the job's devices and out of their queues.
        backend = importlib.import_module("jaxlib.xla_client").make_cpu_client()
        self._place = sys.modules["jax"].sharding.SingleDeviceSharding(backend.local_devices()[0])
        any_port = f"{_own_host()}:0"
        self._server = transfer.start_transfer_server(backend, any_port, [any_port])
        self._part_bytes = _part_bytes()
        about = f"{self._part_bytes} {self._server.address()}"
        client.key_value_set(f"{self._prefix}/address/{job.index}", about)
        self._lock = threading.Lock()
        self._peers: dict[int, tuple[Any, int]] = {}
        self._counts: collections.Counter[tuple[int, int, int]] = collections.Counter()
        self._letters_sent = itertools.count()
        self._letters: collections.deque[bytes] = collections.deque()
        self.is_aborted = False

    def _next_id(self, sender: int, receiver: int, tag: int) -> int:
        """Numbers the next message between two processes, as both of them do."""
        with self._lock:
            self._counts[sender, receiver, tag] += 1
            return self._counts[sender, receiver, tag] << 32 | receiver << 9 | tag

    def _peer(self, process: int) -> tuple[Any, int]:
        """Returns the connection to a process, and the size of the parts that it sends."""
        with self._lock:
            if process not in self._peers:
                key = f"{self._prefix}/address/{process}"
                about = self._client.blocking_key_value_get(key, 1000 * CONNECT_SECONDS)
                part_bytes, address = about.split(" ", 1)
                self._peers[process] = self._server.connect(address), int(part_bytes)
            return self._peers[process]

    def _wait_for(self, look: Callable[[], T], seconds: float = float("inf")) -> T:
        """Calls `look` until it gives something, with pauses that grow with the wait."""
        started = time.monotonic()
        while not (found := look()):
            waited = time.monotonic() - started
            if self.is_aborted or waited > seconds:
                raise ConnectionError(
                    "the transfer was aborted" if self.is_aborted else "no answer"
                )
            time.sleep(min(max(waited / 8, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))
        return found

    def offer(self, to: int, tag: int, part: bytes) -> None:
        array = sys.modules["jax"].device_put(np.frombuffer(part, np.uint8), self._place)
        self._server.await_pull(self._next_id(self._index, to, tag), [array])

    def pull(self, sender: int, tag: int, size: int, seconds: float = ANSWER_SECONDS) -> Any:
        shape = sys.modules["jax"].ShapeDtypeStruct((size,), np.uint8, sharding=self._place)
        peer, _ = self._peer(sender)
        (array,) = peer.pull(self._next_id(sender, self._index, tag), [shape])
        self._wait_for(array.is_ready, seconds)
        return np.asarray(array)

    def send(self, to: int, tag: int, address: int, size: int) -> None:
        for start in range(0, size, self._part_bytes):
            part = ctypes.string_at(address + start, min(self._part_bytes, size - start))
            self.offer(to, tag, part)
            self.pull(to, tag + ACKNOWLEDGEMENT, 1)

    def receive(self, sender: int, tag: int, address: int, size: int) -> None:
        _, part_bytes = self._peer(sender)
        for start in range(0, size, part_bytes):
            part = self.pull(sender, tag, min(part_bytes, size - start))
            ctypes.memmove(address + start, part.ctypes.data, part.size)
            self.offer(sender, tag + ACKNOWLEDGEMENT, b"\0")

    def send_letter(self, to: int, letter: bytes) -> None:
        key = f"{self._prefix}/to/{to}/{self._index}-{next(self._letters_sent):012}"
        self._client.key_value_set_bytes(key, letter.rstrip(b"\0") + b"\0")

    def receive_letter(self, size: int) -> bytes:
        def look() -> bool:
            for key, letter in sorted(self._client.key_value_dir_get_bytes(mailbox)):
                self._letters.append(letter)
                self._client.key_value_delete(key)
            return bool(self._letters)

        mailbox = f"{self._prefix}/to/{self._index}/"
        self._wait_for(lambda: bool(self._letters) or look())
        return self._letters.popleft().ljust(size, b"\0")[:size]


class JaxTransport:
    def __init__(self, client: Any, job: Job) -> None:
        self._client = client
        self._job = job
        self._connection: _Connection | None = None

    def connect(self, name: str) -> None:
        self._connection = connection = _Connection(self._client, self._job, name)
        # Connections are made as they are needed, so a message around the ring tries them out.
        index, count = self._job.index, self._job.count
        connection.offer((index + 1) % count, MAILBOX_TAG + 1, b"\0")
        connection.pull((index - 1) % count, MAILBOX_TAG + 1, 1, CONNECT_SECONDS)

    def _connected(self) -> _Connection:
        if self._connection is None or self._connection.is_aborted:
            raise ConnectionError("the transfers were aborted")
        return self._connection

    def send(self, to: int, tag: int, address: int, size: int) -> None:
        if tag == MAILBOX_TAG:
            self._connected().send_letter(to, ctypes.string_at(address, size))
        else:
            self._connected().send(to, tag, address, size)

    def receive(self, sender: int | None, tag: int, address: int, size: int) -> None:
        if sender is None:
            ctypes.memmove(address, self._connected().receive_letter(size), size)
        else:
            self._connected().receive(sender, tag, address, size)

    def abort(self) -> None:
        self._connected().is_aborted = True
