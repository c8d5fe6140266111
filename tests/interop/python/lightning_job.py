"""Trains with Lightning, with our plug-in and strategies and with the stock ones."""

import os
import signal
from pathlib import Path

import lightning
import pytest
import shardpoint
import shardpoint.lightning as ours
import torch
from launched import (
    at_save,
    fail_save,
    host_folder,
    lose_host,
    main,
    names,
    run,
    run_and_kill,
    wait_until,
    whole,
)
from lightning.pytorch import strategies as stock
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from support import assert_same, fails
from torch.distributed.fsdp import fully_shard


class Model(lightning.LightningModule):
    def __init__(self, width=8, extra=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 2))

    def training_step(self, batch, _):
        # The best checkpoint is that of the second epoch.
        self.log("score", float(abs(self.current_epoch - 1)), on_epoch=True, on_step=False)
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.trainer.model.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def on_train_end(self):
        state = {"model": self.trainer.model, "optimizer": self.trainer.optimizers[0]}
        shardpoint.save("result", state, overwrite=True)
        with shardpoint.open("result") as saved:
            self.result = {name: own[...] for name, own in saved.items()}
        assert len(self.result) == 16


class Sharded(Model):
    def configure_model(self):
        if not hasattr(self.layers, "unshard"):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


class WithAHook(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["names"] = sorted(checkpoint["state_dict"])


class ShardedWithAHook(Sharded, WithAHook):
    pass


def settings_for(way, is_stock):
    """Returns the module's class and the trainer's settings for one way to share a model."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    classes = stock if is_stock else ours
    if way == "whole":
        plugins = [] if is_stock else [ours.CheckpointIO()]
        return Model, {"plugins": plugins, "strategy": "ddp" if count > 1 else "auto"}
    if way.startswith("fsdp1"):
        # FSDP1 runs on a processor only if it is told that device, which Lightning does not do.
        torch.distributed.fsdp.FullyShardedDataParallel.__init__ = on_a_processor(
            torch.distributed.fsdp.FullyShardedDataParallel.__init__
        )
        return WithAHook if "hook" in way else Model, {"strategy": classes.FSDPStrategy()}
    strategy = classes.ModelParallelStrategy(data_parallel_size=count, tensor_parallel_size=1)
    return ShardedWithAHook if "hook" in way else Sharded, {"strategy": strategy}


def on_a_processor(wrap):
    return lambda *args, **kwargs: wrap(*args, **kwargs | {"device_id": torch.device("cpu")})


def make(directory, way="whole", is_stock=False, epochs=4, callback=None, **checkpoint):
    kind, settings = settings_for(way, is_stock)
    callback = callback or ModelCheckpoint(directory, **{"save_last": True} | checkpoint)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_epochs=epochs,
        callbacks=[callback],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **settings,
    )
    return trainer, kind


def fit(trainer, model, resume=None):
    # The batches are equal, as Lightning begins the data again when it resumes inside an epoch.
    data = torch.arange(8.0).reshape(2, 4).sin().repeat(2, 1)
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=2), ckpt_path=resume)
    return model.result


def train(directory, resume=None, **settings):
    trainer, kind = make(directory, **settings)
    return fit(trainer, kind(), resume)


def a_killed_job_ends_on_the_same_bits():
    ways = ["whole", "fsdp2", "fsdp2 with a hook", "fsdp1", "fsdp1 with a hook"]
    for count, way in [(1, "whole"), *((2, way) for way in ways)]:
        name = f"{count}-{way}"
        wanted = run(count, train, f"{name} whole", way=way)
        run_and_kill(count, "epoch=2", train, name, way=way)
        assert [own for own in names(name) if own[0] != "."] == ["epoch=1-step=4.ckpt", "last.ckpt"]
        assert_same(run(count, train, name, resume="last", way=way), wanted)
        assert names(name) == ["epoch=3-step=8.ckpt", "last.ckpt"]


def it_resumes_from_the_stock_classes_and_on_another_number_of_processes():
    for way in "whole", "fsdp2":
        wanted = run(2, train, f"{way} whole", way=way, is_stock=True)[0]
        run(2, train, way, way=way, is_stock=True, epochs=2)
        run(2, train, way, resume="last", way=way, epochs=3)
        assert names(way) == ["epoch=2-step=6.ckpt", "last.ckpt"]
        assert Path(way, "last.ckpt/zarr.json").exists()
        # Every process has the same data, so the gradients' mean does not depend on their number.
        for count, other in [(1, way), (1, "whole"), (2, "fsdp2"), (2, "fsdp1")]:
            if (way, other) != ("whole", "fsdp1"):
                got = run(count, train, "other", resume=f"{way}/last.ckpt", way=other)
                assert_same(got[0], wanted)


def the_best_and_the_last_are_kept():
    def job(is_stock, **settings):
        name = f"{is_stock} {settings}"
        trainer, kind = make(name, is_stock=is_stock, **settings)
        model = kind(extra=OmegaConf.create({"optimizer": {"lr": 0.1}}))
        fit(trainer, model)
        best = trainer.checkpoint_callback.best_model_path
        given = {"weights_only": False}
        loaded = ours.load_from_checkpoint(Model, best, **given)
        assert loaded.hparams.extra.optimizer.lr == 0.1
        return [names(name), os.path.basename(best), whole(loaded.state_dict())]

    for settings in [
        {"monitor": "score", "save_top_k": 2},
        {"monitor": "score", "save_top_k": 2, "filename": "best"},
        {"save_last": "link"},
    ]:
        assert_same(run(1, job, False, **settings), run(1, job, True, **settings))


def a_save_replaces_a_link_and_not_what_it_leads_to():
    run(2, train, "run", way="fsdp2", epochs=1, save_last="link", save_top_k=-1)
    run(2, train, "run", resume="last", way="fsdp2", epochs=2, enable_version_counter=False)
    load = ours.CheckpointIO().load_checkpoint
    epochs = run(1, lambda: {name: load(f"run/{name}")["epoch"] for name in names("run")})[0]
    assert epochs["last.ckpt"] == 1 and not os.path.islink("run/last.ckpt")
    assert all(f"epoch={epoch}" in name for name, epoch in epochs.items() if name != "last.ckpt")


def two_callbacks_in_one_directory_each_keep_their_best():
    def job(is_stock):
        trainer, kind = make(str(is_stock), is_stock=is_stock, monitor="score", save_last=False)
        trainer.callbacks.append(ModelCheckpoint(str(is_stock), monitor="score", mode="max"))
        at_save("epoch", lambda: None)
        fit(trainer, kind())
        return names(str(is_stock))

    assert run(1, job, False) == run(1, job, True)


def every_process_finds_the_last_checkpoint_after_training():
    class Looking(Model):
        def on_train_end(self):
            assert self.global_rank or os.path.exists("run/last.ckpt/zarr.json")
            self.result = None

    def job():
        trainer, _ = make("run", epochs=1)
        at_save("last", lambda: None)
        fit(trainer, Looking())
        assert os.path.exists("run/last.ckpt/zarr.json")

    run(2, job)


class Adversarial(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_model(self):
        if self.device_mesh and not hasattr(self.layers, "unshard"):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return [torch.optim.AdamW(own.parameters(), lr=0.1) for own in self.layers]

    def training_step(self, batch, _):
        for optimizer in self.optimizers():
            self.manual_backward(self.layers(batch).square().mean())
            optimizer.step()
            self.zero_grad()

    def on_train_end(self):
        moments = [list(own.state_dict()["state"].values()) for own in self.trainer.optimizers]
        self.result = whole([self.state_dict(), [[s["exp_avg"] for s in own] for own in moments]])


class Data(lightning.LightningDataModule):
    """Each epoch's rows depend on how many epochs it has served."""

    def __init__(self, scale):
        super().__init__()
        self.save_hyperparameters()
        self.served = 0

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(2), collate_fn=self._rows)

    def _rows(self, _):
        self.served += 1
        return torch.full([2, 4], self.served * self.hparams.scale)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


