"""Tells whole checkpoints from unfinished ones, whichever class has saved them."""

import re
import zipfile
from pathlib import Path

from shardpoint._errors import Error
from shardpoint._training import directories

# The stock class writes this after the models and the optimizers, and then the registered objects.
_STOCK_MARK = "random_states_0.pkl"
_STOCK_FILE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl|scaler\.pt|model(_\d+)?\.safetensors"
    r"|(pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin"
    r"|(pytorch_model_fsdp|optimizer)_\d+"
)
_HOOK_FOLDERS = (".shardpoint-hooks-0", ".shardpoint-hooks-1")
_PREFIX = "checkpoint_"


def other_hook_folder(name: str | None) -> str:
    """Saves take the two names in turn, so an unfinished one never has its predecessor's."""
    return _HOOK_FOLDERS[name == _HOOK_FOLDERS[0]]


class Folder:
    """A folder of `save_state`, in a job with `object_count` registered objects."""

    def __init__(self, path: Path, object_count: int) -> None:
        self.path = path
        self.state = path / directories.STATE_FOLDER
        self._object_count = object_count

    def _is_stock(self) -> bool:
        names = [f"custom_checkpoint_{number}.pkl" for number in range(self._object_count)]
        return all(zipfile.is_zipfile(self.path / name) for name in [_STOCK_MARK, *names])

    def is_ours(self) -> bool:
        """Our saves remove the stock files, so any that are there have been saved since."""
        return directories.has_state(self.path) and not self._is_stock()

    def is_whole(self) -> bool:
        return directories.has_state(self.path) or self._is_stock()

    def check_whole(self) -> None:
        if not self.is_whole():
            raise Error(
                f"{str(self.path)!r} holds no whole checkpoint of this job: its save was cut "
                "short, or had fewer registered objects; load an earlier one",
                "Damaged",
            )

    def has_other_files(self) -> bool:
        """Whether hooks or the script itself keep files beside the state."""
        names = (entry.name for entry in self.path.iterdir())
        return any(
            name != self.state.name and name[0] != "." and not _STOCK_FILE.fullmatch(name)
            for name in names
        )

    def stock_files(self) -> dict[Path, int]:
        """The files of any stock checkpoint, with their times. Its mark comes first."""
        if not (self.path / _STOCK_MARK).exists():
            return {}
        files = [entry for entry in self.path.iterdir() if _STOCK_FILE.fullmatch(entry.name)]
        files.sort(key=lambda file: file.name != _STOCK_MARK)
        return {file: file.stat().st_mtime_ns for file in files}

    def remove_unchanged(self, files: dict[Path, int]) -> None:
        """The program may have written a file of such a name since, as `save_pretrained` does."""
        for file, time in files.items():
            if file.exists() and file.stat().st_mtime_ns == time:
                directories.remove(file)
                directories.sync(self.path)

    def move_in(self, hook_folder: str | None) -> None:
        """Moves what the hooks have written into place. It can be repeated after a crash."""
        if hook_folder not in _HOOK_FOLDERS or not (self.path / hook_folder).exists():
            return
        for entry in list((self.path / hook_folder).iterdir()):
            directories.remove(self.path / entry.name)
            entry.rename(self.path / entry.name)
        directories.sync(self.path)
        (self.path / hook_folder).rmdir()


class NumberedFolders:
    """The folders `checkpoint_N` of automatic naming."""

    def __init__(self, top: Path, object_count: int) -> None:
        self.top = top
        self._object_count = object_count

    def _is_whole(self, path: Path) -> bool:
        return Folder(path, self._object_count).is_whole()

    def _all_whole(self) -> list[tuple[int, Path]]:
        folders = directories.numbered(self.top, _PREFIX)
        return [(number, path) for number, path in folders if self._is_whole(path)]

    def path_of(self, number: int) -> Path:
        return self.top / f"{_PREFIX}{number}"

    def next_number(self) -> int:
        return max((number + 1 for number, _ in self._all_whole()), default=0)

    def newest_whole(self) -> Path:
        if path := directories.newest_whole(self.top, _PREFIX, self._is_whole):
            return path
        raise Error(f"there is no whole checkpoint in {str(self.top)!r}", "NotFound")

    def prune(self, newest: Path, limit: int | None) -> None:
        """Removes the lowest numbers beyond `limit`. Unfinished folders do not count."""
        if limit is not None:
            others = [path for _, path in self._all_whole() if path != newest]
            for path in others[: max(len(others) + 1 - limit, 0)]:
                directories.remove(path)
        directories.remove_leftovers(self.top)
