"""The `Accelerator` of Accelerate, whose `save_state` saves in the background.

```py
from shardpoint.accelerate import Accelerator  # in place of `from accelerate import Accelerator`
```

It is tested with Accelerate 1.16.
"""

import functools
import logging
from pathlib import Path
from typing import Any

import accelerate

from shardpoint._api.checkpointer import Checkpointer, restore
from shardpoint._api.options import CheckpointerOptions, expand_path
from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._training import directories, per_host
from shardpoint._training.seams import refuse_each_node, refuse_engine, require
from shardpoint.accelerate import _folders, _state
from shardpoint.accelerate._callers import Callers
from shardpoint.accelerate._steps import RunSteps

__all__ = ["Accelerator"]

_TESTED = "accelerate 1.16"
_SEAMS = """_models _optimizers _schedulers _dataloaders _custom_objects
_save_model_state_pre_hook _load_model_state_pre_hook""".split()
_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, which saves its state with Shardpoint.

    The state goes into the folder `shardpoint` inside the one that you name, and appears there
    whole. Hooks and your own code can write other files beside it, as before.
    """

    def __init__(
        self, *args: Any, checkpoint_options: per_host.FrameworkOptions | None = None, **kwargs: Any
    ) -> None:
        """Takes the stock arguments, and one more.

        Args:
            checkpoint_options: Options of `shardpoint.Checkpointer`, such as `budget`. With
                `per_host`, the checkpoints of automatic naming are the steps of a `shardpoint.Run`,
                which also takes `peer_copies`, `zone`, `mirror` and `keep_local` from here.

        Raises:
            Error: The job uses DeepSpeed, Megatron-LM or XLA, or `save_on_each_node` without
                `per_host`. Or this version of Accelerate keeps its objects in another way.
        """
        super().__init__(*args, **kwargs)
        require(self, _SEAMS, _TESTED)
        if engine := _ENGINES.get(self.distributed_type.value):
            raise refuse_engine(engine, "`accelerate.Accelerator`")
        self._checkpoint_options, self._run_settings = per_host.split(checkpoint_options)
        if self.project_configuration.save_on_each_node and not self._run_settings:
            raise refuse_each_node()
        self._checkpointer: Checkpointer | None = None
        self._callers = Callers()
        self._run_steps: RunSteps | None = None
        self._open_steps()

    def _open_steps(self) -> RunSteps | None:
        if self._run_settings and self._run_steps is None:
            numbered = self._automatic_folders()
            if numbered is None:
                raise Error(
                    "a run numbers its steps, so `per_host` needs a `ProjectConfiguration` with "
                    "`automatic_checkpoint_naming=True`"
                )
            self._run_steps = RunSteps(self, numbered.top, self._run_settings)
        return self._run_steps

    @property
    def checkpoint_run(self) -> Run | None:
        """With `per_host`, the run that has the checkpoints, and otherwise `None`."""
        steps = self._open_steps()
        return None if steps is None else steps.run

    def _open_checkpointer(self) -> Checkpointer:
        if self._checkpointer is None:
            options: CheckpointerOptions = {"alone": self._callers.is_main_alone()}
            self._checkpointer = Checkpointer(**options | self._checkpoint_options)
        return self._checkpointer

    def _wait_for_other_callers(self) -> None:
        if not self._callers.is_main_alone():
            self.wait_for_everyone()

    def wait_for_checkpoint(self) -> None:
        """Blocks until the save in flight, if there is one, is durable.

        Raises:
            Error: The save has failed.
        """
        if saver := self._run_steps or self._checkpointer:
            saver.wait()

    def end_training(self) -> None:
        """Waits for the save in flight, and then does what the stock method does."""
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer is not None:
            checkpointer.close()
        steps, self._run_steps = self._run_steps, None
        if steps is not None:
            steps.run.close()
        super().end_training()

    def _automatic_folders(self) -> _folders.NumberedFolders | None:
        if not self.project_configuration.automatic_checkpoint_naming:
            return None
        top = Path(expand_path(self.project_dir), "checkpoints")
        return _folders.NumberedFolders(top, len(self._custom_objects))

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> Path:
        """Copies the state, and saves it in `output_dir` while the program goes on.

        It first waits for the previous save. A checkpoint that is in the folder already stays whole
        until the new one is durable. So do those beyond the `total_limit` of automatic naming.

        Returns:
            The folder.

        Raises:
            Error: The state cannot be saved, or the previous save has failed.
        """
        self.wait_for_checkpoint()
        numbered = self._automatic_folders()
        if numbered and (steps := self._open_steps()):
            self._callers.require_all(self.is_main_process)
            if self.save_iteration < numbered.next_number():
                raise Error(
                    f"this job has passed over the checkpoints in {str(numbered.top)!r}; call "
                    "`load_state` to go on from the newest, or choose another directory",
                    "Occupied",
                )
            steps.save(self, self.save_iteration)
            self.project_configuration.iteration += 1
            return numbered.path_of(self.save_iteration - 1)
        if numbered:
            per_host.check_no_run(numbered.top)
        if not _state.is_sharded(self):
            self._callers.decide(self.is_main_process)
        if numbered is None and output_dir is None:
            raise ValueError("No output_dir provided and automatic checkpoint naming is disabled.")
        path = numbered.path_of(self.save_iteration) if numbered else Path(expand_path(output_dir))
        is_alone = self._callers.is_main_alone()
        if is_alone and not self.is_main_process:
            self.project_configuration.iteration += 1
            return path
        folder = _folders.Folder(path, len(self._custom_objects))
        if numbered and folder.is_whole():
            raise ValueError(
                f"Checkpoint directory {path} already exists. Call `load_state` to go on from the "
                "newest, or set `project_configuration.iteration` to the number to start with."
            )
        path.mkdir(parents=True, exist_ok=True)
        # The script is about to replace its own files, which must not be newer than the state.
        must_wait = folder.is_whole() and folder.has_other_files()
        replaced = folder.stock_files()
        has_hooks = bool(self._save_model_state_pre_hook)
        hook_files = self._prepare_for_hooks(folder) if has_hooks else None
        tree = _state.to_save(self, path / hook_files if hook_files else path)
        tree["about"] = {
            "parts": list(tree),
            "hook_files": hook_files,
            "saved_for": self.num_processes if is_alone else None,
        }
        if has_hooks:
            self._wait_for_other_callers()
        limit = self.project_configuration.total_limit

        def tidy(_: object) -> None:
            folder.remove_unchanged(replaced)
            folder.move_in(hook_files)
            if numbered:
                numbered.prune(path, limit)

        def sync_hook_files() -> None:
            if has_hooks and self.is_main_process:
                directories.sync_tree(path)

        self._open_checkpointer().save_in_background(
            folder.state, tree, overwrite=True, additional_work=sync_hook_files, on_commit=tidy
        )
        self.project_configuration.iteration += 1
        if must_wait:
            self.wait_for_checkpoint()
        return path

    def _about(self, folder: _folders.Folder) -> dict[str, Any]:
        """Returns the keys of the saved tree, the hooks' hidden folder, and the size of the job if
        its main process has saved for all.
        """
        about: dict[str, Any] = restore(folder.state, {"about": None}, partial=True)["about"]
        return about

    def _prepare_for_hooks(self, folder: _folders.Folder) -> str | None:
        """Returns the hidden folder for the hooks to write in, if they would spoil a checkpoint.

        Its files are moved into place after the commit, or after a crash by the next call.
        """
        if not folder.is_whole():
            return None
        earlier = self._about(folder)["hook_files"] if folder.is_ours() else None
        name = _folders.other_hook_folder(earlier)
        if self.is_main_process:
            folder.move_in(earlier)
            directories.remove(folder.path / name)
            (folder.path / name).mkdir()
        self._wait_for_other_callers()
        return name

    def load_state(
        self, input_dir: Any = None, load_kwargs: Any = None, **load_model_func_kwargs: Any
    ) -> None:
        """Waits for the save in flight, and loads what either class has saved in `input_dir`.

        With automatic naming and no `input_dir`, it takes the newest whole checkpoint. Later saves
        then get higher numbers.

        Raises:
            Error: The folder's save is unfinished, or the checkpoint does not fit the objects.
        """
        self.wait_for_checkpoint()
        if self._callers.is_main_alone():
            self.wait_for_everyone()
        numbered = self._automatic_folders()
        given = None if input_dir is None else Path(expand_path(input_dir))
        is_strict = load_model_func_kwargs.get("strict", True)
        settings = self.project_configuration
        if (steps := self._open_steps()) and (step := steps.step_of(given)) is not None:
            steps.load(self, step, is_strict)
            settings.iteration = max(settings.iteration, steps.run.steps()[-1] + 1)
            return
        if given is not None:
            path = given
        elif numbered:
            if steps is None:
                per_host.check_no_run(numbered.top)
            path = numbered.newest_whole()
        else:
            raise ValueError("No input_dir provided and automatic checkpoint naming is disabled.")
        if not path.is_dir():
            raise ValueError(f"Tried to find {path} but folder does not exist")
        folder = _folders.Folder(path, len(self._custom_objects))
        folder.check_whole()
        logging.getLogger("shardpoint").info("loading the state from %s", path)
        if not folder.is_ours():
            super().load_state(str(path), load_kwargs, **load_model_func_kwargs)
        else:
            about = self._about(folder)
            if about["hook_files"]:
                if self.is_main_process:
                    folder.move_in(about["hook_files"])
                self.wait_for_everyone()
            budget = self._checkpoint_options.get("budget")
            alone = _state.is_saved_by_main(self, about)
            restorer = functools.partial(restore, folder.state, budget=budget, alone=alone)
            _state.load(self, path, restorer, about, is_strict)
        if numbered:
            settings.iteration = max(settings.iteration, numbered.next_number())