def several_optimizers_and_a_data_module_resume():
    def job(directory, way, epochs):
        trainer, _ = make(directory, way, epochs=epochs)
        model = Adversarial()
        trainer.fit(model, Data(0.5), ckpt_path="last")
        return model.result

    wanted = run(2, job, "whole", "fsdp2", 3)[0]
    run(2, job, "run", "fsdp2", 1)
    run(1, job, "run", "whole", 2)
    assert_same(run(2, job, "run", "fsdp2", 3)[0], wanted)
    assert run(1, lambda: ours.load_from_checkpoint(Data, "run/last.ckpt").served) == [6]


def training_goes_on_during_a_save_and_hears_of_its_failure():
    def job():
        trainer, kind = make("run")
        at_save("epoch=0", lambda: wait_until(lambda: trainer.current_epoch >= 1))
        fit(trainer, kind())
        trainer.save_checkpoint("by hand.ckpt")
        assert Path("by hand.ckpt/zarr.json").exists()

        fail_save("epoch=2")
        with fails("Work", "the disk has gone"):
            train("failing")
        assert names("failing") == ["epoch=1-step=4.ckpt", "last.ckpt"]
        assert ours.CheckpointIO().load_checkpoint("failing/last.ckpt")["epoch"] == 1

        trainer, kind = make("odd")
        with fails("InvalidInput", "hyper_parameters/extra") as caught:
            fit(trainer, kind(extra=torch.nn.ReLU))
        assert "save_hyperparameters(ignore" in caught.value.__notes__[0]
        with pytest.raises(TypeError, match="storage_options"):
            ours.CheckpointIO().save_checkpoint({}, "x.ckpt", storage_options={})

    run(1, job)


