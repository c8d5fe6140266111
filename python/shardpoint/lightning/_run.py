"""The callback that saves Lightning's checkpoints as the steps of a run."""

import functools
import logging
import signal
from typing import Any

from shardpoint._api.options import Path
from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._native import SaveHandle
from shardpoint._training.seams import require
from shardpoint.lightning import _tree
from shardpoint.lightning._package import pl
from shardpoint.lightning._plugin import TESTED
from shardpoint.lightning._strategies import ShardedCheckpoints

_SEAMS = ["resume_start", "dump_checkpoint", "_loaded_checkpoint", "_ckpt_path"]


def _check_strategy(strategy: Any) -> None:
    stock = pl.strategies
    is_whole = isinstance(strategy, stock.SingleDeviceStrategy | stock.DDPStrategy)
    is_deepspeed = isinstance(strategy, stock.DeepSpeedStrategy)
    if is_deepspeed or not (is_whole or isinstance(strategy, ShardedCheckpoints)):
        raise Error(
            f"`RunCheckpoint` cannot resume under {type(strategy)}; use one device, DDP, or a "
            "strategy of `shardpoint.lightning`",
            "Unsupported",
        )


class RunCheckpoint(pl.callbacks.Checkpoint):  # type: ignore[misc]
    """Saves the trainer's checkpoints as the steps of a `shardpoint.Run`, and resumes from it.

    It is the way to a directory on each host, a mirror, or a save on a signal. `fit` goes on from
    the run's newest step by itself, and uses its `ckpt_path` only while the run is empty.
    """

    __module__ = "shardpoint.lightning"

    # `trainer.test()` reads this attribute of the first checkpoint callback, which may be this one.
    best_model_path = ""
    """@private"""

    def __init__(self, directory: Path, **settings: Any) -> None:
        """Makes the callback. `fit` opens the run, and closes it.

        Args:
            directory: The run's directory or URL.
            settings: Any arguments of `shardpoint.Run`, such as `per_host` and `save_every_steps`,
                but for `keep_lowest` and `keep_highest`.

        Raises:
            Error: A setting asks for the best steps, which are left to `ModelCheckpoint`.
        """
        if settings.get("keep_lowest") or settings.get("keep_highest"):
            raise Error("`RunCheckpoint` saves no metrics; keep the best with `ModelCheckpoint`")
        self._directory = directory
        self._settings = settings
        self._run: Run | None = None
        self._handle: SaveHandle | None = None
        self._sigterm_handler: Any = None
        # The last step that the run was asked about, and the last that needs no save.
        self._asked_step = 0
        self._saved_step = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """@private"""
        if stage != "fit" or trainer.fast_dev_run:
            return
        connector = trainer._checkpoint_connector
        require(connector, _SEAMS, TESTED)
        _check_strategy(trainer.strategy)
        # It goes last, so that it saves the others' newest state and hides no `ModelCheckpoint`.
        trainer.callbacks = [*(own for own in trainer.callbacks if own is not self), self]
        earlier = signal.getsignal(signal.SIGTERM)
        self._run = run = Run(self._directory, **self._settings)
        handler = signal.getsignal(signal.SIGTERM)
        self._sigterm_handler = None if handler is earlier else handler
        if steps := run.steps():
            # Lightning chooses its `ckpt_path` before the processes have met, which is too early.
            connector.resume_start = functools.partial(self._resume, trainer, run, steps[-1])

    def _resume(self, trainer: Any, run: Run, step: int, given: Any = None, **_: Any) -> None:
        connector = trainer._checkpoint_connector
        del connector.resume_start
        if given:
            message = "resuming from step %d of the run in %s, and not from `ckpt_path`, %s"
            logging.getLogger("shardpoint").warning(message, step, self._directory, given)
        restore = functools.partial(run.restore, step)
        connector._ckpt_path = path = run.path(step)
        if isinstance(trainer.strategy, ShardedCheckpoints):
            connector._loaded_checkpoint = trainer.strategy.load_with(restore, path)
        else:
            connector._loaded_checkpoint = _tree.to_checkpoint(restore(choose=0, on_host=True))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """@private"""
        self._asked_step = self._saved_step = trainer.global_step
        if self._run and self._sigterm_handler:
            # Lightning's own handler would end the job before the processes have agreed on a save.
            signal.signal(signal.SIGTERM, self._sigterm_handler)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """@private"""
        if self._handle is not None:
            self._handle.poll()
        if self._run is None or trainer.global_step == self._asked_step:
            return
        self._asked_step = trainer.global_step
        # The end of training would first end the epoch, of which a longer job has more to do.
        is_last = 0 < trainer.max_steps <= trainer.global_step
        if self._run.should_save(trainer.global_step) or is_last:
            self._save(self._run, trainer)
        if self._run.is_preempted():
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _save(self, run: Run, trainer: Any) -> None:
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        strategy = trainer.strategy
        tree_of = strategy.tree_of if isinstance(strategy, ShardedCheckpoints) else _tree.to_tree
        self._handle = run.save(trainer.global_step, tree_of(checkpoint))
        self._saved_step = trainer.global_step

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """@private"""
        if self._run and trainer.global_step != self._saved_step:
            self._save(self._run, trainer)

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        """@private"""
        vars(trainer._checkpoint_connector).pop("resume_start", None)
        run = self._run
        self._run = self._handle = self._sigterm_handler = None
        if run is not None:
            run.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """@private"""
        try:
            self.teardown(trainer)
        except Error as error:
            exception.add_note(f"The run of checkpoints has failed too: {error}")
