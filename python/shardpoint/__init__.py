"""Fast, crash-safe checkpoints of trees of NumPy, PyTorch and JAX arrays.

>>> import numpy as np, shardpoint
>>> stats = shardpoint.save("memory://example/100", {"w": np.ones(2), "step": 100})
>>> shardpoint.restore("memory://example/100")
{'w': array([1., 1.]), 'step': 100}

A `Checkpointer` saves in the background, and a `Run` keeps a checkpoint for each saved step.
`shardpoint.jax` has JAX's and AXLearn's checkpoint managers.
"""

from shardpoint._checkpointer import Checkpointer, restore, save
from shardpoint._errors import Error
from shardpoint._native import Progress, SaveHandle, SaveStats, __version__
from shardpoint._per_process import PerProcess
from shardpoint._run import Run

__all__ = [
    "Checkpointer",
    "Error",
    "PerProcess",
    "Progress",
    "Run",
    "SaveHandle",
    "SaveStats",
    "__version__",
    "restore",
    "save",
]
