"""Lets a framework's class save through a run with a directory on each host.

No host then has a checkpoint's folder. So the files that the framework writes there go into the
step as arrays of bytes, and a resume writes them out again for each process.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, cast

import numpy as np

from shardpoint._api import options
from shardpoint._api.options import CheckpointerOptions, expand_path
from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._training import directories

# The keys of the framework's files in a step's tree, and of the names of all processes' files.
FILES = "files"
_FILE_NAMES = "file_names"
# Each host has this in the directory of a run.
_HOST_FOLDER = "shardpoint-host"
_RUN_SETTINGS = ("peer_copies", "zone", "mirror", "keep_local")


class FrameworkOptions(CheckpointerOptions, total=False):
    """The options of `shardpoint.Checkpointer`, and those of `shardpoint.Run` for `per_host`."""

    per_host: bool
    peer_copies: int | None
    zone: str | int | None
    mirror: options.Path | None
    keep_local: int | None


def split(given: Mapping[str, Any] | None) -> tuple[CheckpointerOptions, dict[str, Any] | None]:
    """Returns a checkpointer's options, and all the options of the run if there is to be one."""
    own = dict(given or {})
    per_host = own.pop("per_host", False)
    of_run = {name: own.pop(name, None) for name in _RUN_SETTINGS}
    if per_host is not False:
        return cast(CheckpointerOptions, own), own | of_run | {"per_host": per_host}
    for name, value in of_run.items():
        if value is not None:
            raise Error(f"`{name}` has no effect without `per_host=True`")
    return cast(CheckpointerOptions, own), None


def open_run(folder: options.Path, settings: Mapping[str, Any], **rules: Any) -> Run:
    """Opens the run that stands in for the checkpoints' folders in `folder`."""
    return Run(f"{expand_path(folder)}/{directories.STATE_FOLDER}", **settings, **rules)


def check_no_run(folder: options.Path) -> None:
    """Fails if a job without `per_host` would pass over the steps of a run in `folder`."""
    run = Path(expand_path(folder), directories.STATE_FOLDER)
    if (run / _HOST_FOLDER).is_dir():
        raise Error(
            f"{str(run)!r} is one host's part of a run, whose steps this job would pass over; give "
            "`per_host=True`, or choose another directory",
            "Misuse",
        )


def refuse(setting: str) -> Error:
    message = f"{setting} needs a checkpoint's folder, which no host has with `per_host`"
    return Error(message, "Unsupported")


class ScratchFolder:
    """Where one process keeps a framework's files on their way into a step, or out of it."""

    def __init__(self, parent: Path, purpose: str, process: int) -> None:
        self.path = parent / f".shardpoint-{purpose}-{process}"

    def clear(self) -> None:
        if self.path.exists():
            shutil.rmtree(self.path)

    def make(self, name: str) -> Path:
        """Returns an empty folder of this name, in place of any earlier one."""
        self.clear()
        (self.path / name).mkdir(parents=True)
        return self.path / name


def pack(folder: Path) -> dict[str, Any]:
    """Reads every file below `folder`."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in files}


def unpack(files: Mapping[str, Any], folder: Path) -> Path:
    """Writes the `files` that `pack` has read into `folder`, and returns that."""
    for key, content in files.items():
        if key.startswith("/") or ".." in PurePosixPath(key).parts:
            raise Error(f"the step's file {key!r} would lie outside its folder", "Damaged")
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(content)
    return folder


def pack_for_all(folder: Path, process: int, gather: Callable[[Any], Any]) -> dict[str, Any]:
    """The parts of a tree from which each process gets every file, as if they shared the folder.

    `gather` joins the lists of all processes. Of files with one name, the first process's is kept.
    """
    files = pack(folder)
    writers = dict(sorted(gather([(name, process) for name in files]), reverse=True))
    own = {name: content for name, content in files.items() if writers[name] == process}
    return {FILES: own, _FILE_NAMES: sorted(writers)}


def unpack_of_all(restore: Callable[..., Any], folder: Path) -> Path:
    """Writes the files of `pack_for_all` into `folder`. `restore` takes a `like` and options."""
    names = restore({_FILE_NAMES: None}, partial=True)[_FILE_NAMES]
    files = restore({FILES: dict.fromkeys(names)}, partial=True)[FILES]
    return unpack(files, folder)
