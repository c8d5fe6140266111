"""Finds out whether a script calls `save_state` in every process, or only in the main one.

The stock class allows both where every process has the whole model. Its examples do the first, and
those of diffusers do the second. The first call decides for all later ones.
"""

import itertools
import logging
import time

from shardpoint._errors import Error
from shardpoint._training.job_store import POLL_SECONDS, job_store

# How long the main process's first call waits for that of any other.
PATIENCE_SECONDS = 10
# It waits longer where it could only fail.
LONG_PATIENCE_SECONDS = 120
_ALL = b"all"
_MAIN = b"main"
# Every process makes its accelerators in the same order.
_numbers = itertools.count()


class Callers:
    def __init__(self) -> None:
        self._key = f"accelerate/{next(_numbers)}/callers"
        self._decision: bytes | None = None

    def is_main_alone(self) -> bool:
        """Whether a save has found that only the main process calls."""
        store = job_store()
        if self._decision is None and store is not None and store.check([self._key]):
            self._decision = store.get(self._key)
        return self._decision == _MAIN

    def _finds_main_alone(self, is_main: bool, seconds: float) -> bool:
        """Decides, if this is the first call. Returns true only if it has found no other caller."""
        store = job_store()
        if self._decision is not None or store is None:
            return False
        deadline = time.monotonic() + seconds
        while is_main and not store.check([self._key]) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._decision = store.compare_set(self._key, "", _MAIN if is_main else _ALL)
        return self.is_main_alone()

    def require_all(self, is_main: bool) -> None:
        self._finds_main_alone(is_main, LONG_PATIENCE_SECONDS)
        if self._decision == _MAIN:
            raise Error("with `per_host`, every process must call `save_state`", "Misuse")

    def decide(self, is_main: bool) -> None:
        if self._finds_main_alone(is_main, PATIENCE_SECONDS):
            logging.getLogger("shardpoint").warning(
                "no other process has called `save_state` within %d s of the main one, which will "
                "save by itself, without the random state of the others",
                PATIENCE_SECONDS,
            )
