"""A Gloo group of our own, as a `Transport`.

PyTorch's list of groups never learns of it, so it changes neither the names nor the order of the
job's own groups and collectives.
"""

import collections
import contextlib
import ctypes
import datetime
import queue
import sys
import threading
import time
from typing import Any

from shardpoint._core.framework import Job
from shardpoint._frameworks.torch.store import connect_again

CONNECT_TIMEOUT = datetime.timedelta(seconds=60)
# A process that lives, but does not answer for this long, is cut off from this one.
ANSWER_SECONDS = 300
# A thread that is left behind must never wake, as that would abort Python during its exit.
NO_TIMEOUT = datetime.timedelta(days=365)
FAILED_JOIN_SECONDS = 0.2
# A call that waits looks this often whether its connection is still open.
PROBE_SECONDS = 0.5
# The engine makes no more calls than this at once.
MOST_CALLS = 16
# Gloo sends a message only once the receiver has said that it is ready, and that word waits behind
# the arrays on their way. So this many messages from any process are expected at all times.
EXPECTED_MESSAGES = 8
# Nothing is ever sent with this tag.
UNUSED_TAG = 256


def _view(address: int, size: int) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _new_message(size: int) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class _Connection:
    """One Gloo group, which is of no more use once it has been aborted.

    When a connection closes, Gloo ends neither the wait for a message that is partly across, nor
    that for a message from any process. So threads of our own wait, and are then left behind.
    """

    def __init__(self, group: Any) -> None:
        self.group = group
        self.is_aborted = False
        self._has_failed = False
        self._expected: collections.deque[tuple[Any, Any]] = collections.deque()
        self._waits: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name="shardpoint-gloo", daemon=True)
            for _ in range(MOST_CALLS)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Ends the threads now, as one that returns from PyTorch during the exit aborts Python."""
        if sys.is_finalizing() or threading.current_thread() in self._threads:
            return
        self._expected.clear()
        for _ in self._threads:
            self._waits.put(None)
        deadline = time.monotonic() + FAILED_JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0) if self._has_failed else None)

    def _serve(self) -> None:
        while wait := self._waits.get():
            work, ended = wait
            outcome = None
            try:
                work.wait(NO_TIMEOUT)
            except RuntimeError as error:
                outcome = str(error)
            del wait, work
            ended.put(outcome)

    def probe(self, process: int) -> Any:
        """Asks for a message that never comes, which raises at once if the connection is closed."""
        return self.group.recv([_new_message(1)], process, UNUSED_TAG)

    def disconnect(self, process: int) -> None:
        """Closes the connection to `process` by a wait that times out, and raises the reason."""
        self.probe(process).wait(datetime.timedelta(milliseconds=1))

    def receive_from_any(self, tag: int, size: int) -> Any:
        """Returns the next message of any process. All such have the same tag and size."""
        while len(self._expected) < EXPECTED_MESSAGES:
            message = _new_message(size)
            self._expected.append((self.group.recv_anysource([message], tag), message))
        work, message = self._expected.popleft()
        self.wait(work, None)
        return message

    def wait(self, work: Any, process: int | None) -> None:
        """Waits for a transfer with `process`. Gloo touches its memory no more after an error."""
        ended: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._waits.put((work, ended))
        reason = self._outcome(ended, process)
        if reason is not None:
            self._has_failed = True
            raise ConnectionError(reason)

    def _outcome(self, ended: queue.SimpleQueue[str | None], process: int | None) -> str | None:
        """Returns why a transfer has failed, or `None` once it is done."""
        reason = None
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            with contextlib.suppress(queue.Empty):
                return ended.get(timeout=PROBE_SECONDS)
            # A closed connection counts one turn later, as the transfer may have ended before it.
            if reason is not None:
                return reason
            try:
                if process is None:
                    if self.is_aborted:
                        return "the transfers were aborted"
                elif time.monotonic() < deadline:
                    self.probe(process)
                else:
                    self.disconnect(process)
            except RuntimeError as error:
                reason = str(error)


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
        connection = self._connected()
        connection.wait(connection.group.send([_view(address, size)], to, tag), to)

    def receive(self, sender: int | None, tag: int, address: int, size: int) -> None:
        connection = self._connected()
        if sender is not None:
            connection.wait(connection.group.recv([_view(address, size)], sender, tag), sender)
            return
        # An abort ends this wait before it has closed the connections, so the memory is our own.
        message = connection.receive_from_any(tag, size)
        ctypes.memmove(address, message.data_ptr(), size)

    def abort(self) -> None:
        connection = self._connected()
        connection.is_aborted = True
        # A wait that times out makes Gloo close all the group's connections, and fail their calls.
        # A call with a process that has died fails without that, so each process is tried.
        for other in range(self._job.count):
            with contextlib.suppress(RuntimeError):
                if other != self._job.index:
                    connection.disconnect(other)
