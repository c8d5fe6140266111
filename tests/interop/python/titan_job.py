"""Trains with torchtitan's own components, and with our checkpoint manager or the stock one.

Its trainer needs an accelerator, so the loop is ours.
"""

import os
from collections import OrderedDict
from pathlib import Path

import shardpoint
import torch
import torch.distributed as dist
from launched import fail_save, host_folder, lose_host, main, names, run, run_and_kill, whole
from shardpoint.torchtitan import CheckpointManager
from support import assert_same, fails
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components import checkpointer
from torchtitan.components.optim import LRSchedulersContainer, OptimizersContainer
from torchtitan.components.optim.optimizer import AdamW
from torchtitan.config import Function

STOCK = checkpointer.CheckpointManager


class Values:
    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, state):
        self.values = {key: state[key] for key in self.values}


def stage(number):
    torch.manual_seed(number)
    return torch.nn.Sequential(OrderedDict({f"layer{number}": torch.nn.Linear(4, 4)}))


def train(folder, steps=8, kind=CheckpointManager, is_pipeline=False, **settings):
    """Trains four stages, each by itself, and returns the state of those in this process."""
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", WORLD_SIZE="1")
    dist.init_process_group("gloo")
    rank, count = dist.get_rank(), dist.get_world_size()
    parts = [stage(number) for number in (range(rank, 4, count) if is_pipeline else range(4))]
    if not is_pipeline:
        for part in parts:
            fully_shard(part, mesh=init_device_mesh("cpu", (count,)))
    adam = AdamW.Config(pattern=".*", fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=parts)
    schedule = LRSchedulersContainer.Config(warmup_steps=2)
    schedulers = schedule.build(optimizers=optimizers, training_steps=8)
    progress = Values(step=0, tokens=0)
    loader = Values(**{f"dp_rank_{0 if is_pipeline else rank}": 0})
    usual = {"folder": folder, "interval": 2, "keep_latest_k": 2, "last_save_model_only": False}
    manager = kind.Config(**usual | settings).build(
        model_parts=parts,
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={"train_state": progress, "dataloader": loader},
        sd_adapter=None,
        base_folder="",
    )
    manager.load(settings.get("load_step", -1))
    while progress.values["step"] < steps:
        for part in parts:
            for parameter in part.parameters():
                parameter.grad = parameter.detach() * 2
        manager.maybe_wait_for_staging()
        optimizers.step()
        schedulers.step()
        optimizers.zero_grad()
        progress.values["step"] += 1
        progress.values["tokens"] += rank
        loader.values = {key: own + 1 for key, own in loader.values.items()}
        manager.save(progress.values["step"], last_step=progress.values["step"] == 8)
    manager.close()
    weights = {key: own for part in parts for key, own in part.state_dict().items()}
    state = weights | optimizers.state_dict() | {"rows": sum(loader.values.values())}
    return whole(dict(sorted(state.items())))


def together(results):
    return dict(sorted({key: own for result in results for key, own in result.items()}.items()))


def a_killed_job_ends_on_the_same_bits():
    for count, is_pipeline in (1, False), (2, False), (2, True):
        name = f"{count} {is_pipeline}"
        wanted = run(count, train, f"{name} stock", kind=STOCK, is_pipeline=is_pipeline)
        run_and_kill(count, "step-6", train, name, is_pipeline=is_pipeline)
        assert names(name)[1:] == ["step-2", "step-4"]
        assert_same(run(count, train, name, is_pipeline=is_pipeline), wanted)
        assert names(name) == ["step-6", "step-8"]


def it_resumes_from_the_stock_class_and_on_other_stages():
    wanted = run(1, train, "whole", kind=STOCK)[0]
    run(2, train, "run", steps=2, kind=STOCK, is_pipeline=True)
    # The stock class was killed during its next save.
    Path("run/step-3").mkdir()
    Path("run/step-3/__0_0.distcp").touch()
    run(2, train, "run", steps=4, is_pipeline=True, async_mode="disabled")
    run(3, train, "run", steps=6, is_pipeline=True)
    assert names("run") == ["step-4", "step-6"]
    assert_same(together(run(1, train, "run", last_save_model_only=True)), wanted)
    exported = shardpoint.restore("run/step-8", framework="numpy")
    assert len(exported) == 8
    assert_same(exported["layer3.weight"], wanted["layer3.weight"])


def a_failure_reaches_the_job():
    def job():
        fail_save("step-6")
        with fails("Work", "the disk has gone"):
            train("run")
        assert names("run") == ["step-2", "step-4"]

    run(1, job)


def a_job_with_a_disk_on_each_host_outlives_one():
    def job(hosts, **settings):
        exempt = Function.Config(fn=lambda step: step == 2)
        settings |= {"per_host": True, "mirror": "mirror", "purge_exempt": exempt}
        return train(host_folder(hosts), **settings)

    wanted = run(1, train, "stock", kind=STOCK)[0]
    run(2, job, "ab", steps=4, is_pipeline=True)
    lose_host("a")
    assert_same(together(run(3, job, "cbd", is_pipeline=True)), wanted)
    assert shardpoint.Run("mirror").steps() == [2, 6, 8]

    def refused(kind, text, **settings):
        with fails(kind, text):
            train("alone", **settings)

    run(1, train, "alone", per_host=True)
    run(1, refused, "Misuse", "per_host=True")
    run(1, refused, "NotFound", "no step 4", per_host=True, load_step=4)
    run(1, refused, "Occupied", "`rewind`", per_host=True, load_step=6)
    assert_same(run(1, train, "alone", per_host=True, load_step=6, rewind=True)[0], wanted)


if __name__ == "__main__":
    main(
        a_killed_job_ends_on_the_same_bits,
        it_resumes_from_the_stock_class_and_on_other_stages,
        a_failure_reaches_the_job,
        a_job_with_a_disk_on_each_host_outlives_one,
    )
