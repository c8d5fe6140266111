"""Has the interpreter wait for the saves in flight before it exits."""

import atexit
import logging
import os
import weakref
from typing import Protocol

from shardpoint import _native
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


def close_at_exit(owner: Closable) -> None:
    _open.add(owner)
    # The last to register runs first, and so before JAX shuts its coordination service down.
    atexit.unregister(_close_all)
    atexit.register(_close_all)
