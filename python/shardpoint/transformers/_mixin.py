"""Takes the large parts of a trainer's checkpoint over, and leaves the rest to the trainer.

The stock `_save_checkpoint` still runs, but in a hidden directory. The methods that it calls only
note what there is to save. So whatever else it or a subclass writes is in the folder too.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from shardpoint._api.checkpointer import restore
from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._frameworks.torch.names_only import ParameterNames
from shardpoint._training import directories, per_host, random_state
from shardpoint._training.seams import is_overridden, refuse_each_node, refuse_engine, require
from shardpoint.transformers import _callbacks, _folders, _weights
from shardpoint.transformers._staging import STAGING, FolderSaver
from shardpoint.transformers._steps import RunSteps

_TESTED = "transformers 5.27"
_SEAMS = """_finalize_training _get_output_dir _load_best_model _load_from_checkpoint
_load_optimizer_and_scheduler _load_rng_state _load_scaler _maybe_log_save_evaluate
_push_from_checkpoint _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state
_save_scaler""".split()
_LOADS = ("_load_from_checkpoint", "_load_best_model")
_log = logging.getLogger("shardpoint")

_WriteFiles = Callable[[Path], dict[str, Any]]


class TrainerMixin:
    """Makes a subclass of `transformers.Trainer` save its checkpoints with Shardpoint.

    ```py
    class Trainer(TrainerMixin, trl.SFTTrainer): ...
    ```

    Each `checkpoint-N` is saved in the background, appears whole, and is a folder that
    `from_pretrained` loads. Older ones are removed only once it is durable. `train` waits for the
    last save, and resumes from the stock trainer's checkpoints too.
    """

    __module__ = "shardpoint.transformers"

    def __init__(
        self, *args: Any, checkpoint_options: per_host.FrameworkOptions | None = None, **kwargs: Any
    ) -> None:
        """Takes the trainer's own arguments, and one more.

        Args:
            checkpoint_options: Options of `shardpoint.Checkpointer`, such as `budget`. With
                `per_host`, the checkpoints are the steps of a `shardpoint.Run`, which also takes
                `peer_copies`, `zone`, `mirror` and `keep_local` from here.

        Raises:
            Error: The trainer uses DeepSpeed, XLA or SageMaker, or `save_on_each_node` without
                `per_host`. Or this version of transformers saves in another way.
        """
        require(transformers.Trainer, _SEAMS, _TESTED)
        self._checkpoint_options, self._run_settings = per_host.split(checkpoint_options)
        self._folder_saver: FolderSaver | None = None
        self._run_steps: RunSteps | None = None
        # While the stock `_save_checkpoint` runs: its directory, and what it has left to us.
        self._staging: Path | None = None
        self._left_to_save: dict[str, Any] = {}
        self._folder_to_push: Path | None = None
        self._has_explained_weights = False
        super().__init__(*args, **kwargs)
        trainer = self._trainer
        engines = {
            "DeepSpeed": trainer.is_deepspeed_enabled,
            "XLA": transformers.utils.is_torch_xla_available(),
            "SageMaker": transformers.utils.is_sagemaker_mp_enabled(),
        }
        for engine in filter(engines.get, engines):
            raise refuse_engine(engine, "`transformers.Trainer`")
        if trainer.args.save_on_each_node and not self._run_settings:
            raise refuse_each_node()
        if trainer.args.push_to_hub and self._run_settings:
            raise per_host.refuse("`push_to_hub`")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(TrainerMixin)]:
            raise Error(f"`TrainerMixin` must come before the trainer among the bases of {cls}")

    @property
    def _trainer(self) -> Any:
        """This object, with the attributes that its other bases give it."""
        return self

    @property
    def _stock(self) -> Any:
        """This object, with the methods that it would have without the mixin."""
        return super()

    def _replaces(self, name: str) -> bool:
        """Whether the method that ours stands in for is the stock one. Any other must still run."""
        return not is_overridden(self._stock, name, transformers.Trainer)

    def _is_staging(self, name: str) -> bool:
        return self._staging is not None and self._replaces(name)

    def _open_steps(self) -> RunSteps | None:
        if self._run_settings and self._run_steps is None:
            self._run_steps = RunSteps(self._trainer.args, self._run_settings)
        return self._run_steps

    @property
    def checkpoint_run(self) -> Run | None:
        """With `per_host`, the run that has the checkpoints, and otherwise `None`.

        Every process must ask for it, as that opens it. `train` closes it.
        """
        steps = self._open_steps()
        return None if steps is None else steps.run

    @property
    def _saver(self) -> FolderSaver | RunSteps | None:
        return self._run_steps or self._folder_saver

    def _folder_to_resume(self, checkpoint: Any) -> Any:
        steps = self._open_steps()
        if steps is None:
            per_host.check_no_run(self._trainer.args.output_dir)
        elif folder := steps.resume(checkpoint):
            return str(folder)
        if checkpoint is True:
            return str(_folders.newest_whole(Path(self._trainer.args.output_dir)))
        if checkpoint:
            _folders.check_whole(Path(checkpoint))
        return checkpoint

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as the stock method does, and returns once the last checkpoint is durable.

        `resume_from_checkpoint=True` takes the newest whole checkpoint.
        """
        if self._run_settings and self._trainer.hp_search_backend is not None:
            raise per_host.refuse("a search for hyperparameters")
        try:
            folder = self._folder_to_resume(resume_from_checkpoint)
            return self._stock.train(folder, *args, **kwargs)
        finally:
            saver = self._saver
            self._run_steps = self._folder_saver = None
            if saver is not None:
                saver.close()

    def wait_for_checkpoint(self) -> None:
        """Blocks until the checkpoint in flight, if there is one, is durable under its name.

        Raises:
            Error: Its save has failed.
        """
        folder, self._folder_to_push = self._folder_to_push, None
        if self._saver is not None:
            self._saver.wait()
        if folder is not None:
            self._stock._push_from_checkpoint(str(folder))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._saver is not None and self._saver.has_ended():
            self.wait_for_checkpoint()
        return self._stock._maybe_log_save_evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.wait_for_checkpoint()
        settings = self._trainer.args
        limit = settings.save_total_limit
        if self._run_steps:
            # The stock method would compare any older folders with that of the best step.
            settings.save_total_limit = None
        try:
            return self._stock._finalize_training(*args, **kwargs)
        finally:
            settings.save_total_limit = limit

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self.wait_for_checkpoint()
        final = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")

        def write_files(staged: Path) -> dict[str, Any]:
            """Lets the trainer write in `staged`, and returns what it has left to us."""
            left: dict[str, Any] = {}
            self._left_to_save = left
            self._staging = staged.parent
            try:
                self._stock._save_checkpoint(model, trial, *args, **kwargs)
            finally:
                self._staging = None
                self._left_to_save = {}
            self._record_best(staged, final)
            return left

        if steps := self._open_steps():
            self._save_step(steps, final, write_files)
        else:
            self._save_folder(final, write_files)

    def _record_best(self, staged: Path, final: Path) -> None:
        """Corrects the best checkpoint's path, which the trainer has sought among the staged."""
        state = self._trainer.state
        best = final.with_name(f"checkpoint-{state.best_global_step}")
        steps = self._run_steps.run.steps() if self._run_steps else ()
        is_there = best == final or best.is_dir() or state.best_global_step in steps
        if is_there and state.best_model_checkpoint != str(best):
            state.best_model_checkpoint = str(best)
            if self._trainer.args.should_save:
                state.save_to_json(staged / _folders.TRAINER_STATE)

    def _complete(self, tree: dict[str, Any]) -> dict[str, Any]:
        return {"model": ParameterNames(self._trainer.model), **tree, "parts": list(tree)}

    def _save_step(self, steps: RunSteps, final: Path, write_files: _WriteFiles) -> None:
        state = self._trainer.state
        staged = steps.stage(final.name)
        tree = write_files(staged)
        if "weights" in tree:
            tree["model"] = tree.pop("weights")
        # The end of an epoch may ask for the step again, whose weights have not changed.
        if state.global_step != steps.reached:
            is_best = state.best_global_step == state.global_step
            steps.start(state.global_step, staged, self._complete(tree), is_best)

    def _save_folder(self, final: Path, write_files: _WriteFiles) -> None:
        trainer = self._trainer
        staged = final.parent / STAGING / final.name
        if trainer.args.should_save:
            directories.remove(staged.parent)
            staged.mkdir(parents=True)
        trainer.accelerator.wait_for_everyone()
        tree = write_files(staged)
        if self._folder_saver is None:
            share = _weights.share_of_budget(self)
            self._folder_saver = FolderSaver(self._checkpoint_options, share)
        if (model := tree.pop("weights", None)) is not None:
            try:
                self._folder_saver.start_weights(staged, model)
            except Error as error:
                if error.kind != "Unsupported":
                    raise
                self._save_weights_in_stock_way(str(staged), str(error), tree)
        best = trainer.state.best_model_checkpoint
        limit = trainer.args.save_total_limit

        def tidy() -> None:
            directories.remove(staged.parent)
            _folders.rotate(final, best and Path(best), limit)

        # What other processes have written must be there before the folder is published.
        trainer.accelerator.wait_for_everyone()
        self._folder_saver.start_state(staged, self._complete(tree), final, tidy)
        if trainer.args.push_to_hub:
            self._folder_to_push = final
        is_wrapped = is_overridden(self, "_save_checkpoint", TrainerMixin)
        if is_wrapped or any(map(_callbacks.needs_folder, trainer.callback_handler.callbacks)):
            self.wait_for_checkpoint()

    def _get_output_dir(self, trial: Any) -> Any:
        return self._stock._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            self._stock._push_from_checkpoint(checkpoint_folder)

    def _why_stock_weights(self) -> str | None:
        if not self._replaces("save_model"):
            return "the trainer has a `save_model` of its own"
        return _weights.why_not_ours(self)

    def _save_weights_in_stock_way(self, folder: str, why: str, tree: dict[str, Any]) -> None:
        if not self._has_explained_weights:
            _log.warning("training waits while transformers saves the weights, because %s", why)
            self._has_explained_weights = True
        self._stock.save_model(folder, _internal_call=True)
        if self._trainer.is_fsdp_enabled:
            # The stock method may write nothing for a sharded model.
            tree["model"] = self._trainer.model

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """@private"""
        if self._staging is None or Path(output_dir or ".").parent != self._staging:
            self._stock.save_model(output_dir, _internal_call=_internal_call)
            return
        why = self._why_stock_weights()
        if is_overridden(self, "save_model", TrainerMixin):
            why = "the trainer has a `save_model` of its own"
        if self._run_settings:
            has_own_load = not all(map(self._replaces, _LOADS))
            why = why or _weights.why_not_in_step(self, has_own_load)
        if why:
            self._save_weights_in_stock_way(output_dir, why, self._left_to_save)
            return
        trainer = self._trainer
        self._left_to_save["weights"] = trainer.model
        if trainer.args.should_save:
            processor = trainer.processing_class
            if processor is None:
                processor = getattr(trainer.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(output_dir)
            Path(output_dir, "training_args.json").write_text(trainer.args.to_json_string())

    def _optimizer_and_scheduler(self) -> dict[str, Any]:
        optimizer = self._trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        return {"optimizer": optimizer, "scheduler": self._trainer.lr_scheduler}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._is_staging("_save_optimizer_and_scheduler"):
            self._left_to_save.update(self._optimizer_and_scheduler())
        else:
            self._stock._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._is_staging("_save_scaler"):
            self._stock._save_scaler(output_dir)
        elif (scaler := self._trainer.accelerator.scaler) is not None:
            self._left_to_save["scaler"] = scaler.state_dict()

    def _save_rng_state(self, output_dir: str) -> None:
        if self._is_staging("_save_rng_state"):
            self._left_to_save["random"] = random_state.to_save()
        else:
            self._stock._save_rng_state(output_dir)

    def _restorer(self, path: Path) -> Callable[..., Any]:
        return functools.partial(restore, path, budget=self._checkpoint_options.get("budget"))

    def _saved_part(self, checkpoint: Any, key: str) -> Callable[..., Any] | None:
        """Returns what restores parts of our checkpoint in the folder, if it has the part `key`."""
        if checkpoint is None:
            return None
        folder = Path(checkpoint)
        if directories.has_state(folder):
            whole = self._restorer(folder / directories.STATE_FOLDER)
        elif self._run_steps and (of_step := self._run_steps.restorer(folder)):
            whole = of_step
        else:
            return None
        part = functools.partial(whole, partial=True, allow_cast=True)
        return part if key in part({"parts": None})["parts"] else None

    def _load_weights(self, folder: Path, model: Any, name: str) -> bool:
        """Returns false if the weights are left to the method `name` of the trainer."""
        if restore_part := self._saved_part(folder, "model"):
            restore_part({"model": model})
            return True
        is_stock = not self._replaces(name) or _weights.has_stock_fsdp_files(folder)
        if is_stock or self._why_stock_weights():
            return False
        try:
            self._restorer(folder)(model, allow_cast=True)
        except Error as error:
            if error.kind != "Unsupported":
                raise
            return False
        return True

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, model: Any = None) -> None:
        own = self._trainer.model if model is None else model
        if not self._load_weights(Path(resume_from_checkpoint), own, "_load_from_checkpoint"):
            self._stock._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.wait_for_checkpoint()
        state = self._trainer.state
        name = state.best_model_checkpoint
        best = self._run_steps.folder_for(Path(name)) if self._run_steps else Path(name)
        if not self._load_weights(best, self._trainer.model, "_load_best_model"):
            state.best_model_checkpoint = str(best)
            self._stock._load_best_model()
            state.best_model_checkpoint = name

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if restore_part := self._saved_part(checkpoint, "optimizer"):
            like = {"model": ParameterNames(self._trainer.model), **self._optimizer_and_scheduler()}
            restore_part(like, choose=0)
        # This finds nothing in a checkpoint of ours, unless a subclass has more to load.
        self._stock._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: Any) -> None:
        scaler = self._trainer.accelerator.scaler
        if scaler is not None and (restore_part := self._saved_part(checkpoint, "scaler")):
            scaler.load_state_dict(restore_part({"scaler": None}, choose=0)["scaler"])
        else:
            self._stock._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: Any) -> None:
        if restore_part := self._saved_part(checkpoint, "random"):
            random_state.load(restore_part({"random": random_state.like()})["random"])
        else:
            self._stock._load_rng_state(checkpoint)
