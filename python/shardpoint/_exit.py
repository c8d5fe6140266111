"""Has the interpreter wait for the saves in flight before it exits."""

import atexit
import functools
import logging
import multiprocessing.util
import os
import weakref
from typing import Protocol

from shardpoint import _job, _native
from shardpoint._errors import Error


class Closable(Protocol):
    def close(self) -> None: ...


_open: weakref.WeakSet[Closable] = weakref.WeakSet()
# A forked child has none of their threads.
os.register_at_fork(after_in_child=_open.clear)


def _close_all() -> None:
    for owner in list(_open):
        try:
            owner.close()
        except Error as error:
            logging.getLogger("shardpoint").error("%s", error)
    _native.wait_for_drops()


def _close_before_jax() -> None:
    _close_all()


@functools.cache
def _close_with_worker(pid: int) -> None:
    """A forked worker of `multiprocessing` runs no `atexit`. Its parent keeps to that."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


# The last to register runs first, so this comes after the program's own hooks, which may save.
atexit.register(_close_all)


def close_at_exit(owner: Closable) -> None:
    _open.add(owner)
    _close_with_worker(os.getpid())
    # A save needs JAX's coordination service, which another such hook shuts down.
    if _job.of_jax(talks=False):
        atexit.unregister(_close_before_jax)
        atexit.register(_close_before_jax)
