"""Keeps a trainer's checkpoints as the steps of a run, with a directory on each host."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from shardpoint._errors import Error
from shardpoint._native import SaveHandle
from shardpoint._training import directories, per_host
from shardpoint._training.agreed_steps import agreed_steps
from shardpoint.transformers._folders import PREFIX

# Each step that is the best so far has its number as this metric, so the highest is the best.
_BEST = "best"


def _number_of(checkpoint: Any) -> int | None:
    match = re.fullmatch(rf"{PREFIX}(\d+)", Path(checkpoint).name)
    return int(match[1]) if match else None


class RunSteps:
    """The run's step N stands for the folder `checkpoint-N`."""

    def __init__(self, args: Any, settings: Mapping[str, Any]) -> None:
        self._output = Path(args.output_dir)
        self._process = args.process_index
        limit = args.save_total_limit
        rules = {"keep_last": limit, "keep_highest": {_BEST: 1}} if (limit or 0) > 0 else {}
        is_judged_late = args.eval_strategy == "epoch" and args.save_strategy == "steps"
        if rules and args.metric_for_best_model and is_judged_late:
            raise Error(
                "a run keeps the best step only if that is evaluated before it is saved; with "
                "`per_host`, give `eval_strategy` and `save_strategy` the same value"
            )
        self.run = per_host.open_run(self._output, settings, **rules)
        self._saving = per_host.ScratchFolder(self._output, "saving", args.process_index)
        self._loading = per_host.ScratchFolder(self._output, "loading", args.process_index)
        self._handle: SaveHandle | None = None
        # The step that this job has last saved, or has resumed from.
        self.reached: int | None = None

    def resume(self, checkpoint: Any) -> Path | None:
        """Returns a folder with the files of the step to resume from, if the run has any step."""
        steps = agreed_steps(self.run)
        if not steps:
            folders = directories.numbered(self._output, PREFIX)
            if folders and not checkpoint:
                raise Error(
                    f"this job would start afresh beside {str(folders[-1][1])!r}; go on from there "
                    "with `resume_from_checkpoint=True`, or choose another directory",
                    "Occupied",
                )
            return None
        step: int | None = steps[-1]
        if checkpoint is not True:
            is_here = checkpoint and Path(checkpoint).parent.resolve() == self._output.resolve()
            step = _number_of(checkpoint) if is_here else None
        if step != steps[-1]:
            raise Error(
                f"the run in {str(self._output)!r} has reached step {steps[-1]}; go on from there "
                "with `resume_from_checkpoint=True`, first go back with "
                "`trainer.checkpoint_run.rewind(step)`, or choose another directory",
                "Occupied",
            )
        self.reached = step
        return self._unpack(steps[-1])

    def folder_for(self, checkpoint: Path) -> Path:
        """Returns a folder with the files of the run's step of this name, or else `checkpoint`."""
        step = _number_of(checkpoint)
        if step is None or step not in agreed_steps(self.run):
            return checkpoint
        return self._unpack(step)

    def _unpack(self, step: int) -> Path:
        restore = functools.partial(self.run.restore, step)
        return per_host.unpack_of_all(restore, self._loading.make(f"{PREFIX}{step}"))

    def restorer(self, folder: Path) -> Callable[..., Any] | None:
        """Returns what restores the step, if this object has made this folder."""
        if folder.parent != self._loading.path:
            return None
        return functools.partial(self.run.restore, _number_of(folder))

    def stage(self, name: str) -> Path:
        return self._saving.make(name)

    def start(self, step: int, staged: Path, tree: dict[str, Any], is_best: bool) -> None:
        tree |= per_host.pack_for_all(staged, self._process, gather_object)
        self._saving.clear()
        self._handle = self.run.save(step, tree, {_BEST: step if is_best else None})
        self.reached = step

    def has_ended(self) -> bool:
        """Whether `wait` would return or raise at once."""
        try:
            return self._handle is None or self._handle.poll() is not None
        except Error:
            return True

    def wait(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.wait()

    def close(self) -> None:
        with self.run:
            self._loading.clear()
            self.wait()