def a_job_with_a_disk_on_each_host_outlives_one():
    class Preempts(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2 and trainer.global_rank == 1:
                signal.raise_signal(signal.SIGTERM)

    def job(hosts, way, is_preempted):
        rules = {"save_every_steps": 100, "save_on_signal": signal.SIGTERM, "keep_last": 1}
        directory = f"{host_folder(hosts)}/{way}"
        callback = ours.RunCheckpoint(directory, per_host=True, **rules)
        trainer, kind = make("", way, callback=callback)
        trainer.callbacks += [Preempts()] * is_preempted
        trainer.fit_loop.min_epochs = 4
        result = fit(trainer, kind())
        assert (trainer.global_step < 8) == is_preempted
        assert (trainer.ckpt_path is None) == is_preempted
        assert shardpoint.Run(directory, alone=True).steps() == [trainer.global_step]
        return result

    for way in "whole", "fsdp2":
        wanted = run(2, train, f"{way} stock", way=way, is_stock=True)
        run(2, job, "ab", way, True)
        lose_host("a")
        assert_same(run(2, job, "cb", way, False), wanted)

    def stops_inside_an_epoch():
        for steps in 3, 8:
            trainer, kind = make("", callback=ours.RunCheckpoint("steps", save_every_steps=100))
            trainer.callbacks.append(best := ModelCheckpoint(f"best {steps}"))
            trainer.fit_loop.epoch_loop.max_steps = steps
            result = fit(trainer, kind())
            assert trainer.checkpoint_callback is best
        return result

    assert_same(run(1, stops_inside_an_epoch), run(1, train, "one stock", is_stock=True))


if __name__ == "__main__":
    main(
        a_killed_job_ends_on_the_same_bits,
        it_resumes_from_the_stock_classes_and_on_another_number_of_processes,
        the_best_and_the_last_are_kept,
        a_save_replaces_a_link_and_not_what_it_leads_to,
        two_callbacks_in_one_directory_each_keep_their_best,
        every_process_finds_the_last_checkpoint_after_training,
        several_optimizers_and_a_data_module_resume,
        training_goes_on_during_a_save_and_hears_of_its_failure,
        a_job_with_a_disk_on_each_host_outlives_one,
    )
