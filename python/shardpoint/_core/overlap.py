"""Keeps track of the saves whose snapshots go on after their calls, with `overlap=True`.

1. While the tree is read, the frameworks note its stateful objects in the current `Overlap`.
2. Rust calls `begin_watch`. A framework's `Watch` then lists the memory that changes only in an
   optimizer's step. Rust lends the arrays in that memory to the save, and calls `begin_loan`.
3. Whatever is about to write to such memory calls `hold_step` or `wait_for_copies`. Those wait, and
   then *settle* each loan: they report the writes that the watch has seen until then.

`python/src/overlap.rs` is the native half, which fails the save for such a write.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from shardpoint._native import Loan

# The first address of some memory, and its length in bytes.
Span = tuple[int, int]


class Watch(Protocol):
    """One framework's memory that a save may read after its call."""

    spans: list[Span]

    def changed(self) -> list[Span]:
        """Returns those of `spans` that have been written to since the watch began."""

    def stream_of(self, gpu: int) -> int:
        """Returns the handle of the stream on which this thread computes on a GPU."""

    def copy_within_gpu(self, owner: object, address: int, size: int) -> tuple[object, int] | None:
        """May queue a copy of other memory on its GPU, and return the copy's owner and address."""


class _Current(threading.local):
    overlap: "Overlap | None" = None


_current = _Current()
# The overlaps that have a loan. Only their saves keep them alive.
_lending: set["weakref.ref[Overlap]"] = set()
# A forked child has none of the threads that copy.
os.register_at_fork(after_in_child=_lending.clear)


class Overlap:
    """One save with `overlap=True`. As a context, it is current until its tree has been read."""

    _watch: Watch
    _loan: Loan

    def __init__(self, make_watch: Callable[["Overlap"], Watch | None]) -> None:
        self._make_watch = make_watch
        # The stateful objects of the tree, such as its optimizers.
        self.objects: list[Any] = []

    def __enter__(self) -> None:
        _current.overlap = self

    def __exit__(self, *_: object) -> None:
        _current.overlap = None

    def begin_watch(self) -> Watch | None:
        _current.overlap = None
        if watch := self._make_watch(self):
            self._watch = watch
        self.objects.clear()
        return watch

    def begin_loan(self, loan: Loan) -> None:
        self._loan = loan
        _lending.add(weakref.ref(self, _lending.discard))

    def settle(self) -> None:
        if not self._loan.is_settled():
            self._loan.settle(self._watch.changed())

    def hold_step(self) -> None:
        self._loan.wait_until_queued()
        self._loan.hold_streams(self._watch.stream_of)
        self.settle()

    def wait_for_copy(self) -> None:
        self._loan.wait_until_queued()
        self._loan.wait_for_gpus()
        self.settle()

    def has_memory_in(self, start: int, size: int) -> bool:
        return any(start <= first < start + size for first, _ in self._watch.spans)


def current() -> Overlap | None:
    """Returns the overlap of the save whose tree this thread is reading, if it has one."""
    return _current.overlap


def is_lending() -> bool:
    return bool(_lending)


def _with_loans() -> list[Overlap]:
    return [overlap for reference in tuple(_lending) if (overlap := reference())]


def hold_step() -> None:
    """Lets this thread's later operations change lent memory. On a GPU, only its stream waits."""
    for overlap in _with_loans():
        overlap.hold_step()


def wait_for_copies(within: Span | None = None) -> None:
    """Blocks until no save reads lent memory any more, or none that lies `within` a span."""
    for overlap in _with_loans():
        if within is None or overlap.has_memory_in(*within):
            overlap.wait_for_copy()
