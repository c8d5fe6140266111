"""The `CheckpointManager` of torchtitan, which saves in the background.

```py
from shardpoint.torchtitan import CheckpointManager  # in place of torchtitan's own
config.checkpointer = CheckpointManager.Config(interval=500)
```

It is tested with torchtitan 0.4.
"""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torchtitan.components import checkpointer as stock

from shardpoint._api import reader
from shardpoint._api.checkpointer import Checkpointer
from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._training import directories, per_host, state_dicts
from shardpoint._training.agreed_steps import agreed_steps, no_such_step
from shardpoint._training.seams import require

__all__ = ["CheckpointManager"]

_SEAMS = """_close _create_checkpoint_id _flattened_model_states_sd _is_purge_exempt
_is_resumable_checkpoint _is_valid_checkpoint _load_checkpoint _maybe_wait_for_staging _parse_step
_save _save_last_step _should_save _states_to_load _wait_for_saving dcp_save""".split()
require(stock.CheckpointManager, _SEAMS, "torchtitan 0.4")
_OPTIONS = "budget compression per_host peer_copies zone mirror keep_local".split()
# A step that `purge_exempt` keeps has this metric.
_EXEMPT = "exempt"


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Saves each `step-N` with Shardpoint, and resumes from torchtitan's own steps too.

    A step is whole or absent, and `keep_latest_k` removes old ones only once it is durable.
    Hugging Face's files, of `initial_load_in_hf` and `last_save_in_hf`, are left to torchtitan.
    """

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        """The stock settings, and some of `shardpoint.Checkpointer` and `shardpoint.Run`.

        Attributes:
            async_mode: `"disabled"` makes saves block. Both other modes save in the background.
            budget: The most host memory that a save may hold, such as `"64GiB"`.
            compression: `"blosc"` or `"zstd"`.
            per_host: Whether each host has a `folder` of its own. The checkpoints are then steps
                of a `shardpoint.Run`, which takes `peer_copies`, `zone`, `mirror` and `keep_local`.
            rewind: With `per_host`, whether to remove the steps after `load_step`, so that training
                can go on from that.
        """

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        budget: str | None = None
        compression: Literal["zstd", "blosc"] | None = None
        per_host: bool = False
        peer_copies: int | None = None
        zone: str | None = None
        mirror: str | None = None
        keep_local: int | None = None
        rewind: bool = False

    def __init__(self, config: Config, **arguments: Any) -> None:
        """Takes what the trainer gives to `Config.build`."""
        options, of_run = per_host.split({name: getattr(config, name) for name in _OPTIONS})
        if of_run and config.last_save_in_hf:
            raise per_host.refuse("`last_save_in_hf`")
        self._checkpointer = Checkpointer(**options)
        self.checkpoint_run: Run | None = None
        """With `per_host`, the run that has the checkpoints, and otherwise `None`."""
        self.save_future: Any = None
        # These settings keep the stock class from making a process group and a thread.
        plain: dict[str, Any] = {"async_mode": "disabled", "keep_latest_k": 0}
        super().__init__(dataclasses.replace(config, **plain), **arguments)
        self.keep_latest_k = config.keep_latest_k
        self._blocks = config.async_mode == "disabled"
        self._saving_step = 0
        self._rewinds = config.rewind
        if of_run:
            rules = {"keep_last": self.keep_latest_k, "keep_highest": {_EXEMPT: sys.maxsize}}
            rules = rules if self.keep_latest_k else {}
            self.checkpoint_run = per_host.open_run(self.folder, of_run, **rules)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        self.maybe_wait_for_saving()
        self._saving_step = curr_step
        if last_step:
            self._save_last_step(curr_step)
        elif self._blocks:
            self.dcp_save(self._flattened_model_states_sd(), self._create_checkpoint_id(curr_step))
        elif self.checkpoint_run:
            self._start_step(self.checkpoint_run, self._flattened_model_states_sd())
        else:
            self.save_future = self._checkpointer.save_in_background(
                self._create_checkpoint_id(curr_step),
                state_dicts.tree_of(self._flattened_model_states_sd()),
                overwrite=True,
                on_commit=self._purge,
            )
        return True

    def _start_step(self, run: Run, state_dict: dict[str, Any]) -> None:
        step = self._saving_step
        metrics = {_EXEMPT: step if self._is_purge_exempt(step) else None}
        self.save_future = run.save(step, state_dicts.tree_of(state_dict), metrics)

    def dcp_save(
        self, state_dict: dict[str, Any], checkpoint_id: str, *args: Any, **kwargs: Any
    ) -> None:
        """@private"""
        if kwargs.get("to_hf"):
            super().dcp_save(state_dict, checkpoint_id, *args, **kwargs)
        elif self.checkpoint_run:
            self._start_step(self.checkpoint_run, state_dict)
            self._wait_for_saving()
        else:
            tree = state_dicts.tree_of(state_dict)
            self._checkpointer.save(checkpoint_id, tree, overwrite=True, on_commit=self._purge)

    def _purge(self, _: object) -> None:
        """Removes the steps beyond `keep_latest_k`, and the unfinished ones before this one."""
        is_local = "://" not in self.folder
        if is_local:
            directories.remove_leftovers(Path(self.folder))
        if not self.keep_latest_k:
            return
        numbers = map(self._parse_step, self._storage.listdir(self.folder))
        steps = sorted(step for step in numbers if step not in (None, self._saving_step))
        whole = [own for own in steps if self._is_valid_checkpoint(self._create_checkpoint_id(own))]
        surplus = whole[: max(len(whole) + 1 - self.keep_latest_k, 0)]
        unfinished = [step for step in steps if step < self._saving_step and step not in whole]
        for step in [step for step in surplus if not self._is_purge_exempt(step)] + unfinished:
            path = self._create_checkpoint_id(step)
            if is_local:
                directories.remove(Path(path))
                continue
            # Without these, what is left is no checkpoint.
            for mark in f"{path}/{directories.MANIFEST}", f"{path}/.metadata":
                if self._storage.isfile(mark):
                    self._storage.remove(mark)
            self._storage.remove(path)

    def _maybe_wait_for_staging(self) -> None:
        """The call has copied the state. This only raises the failure of a save that has ended."""
        try:
            if self.save_future is not None:
                self.save_future.poll()
        except Error:
            self.save_future = None
            raise

    def _wait_for_saving(self) -> None:
        handle, self.save_future = self.save_future, None
        handle.wait()

    def _close(self) -> None:
        with self._checkpointer:
            if self.checkpoint_run:
                self.checkpoint_run.close()

    def load(self, step: int = -1) -> bool:
        """@private"""
        self.maybe_wait_for_saving()
        run = self.checkpoint_run
        if run is None:
            per_host.check_no_run(self.folder)
        steps = agreed_steps(run) if run else []
        if run is None or not steps:
            return bool(super().load(step))
        step = steps[-1] if step == -1 else step
        if step not in steps:
            raise no_such_step(step, steps)
        is_behind = step < steps[-1] and not self.load_only
        if is_behind and not self._rewinds:
            raise Error(
                f"the run has gone on to step {steps[-1]}; to train on from step {step}, set "
                "`rewind`, which removes the later steps",
                "Occupied",
            )
        # Step 0 is a seed checkpoint, which has only the model.
        states = self._states_to_load(model_only=step == 0)
        with torch.no_grad():
            self._fill(states, run.restore, step)
            if stock.EMA in self.states and stock.EMA not in states:
                self.states[stock.EMA].load_state_dict({})
        if is_behind:
            run.rewind(step)
        return True

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        if not self._storage.isfile(f"{checkpoint_dir}/{directories.MANIFEST}"):
            return bool(super()._is_resumable_checkpoint(checkpoint_dir))
        if "://" not in checkpoint_dir:
            return True
        # In a bucket, an unfinished save has a claim in place of its manifest.
        try:
            with reader.open(checkpoint_dir):
                return True
        except Error as error:
            if error.kind != "NotFound":
                raise
            return False

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        self.maybe_wait_for_saving()
        if from_hf:
            super()._load_checkpoint(
                states, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized
            )
            return
        self._fill(states, self._checkpointer.restore, checkpoint_id)

    def _fill(self, states: dict[str, Any], restore: Callable[..., Any], source: str | int) -> None:
        state_dict = self._flattened_model_states_sd(states)
        state_dicts.fill(state_dict, restore, source)
        if stock.MODEL in states:
            states[stock.MODEL].load_state_dict(state_dict)
