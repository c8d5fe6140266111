"""The strategies in which each process saves its own shards, with nothing gathered."""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint.state_dict import get_model_state_dict

from shardpoint._api.checkpointer import restore
from shardpoint._api.options import CheckpointerOptions, Path, expand_path
from shardpoint._errors import Error
from shardpoint._frameworks.torch.names_only import ParameterNames
from shardpoint._training.seams import is_overridden, require
from shardpoint.lightning import _saves, _tree
from shardpoint.lightning._package import ModelCheckpoint, pl
from shardpoint.lightning._plugin import TESTED, is_ours, refuse_storage_options

_WEIGHTS = "state_dict"


class ShardedCheckpoints:
    """What the two strategies share. It comes before the stock strategy among their bases."""

    def __init__(
        self, *args: Any, checkpoint_options: CheckpointerOptions | None = None, **kwargs: Any
    ) -> None:
        """Takes the stock strategy's arguments, and one more.

        Args:
            checkpoint_options: Options of `shardpoint.Checkpointer`, such as `budget`.
        """
        require(ModelCheckpoint, ["_save_checkpoint"], TESTED)
        super().__init__(*args, **kwargs)
        self._budget = (checkpoint_options or {}).get("budget")
        self._saves = _saves.OrderedSaves(checkpoint_options or {})

    @property
    def _strategy(self) -> Any:
        """This object, with the attributes that the stock strategy gives it."""
        return self

    @property
    def _stock(self) -> Any:
        """This object, with the methods of the stock strategy."""
        return super()

    def lightning_module_state_dict(self) -> Any:
        """@private"""
        module = self._strategy.lightning_module
        hook = "on_save_checkpoint"
        callbacks = module.trainer.callbacks
        if is_overridden(module, hook, pl.LightningModule) or any(
            is_overridden(callback, hook, pl.Callback) for callback in callbacks
        ):
            # A hook may look at the weights, or leave some out.
            return get_model_state_dict(self._strategy.model)
        return self._strategy.model

    def optimizer_state(self, optimizer: Any) -> Any:
        """@private"""
        return getattr(optimizer, "_optimizer", optimizer)

    def tree_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """@private"""
        tree = _tree.to_tree(checkpoint)
        model = self._strategy.model
        if tree.get(_WEIGHTS) is not model:
            tree[_tree.NAMES] = ParameterNames(model, _WEIGHTS)
        return tree

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        """@private"""
        refuse_storage_options(storage_options)
        tree = self.tree_of(checkpoint)
        path = expand_path(filepath)
        displaced = _saves.make_way(path) if self._strategy.is_global_zero else []
        self._saves.save(self._strategy.broadcast(path), tree, displaced)

    def remove_checkpoint(self, filepath: Path) -> None:
        """@private"""
        if self._strategy.is_global_zero:
            self._saves.remove(expand_path(filepath))

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> Any:
        """@private"""
        _saves.wait_for_checkpoint()
        path = self._strategy.broadcast(expand_path(checkpoint_path))
        if not is_ours(path):
            return self._stock.load_checkpoint(checkpoint_path, weights_only=weights_only)
        return self.load_with(functools.partial(restore, path, budget=self._budget), path)

    def load_with(self, restore_tree: Callable[..., Any], path: str) -> dict[str, Any]:
        """@private Loads the model and the optimizers, and returns the rest of the checkpoint."""
        strategy = self._strategy
        keys = restore_tree({_tree.KEYS: None}, partial=True, choose=0)[_tree.KEYS]
        like = dict.fromkeys(key for key in keys if key != _tree.OPTIMIZERS)
        like[_WEIGHTS] = strategy.model
        unwanted = [_tree.KEYS, _tree.NAMES]
        module = strategy.lightning_module
        if module.trainer.state.fn != "fit":
            unwanted.append(_tree.OPTIMIZERS)
        elif _tree.OPTIMIZERS in keys:
            like[_tree.OPTIMIZERS] = _tree.numbered(strategy.optimizers)
        else:
            raise Error(f"{path!r} has only weights, so training cannot go on from it", "Mismatch")
        tree = restore_tree(
            like,
            partial=unwanted if module.strict_loading else True,
            allow_cast=True,
            allow_missing=not module.strict_loading,
            choose=0,
            on_host=True,
        )
        loaded = (_WEIGHTS, _tree.OPTIMIZERS)
        return _tree.to_checkpoint({key: own for key, own in tree.items() if key not in loaded})

    def teardown(self) -> None:
        """@private"""
        try:
            self._saves.close()
        finally:
            self._stock.teardown()


class ModelParallelStrategy(ShardedCheckpoints, pl.strategies.ModelParallelStrategy):  # type: ignore[misc]
    """Lightning's strategy for FSDP2 and tensor parallelism, which saves as `CheckpointIO` does.

    It takes `checkpoint_options` beside the stock arguments. `save_distributed_checkpoint` has no
    effect: every checkpoint is saved in shards, and loads whole or on any number of processes.
    """

    __module__ = "shardpoint.lightning"


class FSDPStrategy(ShardedCheckpoints, pl.strategies.FSDPStrategy):  # type: ignore[misc]
    """Lightning's strategy for FSDP1, which saves as `CheckpointIO` does.

    It takes `checkpoint_options` beside the stock arguments. `state_dict_type` has no effect: every
    checkpoint is saved in shards, and loads whole or on any number of processes.
    """

    __module__ = "shardpoint.lightning"
