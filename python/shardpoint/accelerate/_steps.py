"""Keeps the numbered checkpoints as the steps of a run, with a directory on each host."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from shardpoint._native import SaveHandle
from shardpoint._training import per_host
from shardpoint._training.agreed_steps import agreed_steps, no_such_step
from shardpoint.accelerate import _state


class RunSteps:
    """The run's step N stands for the folder `checkpoint_N` in `top`."""

    def __init__(self, accelerator: Any, top: Path, settings: Mapping[str, Any]) -> None:
        self._top = top
        limit = accelerator.project_configuration.total_limit
        self.run = per_host.open_run(top, settings, keep_last=limit)
        self._scratch = per_host.ScratchFolder(top, "hooks", accelerator.process_index)
        self._handle: SaveHandle | None = None

    def step_of(self, folder: Path | None) -> int | None:
        """The step that `folder` stands for, or the newest, if the run has it."""
        steps = agreed_steps(self.run)
        if folder is None:
            return max(steps, default=None)
        match = re.fullmatch(r"checkpoint_(\d+)", folder.name)
        if match is None or folder.parent.resolve() != self._top.resolve():
            return None
        step = int(match[1])
        if steps and step not in steps and not folder.exists():
            raise no_such_step(step, steps)
        return step if step in steps else None

    def save(self, accelerator: Any, step: int) -> None:
        folder = self._scratch.make(f"checkpoint_{step}")
        tree = _state.to_save(accelerator, folder)
        tree |= per_host.pack_for_all(folder, accelerator.process_index, gather_object)
        self._scratch.clear()
        tree["about"] = {"parts": list(tree), "saved_for": None}
        self._handle = self.run.save(step, tree)

    def load(self, accelerator: Any, step: int, is_strict: bool) -> None:
        restore = functools.partial(self.run.restore, step)
        about = restore({"about": None}, partial=True, choose=0)["about"]
        folder = per_host.unpack_of_all(restore, self._scratch.make(f"checkpoint_{step}"))
        _state.load(accelerator, folder, restore, about, is_strict)
        self._scratch.clear()

    def wait(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.wait()
