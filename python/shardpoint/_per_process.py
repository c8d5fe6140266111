"""Values that differ by process."""

from typing import Any, Generic, TypeVar

from shardpoint._errors import Error

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Marks a small part of a tree that differs by process, such as a random state.

    Each process saves its own, and in a job of the same size gets that back as `value`. In a job
    of another size, `all` has those of all the processes that saved, and `value` is an error.

    >>> import shardpoint
    >>> stats = shardpoint.save("memory://example/seeds", {"seed": PerProcess(7)})
    >>> shardpoint.restore("memory://example/seeds")["seed"].value
    7
    """

    __module__ = "shardpoint"

    def __init__(self, value: T) -> None:
        self._value = value
        self._values: tuple[T, ...] | None = None

    @property
    def value(self) -> T:
        """This process's own."""
        if self._values is not None:
            raise Error(
                f"a job of {len(self._values)} processes saved this `PerProcess`, and this job has "
                "another size; choose from its `all`",
                "Mismatch",
            )
        return self._value

    @property
    def is_own(self) -> bool:
        """Whether it has a `value`, and not `all`."""
        return self._values is None

    @property
    def all(self) -> tuple[T, ...]:
        """Those of all the processes of the job of another size that saved it."""
        if self._values is None:
            raise Error("this `PerProcess` has only this process's own `value`", "Mismatch")
        return self._values

    def __repr__(self) -> str:
        shown = repr(self._value) if self._values is None else f"all={self._values!r}"
        return f"PerProcess({shown})"


def of_another_job(values: list[Any]) -> PerProcess[Any]:
    restored: PerProcess[Any] = PerProcess(None)
    restored._values = tuple(values)
    return restored
