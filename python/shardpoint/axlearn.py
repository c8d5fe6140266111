"""A `StateStorage` for AXLearn, with checksums and a commit that is whole or absent.

```py
cfg.checkpointer.storage = shardpoint.axlearn.StateStorage.default_config()
```

`RunCheckpointer` takes the place of the whole checkpointer, where the hosts share no directory.
It is tested with AXLearn's commit 34aed43c, of July 2026.
"""

import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from axlearn.common import checkpointer as stock
from axlearn.common import file_system, utils
from axlearn.common.config import config_class

from shardpoint._api.checkpointer import Checkpointer
from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._training import directories, per_host
from shardpoint._training.seams import require
from shardpoint._tree.per_process import PerProcess

__all__ = ["RunCheckpointer", "StateStorage"]

_TESTED = "AXLearn's commit 34aed43c"
require(stock.TensorStoreStateStorage, ["_get_spec"], _TESTED)


def _array_names(spec: Any) -> list[str]:
    """The names of the arrays, in the order of the spec's shapes, dtypes and shardings."""
    return [name for name, entry in spec.index if isinstance(entry, dict)]


def _tree_of(spec: Any) -> dict[str, Any]:
    """All of a state but TensorFlow's iterators, which save themselves in files."""
    iterators = {name: own.get_state() for name, own in spec.python_ckpt_map.items()}
    return {
        "arrays": dict(zip(_array_names(spec), spec.gda_values, strict=True)),
        "iterators": PerProcess(iterators),
        # AXLearn writes its own copy in place, so a crash may leave that one empty.
        "index": json.dumps(spec.index),
    }


def _restore_state(restore: Callable[..., Any], spec: Any, state: Any, validation: Any) -> Any:
    """Restores what `_tree_of` has saved. `restore` takes a `like` and options."""
    index = restore({"index": None}, partial=True)["index"]
    stock.check_state_structure(json.loads(index), spec.index, validation=validation)
    wanted = zip(_array_names(spec), spec.shapes, spec.dtypes, spec.shardings, strict=True)
    like: dict[str, Any] = {
        "arrays": {
            name: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
            for name, shape, dtype, sharding in wanted
        }
    }
    if spec.python_ckpt_map:
        like["iterators"] = PerProcess(None)
    saved = restore(like, partial=True, allow_cast=True)
    for name, iterator in spec.python_ckpt_map.items():
        iterator.set_state(saved["iterators"].value[name])
    leaves = [saved["arrays"].get(name, own) for name, own in utils.flatten_items(state)]
    return jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(state), leaves)


class StateStorage(stock.TensorStoreStateStorage):  # type: ignore[misc]
    """Saves a step's arrays and Python iterators in its folder `shardpoint`, in the background.

    The step's `index` and TensorFlow's iterators are where they were. It also restores the steps of
    `TensorStoreStateStorage`, and takes that class's settings. `max_concurrent_gb` is the budget.
    """

    @config_class
    class Config(stock.TensorStoreStateStorage.Config):  # type: ignore[misc]
        """The stock settings, and one more.

        Attributes:
            compression: `"blosc"` or `"zstd"`. Defaults to `None`.
        """

        compression: str | None = None

    def __init__(self, cfg: Config) -> None:
        """Takes the config, as every `Configurable` does."""
        super().__init__(cfg)
        self._checkpointer = Checkpointer(
            budget=cfg.max_concurrent_gb and f"{cfg.max_concurrent_gb}GB",
            compression=self.config.compression,
            arrival_timeout=cfg.timeout_secs,
        )

    def save_to_dir(
        self,
        *,
        step: int,
        state: Any,
        ckpt_dir: str,
        on_commit_callback: Any = stock.write_index_file,
    ) -> None:
        """@private"""
        self._checkpointer.wait()
        spec = self._get_spec(step, state, ckpt_dir)
        is_local = "://" not in ckpt_dir
        upload = stock.async_save_tf_savables(
            spec.tf_ckpt_map, executor=self._executor, dir=ckpt_dir
        )

        def finish_upload() -> None:
            upload.result()
            if is_local and spec.tf_ckpt_map:
                directories.sync_tree(Path(ckpt_dir))

        def commit(_: object) -> None:
            on_commit_callback(ckpt_dir=ckpt_dir, index=spec.index)
            if is_local:
                directories.sync_tree(Path(ckpt_dir))

        self._checkpointer.save_in_background(
            os.path.join(ckpt_dir, directories.STATE_FOLDER),
            _tree_of(spec),
            overwrite=True,
            additional_work=finish_upload,
            on_commit=commit,
        )

    def wait_until_finished(self) -> None:
        """@private"""
        self._checkpointer.wait()

    def restore_from_dir(
        self,
        step: int,
        state: Any,
        *,
        ckpt_dir: str,
        validation: Any = stock.CheckpointValidationType.EXACT,
    ) -> Any:
        """@private"""
        self._checkpointer.wait()
        path = os.path.join(ckpt_dir, directories.STATE_FOLDER)
        if not file_system.exists(os.path.join(path, directories.MANIFEST)):
            return super().restore_from_dir(step, state, ckpt_dir=ckpt_dir, validation=validation)
        spec = self._get_spec(step, state, ckpt_dir)
        restore = functools.partial(self._checkpointer.restore, path)
        restored = _restore_state(restore, spec, state, validation)
        stock.restore_tf_savables(spec.tf_ckpt_map, dir=ckpt_dir)
        return restored


