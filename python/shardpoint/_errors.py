"""The package's one exception."""


class Error(Exception):
    """A save or a restore has failed.

    `kind` is one of Rust's `ErrorKind`s, such as "NotFound", "Damaged", "Mismatch" or "Occupied".
    `array` is the place in the tree, `key` the file and `process` the process that it concerns.
    """

    __module__ = "shardpoint"

    def __init__(
        self,
        message: str,
        kind: str = "InvalidInput",
        array: str | None = None,
        key: str | None = None,
        process: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.array = array
        self.key = key
        self.process = process


def at(error: BaseException, name: str) -> None:
    """Has `error` name the place in the tree where it arose, unless it names one already."""
    place = f"at {name!r}" if name else "at the top of the tree"
    if isinstance(error, Error):
        if error.array is None:
            error.array, error.args = name, (f"{place}: {error}",)
    elif not any(note.startswith("Shardpoint: ") for note in getattr(error, "__notes__", ())):
        error.add_note(f"Shardpoint: {place}")


def refuse_options(unknown: dict[str, object]) -> None:
    if unknown:
        raise TypeError(f"there is no option {', '.join(map(repr, unknown))}")
