"""The signals that a run handles."""

import os
import signal
from collections.abc import Callable, Iterable

from shardpoint._errors import Error


def numbers_of(signals: int | Iterable[int]) -> set[int]:
    listed = list(signals) if isinstance(signals, Iterable) else [signals]
    if any(isinstance(own, bool) or own not in signal.valid_signals() for own in listed):
        raise Error(f"`save_on_signal` is {signals!r}, but must be such as `signal.SIGTERM`")
    return set(listed)


class Handlers:
    def __init__(self, numbers: set[int], handle: Callable[[], None]) -> None:
        self._earlier = {number: signal.signal(number, lambda *_: handle()) for number in numbers}
        _installed.extend([self] if numbers else [])

    def give_back(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            # None is a handler that was not Python's, which cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self in _installed:
            _installed.remove(self)


_installed: list[Handlers] = []


def _give_all_back() -> None:
    while _installed:
        _installed[-1].give_back()


# Or `terminate` would not end a forked worker.
os.register_at_fork(after_in_child=_give_all_back)