class RunCheckpointer(stock.BaseCheckpointer):  # type: ignore[misc]
    """Saves the trainer's state as the steps of a `shardpoint.Run` in `dir`.

    ```py
    cfg.checkpointer = RunCheckpointer.default_config().set(
        dir="/nvme/run", run=dict(per_host=True, keep_last=2, mirror="gs://models/run")
    )
    ```
    """

    @config_class
    class Config(stock.BaseCheckpointer.Config):  # type: ignore[misc]
        """`dir` and `save_policy`, and two more settings.

        Attributes:
            run: Arguments of `shardpoint.Run`, such as `per_host`, `mirror` and `keep_last`.
            validation: As in the stock checkpointer.
        """

        run: dict[str, Any] | None = None
        validation: Any = stock.CheckpointValidationType.EXACT

    def __init__(self, cfg: Config, *, parent: Any) -> None:
        """Takes the config and the parent, as every `Module` does."""
        super().__init__(cfg, parent=parent)
        self._is_due = cfg.save_policy.instantiate()
        self._storage = stock.TensorStoreStateStorage.default_config().instantiate()
        self._run: Run | None = None
        for name in cfg.run or ():
            if name.startswith("save_"):
                raise Error(f"`{name}` has no effect, as `save_policy` says when a step is due")

    def _open_run(self) -> Run:
        if self._run is None:
            self._run = Run(self.config.dir, **self.config.run or {})
        return self._run

    def save(self, *, step: int, state: Any, evaler_summaries: Any = None) -> None:
        """@private"""
        if not self._is_due(step=step, evaler_summaries=evaler_summaries or {}):
            return
        spec = self._storage._get_spec(step, state, self.config.dir)
        with tempfile.TemporaryDirectory() as folder:
            executor = self._storage._executor
            stock.async_save_tf_savables(spec.tf_ckpt_map, executor=executor, dir=folder).result()
            files = PerProcess(per_host.pack(Path(folder)))
        self._open_run().save(step, _tree_of(spec) | {per_host.FILES: files})

    def restore(self, *, step: int | None = None, state: Any) -> tuple[int | None, Any]:
        """@private"""
        self.wait_until_finished()
        run = self._open_run()
        step = max(run.steps(), default=None) if step is None else step
        if step is None:
            return None, state
        spec = self._storage._get_spec(step, state, self.config.dir)
        restore = functools.partial(run.restore, step)
        if spec.tf_ckpt_map:
            files = restore({per_host.FILES: PerProcess(None)}, partial=True)[per_host.FILES]
            with tempfile.TemporaryDirectory() as folder:
                per_host.unpack(files.value, Path(folder))
                stock.restore_tf_savables(spec.tf_ckpt_map, dir=folder)
        return step, _restore_state(restore, spec, state, self.config.validation)

    def wait_until_finished(self) -> None:
        """@private"""
        if self._run is not None:
            self._run.wait()

    def stop(self, *, has_exception: bool = False) -> None:
        """@private"""
        run, self._run = self._run, None
        self._storage.stop()
        if run is not None:
            run.close()
