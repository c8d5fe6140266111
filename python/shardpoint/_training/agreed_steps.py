"""The steps of a run, as a list on which all processes of a PyTorch job can branch alike."""

import torch.distributed as dist

from shardpoint._api.run import Run
from shardpoint._errors import Error
from shardpoint._training.job_store import job_store


def agreed_steps(run: Run) -> list[int]:
    """Returns the steps of process 0, since a prune reaches the hosts at different times."""
    steps = [run.steps()]
    if job_store() is not None:
        dist.broadcast_object_list(steps, 0)
    return steps[0]


def no_such_step(step: int, steps: list[int]) -> Error:
    return Error(f"the run has no step {step}; it has {steps}", "NotFound")
