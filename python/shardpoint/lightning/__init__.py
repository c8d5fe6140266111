"""Lightning's checkpoints, saved in the background.

```py
trainer = Trainer(plugins=[shardpoint.lightning.CheckpointIO()])
```

A sharded job uses `ModelParallelStrategy` or `FSDPStrategy` from here, and needs no plug-in. Each
`.ckpt` is a directory, which `load_from_checkpoint` makes a module of. The callback `RunCheckpoint`
saves in a `shardpoint.Run` instead. It is tested with Lightning 2.6.
"""

from shardpoint.lightning._plugin import CheckpointIO, load_from_checkpoint
from shardpoint.lightning._run import RunCheckpoint
from shardpoint.lightning._saves import wait_for_checkpoint
from shardpoint.lightning._strategies import FSDPStrategy, ModelParallelStrategy

__all__ = [
    "CheckpointIO",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "RunCheckpoint",
    "load_from_checkpoint",
    "wait_for_checkpoint",
]
