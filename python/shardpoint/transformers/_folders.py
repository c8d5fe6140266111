"""Finds, publishes and rotates the folders `checkpoint-N` in a trainer's output directory."""

import json
import re
from pathlib import Path

from shardpoint._errors import Error
from shardpoint._training import directories

TRAINER_STATE = "trainer_state.json"
PREFIX = "checkpoint-"
# The files of weights and state that the stock trainer, or this one, writes in a checkpoint.
_OWN_FILES = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|pytorch_model_fsdp(_\d+|\.bin)|optimizer(_\d+|\.pt|\.bin)|(scheduler|scaler)\.pt"
    r"|rng_state(_\d+)?\.pth|training_args\.(bin|json)"
)


def is_whole(folder: Path) -> bool:
    """Ours appears whole. The stock trainer writes in place, and writes its state last."""
    try:
        json.loads((folder / TRAINER_STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return directories.has_state(folder) or not (folder / "training_args.json").exists()


def newest_whole(directory: Path) -> Path:
    if folder := directories.newest_whole(directory, PREFIX, is_whole):
        return folder
    # The stock trainer raises the same, and scripts catch it.
    raise ValueError(f"No valid checkpoint found in output directory ({directory})")


def check_whole(folder: Path) -> None:
    if not folder.is_dir():
        raise Error(f"there is no checkpoint at {str(folder)!r}", "NotFound")
    if not is_whole(folder):
        raise Error(
            f"{str(folder)!r} is no whole checkpoint: its save or its removal was cut short; "
            "`resume_from_checkpoint=True` takes the newest whole one",
            "Damaged",
        )


def publish(staged: Path, final: Path) -> None:
    """Durably renames `staged` to `final`, and keeps the files that the program has put there."""
    directories.sync_tree(staged)
    # With a zero before its number, the old folder is still found if a crash leaves it so.
    aside = final.with_name(final.name.replace("-", "-0"))
    if final.exists():
        directories.remove(aside)
        final.rename(aside)
    staged.rename(final)
    directories.sync(final.parent)
    if aside.exists():
        for entry in aside.iterdir():
            if not _OWN_FILES.fullmatch(entry.name) and not (final / entry.name).exists():
                entry.rename(final / entry.name)
        directories.remove(aside)


def rotate(newest: Path, best: Path | None, limit: int | None) -> None:
    """Removes the oldest whole checkpoints beyond `limit`, but neither `newest` nor `best`."""
    if limit is not None and limit > 0:
        steps = directories.numbered(newest.parent, PREFIX)
        whole = [folder for _, folder in steps if is_whole(folder)]
        whole.sort(key=lambda folder: (folder / TRAINER_STATE).stat().st_mtime)
        kept = {folder.resolve() for folder in (newest, best) if folder}
        others = [folder for folder in whole if folder.resolve() not in kept]
        for folder in others[: max(len(whole) - limit, 0)]:
            directories.remove(folder)
    directories.remove_leftovers(newest.parent)
