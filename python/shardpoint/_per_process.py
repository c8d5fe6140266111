"""Values that differ by process."""

from typing import Any, Generic, TypeVar

from shardpoint._errors import Error

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Marks a small part of a tree that differs by process, such as a random state.

    Each process saves its own, and in a job of the same size gets that back as `value`. In a job
    of another size, `values` has those of all the processes that saved, and `value` is an error.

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
                "another size; choose from its `values`",
                "Mismatch",
            )
        return self._value

    @property
    def values(self) -> tuple[T, ...] | None:
        """Those of all the processes that saved, if that job had another size."""
        return self._values

    def __repr__(self) -> str:
        shown = repr(self._value) if self._values is None else f"values={self._values!r}"
        return f"PerProcess({shown})"


def of_another_job(values: list[Any]) -> PerProcess[Any]:
    restored: PerProcess[Any] = PerProcess(None)
    restored._values = tuple(values)
    return restored
