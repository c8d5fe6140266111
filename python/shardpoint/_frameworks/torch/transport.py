"""A Gloo group of our own, as a `Transport`.

PyTorch's list of groups never learns of it, so it changes neither the names nor the order of the
job's own groups and collectives.
"""

import contextlib
import ctypes
import datetime
import queue
import sys
import threading
from typing import Any

from shardpoint._core.framework import Job
from shardpoint._frameworks.torch.store import connect_again

CONNECT_TIMEOUT = datetime.timedelta(seconds=60)
# A process that lives, but does not answer for this long, is cut off from this one.
ANSWER_TIMEOUT = datetime.timedelta(seconds=300)
# The wait for a request may last for a whole restore.
NO_TIMEOUT = datetime.timedelta(days=365)
ABORTED_JOIN_SECONDS = 0.2
# Nothing is ever sent with this tag.
UNUSED_TAG = 256


def _view(address: int, size: int) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


class _Connection:
    """One Gloo group, which is of no more use once it has been aborted."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.is_aborted = False
        # Nothing can end a wait for a message from any process. So a thread of its own does those,
        # into memory of its own, and is left behind after an abort.
        self.wanted: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
        self.arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._listen, name="shardpoint-gloo", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Ends the thread now, as one that returns from PyTorch during the exit aborts Python."""
        if not sys.is_finalizing() and threading.current_thread() is not self._thread:
            self.wanted.put(None)
            self._thread.join(ABORTED_JOIN_SECONDS if self.is_aborted else None)

    def _listen(self) -> None:
        torch = sys.modules["torch"]
        while wanted := self.wanted.get():
            tag, size = wanted
            message = torch.empty(size, dtype=torch.uint8, device="cpu")
            try:
                self.group.recv_anysource([message], tag).wait(NO_TIMEOUT)
            except RuntimeError as error:
                message = error
            self.arrived.put(message)


class GlooTransport:
    def __init__(self, store: Any, job: Job) -> None:
        self._store = store
        self._job = job
        self._connection: _Connection | None = None

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def connect(self, name: str) -> None:
        dist = sys.modules["torch.distributed"]
        if self._connection:
            self._connection.close()
        # Gloo waits on the store, which would hold up the heartbeats on a shared connection.
        store = dist.PrefixStore(f"shardpoint/{name}", connect_again(self._store))
        group = dist.ProcessGroupGloo(store, self._job.index, self._job.count, CONNECT_TIMEOUT)
        self._connection = _Connection(group)

    def _connected(self) -> _Connection:
        if self._connection is None or self._connection.is_aborted:
            raise ConnectionError("the transfers were aborted")
        return self._connection

    def send(self, to: int, tag: int, address: int, size: int) -> None:
        self._connected().group.send([_view(address, size)], to, tag).wait(ANSWER_TIMEOUT)

    def receive(self, sender: int | None, tag: int, address: int, size: int) -> None:
        connection = self._connected()
        if sender is not None:
            connection.group.recv([_view(address, size)], sender, tag).wait(ANSWER_TIMEOUT)
            return
        connection.wanted.put((tag, size))
        message = connection.arrived.get()
        if isinstance(message, Exception):
            raise message
        ctypes.memmove(address, message.data_ptr(), size)

    def abort(self) -> None:
        connection = self._connected()
        connection.is_aborted = True
        connection.arrived.put(ConnectionError("the transfers were aborted"))
        # A wait that times out makes Gloo close all the group's connections, and fail their calls.
        # A call with a process that has died fails without that, so each process is tried.
        unused = sys.modules["torch"].empty(1, device="cpu")
        for other in range(self._job.count):
            with contextlib.suppress(RuntimeError):
                if other != self._job.index:
                    work = connection.group.recv([unused], other, UNUSED_TAG)
                    work.wait(datetime.timedelta(milliseconds=1))
