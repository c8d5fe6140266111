"""Trains with Accelerate's `Accelerator`, with ours and with the stock one."""

import random
from pathlib import Path

import accelerate
import pytest
import shardpoint
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from launched import (
    at_save,
    fail_save,
    host_folder,
    lose_host,
    main,
    names,
    run,
    run_and_kill,
    whole,
)
from shardpoint.accelerate import Accelerator, _callers
from support import assert_same, fails

STOCK = accelerate.Accelerator


class Progress:
    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Job:
    def __init__(self, project=None, kind=Accelerator, **arguments):
        self.accelerator = accelerator = kind(
            **arguments,
            cpu=True,
            project_config=ProjectConfiguration(project, None, bool(project), total_limit=1),
            dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True),
        )
        set_seed(0)
        layers = [torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)]
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=2)
        prepared = accelerator.prepare(model, optimizer, scheduler, loader)
        self.model, self.optimizer, self.scheduler, self.loader = prepared
        self.progress = Progress()
        accelerator.register_for_checkpointing(self.progress)
        set_seed(accelerator.process_index)

    def train(self, steps, folder=None):
        # Making an iterator draws a seed, which a job that was never stopped does not do here.
        with torch.random.fork_rng():
            batches = iter(self.loader)
            batch = next(batches)
        while len(self.progress.losses) < steps:
            loss = (self.model(batch) - random.random()).square().mean()
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.progress.losses.append(self.accelerator.reduce(loss, "mean").item())
            if len(self.progress.losses) % 2 == 0:
                self.accelerator.save_state(folder)
            batch = next(batches)

    def state(self):
        model = self.accelerator.unwrap_model(self.model)
        moments = [dict(sorted(own.items())) for own in self.optimizer.state.values()]
        return whole([model.state_dict(), moments, self.progress.losses])


def train(project, steps=8, resumes=False, kind=Accelerator):
    job = Job(project, kind)
    if resumes:
        job.accelerator.load_state()
    job.train(steps)
    return job.state()


def a_killed_job_ends_on_the_same_bits():
    for count in 1, 2:
        wanted = run(count, train, f"{count} stock", kind=STOCK)
        run_and_kill(count, "checkpoint_2", train, str(count))
        assert names(f"{count}/checkpoints") == ["checkpoint_1", "checkpoint_2"]
        assert_same(run(count, train, str(count), resumes=True), wanted)
        assert names(f"{count}/checkpoints") == ["checkpoint_3"]
        assert names(f"{count}/checkpoints/checkpoint_3") == ["shardpoint"]
    assert_same(run(1, train, "2", resumes=True)[0], wanted[0])
    assert_same(run(3, train, "2", resumes=True)[2], wanted[0])


def it_resumes_from_the_stock_class_and_goes_back():
    wanted = run(1, train, "whole", kind=STOCK)
    run(1, train, "run", steps=4, kind=STOCK)
    # The stock class was killed during its next save.
    Path("run/checkpoints/checkpoint_2").mkdir()
    Path("run/checkpoints/checkpoint_2/model.safetensors").touch()
    assert_same(run(1, train, "run", resumes=True), wanted)
    assert names("run/checkpoints") == ["checkpoint_3"]

    def there_and_back():
        job = Job()
        job.accelerator.load_state("whole/checkpoints/checkpoint_3")
        job.accelerator.save_state("whole/checkpoints/checkpoint_3")
        job.accelerator.wait_for_checkpoint()
        assert names("whole/checkpoints/checkpoint_3") == ["shardpoint"]
        STOCK.save_state(job.accelerator, "back")
        stock = Job(kind=STOCK)
        stock.accelerator.load_state("back")
        return stock.state()

    assert_same(run(1, there_and_back), wanted)


def hooks_files_stay_with_their_checkpoint_when_it_is_overwritten():
    def with_hooks(steps, resumes=False):
        job = Job()

        def save(models, weights, folder):
            if job.accelerator.is_main_process:
                torch.save(weights[0], Path(folder, "own.pt"))
            weights.clear()

        def load(models, folder):
            models.pop().load_state_dict(torch.load(Path(folder, "own.pt")))

        job.accelerator.register_save_state_pre_hook(save)
        job.accelerator.register_load_state_pre_hook(load)
        if resumes:
            job.accelerator.load_state("last")
        job.train(steps, "last")
        return job.state()

    wanted = run(2, train, "whole")
    run(2, with_hooks, 4)
    run_and_kill(2, "last", with_hooks, 8, resumes=True)
    assert_same(run(2, with_hooks, 8, resumes=True), wanted)
    assert names("last") == ["own.pt", "shardpoint"]


def a_scripts_own_file_is_never_newer_than_the_state():
    def job():
        own = Job()
        for step in 2, 4:
            own.train(step, "last")
            Path("last/step").write_text(str(step))
            if step == 2:
                own.accelerator.wait_for_checkpoint()
                at_save("last", lambda: None)
        assert len(shardpoint.restore("last/shardpoint")["custom"]["losses"]) == 4

    run(1, job)


def the_main_process_may_save_by_itself():
    def job():
        _callers.PATIENCE_SECONDS = 0.2
        own = Job("run")
        if not own.accelerator.is_main_process:
            own.accelerator.save_state = lambda _: None
        own.train(4)
        wanted = own.state()
        own.progress.losses = []
        own.accelerator.wait_for_everyone()
        own.accelerator.load_state()
        assert_same(own.state(), wanted)
        return wanted

    wanted = run(2, job)
    assert_same(run(2, train, "run", steps=4, resumes=True), wanted)
    run(2, train, "run", resumes=True)
    assert names("run/checkpoints") == ["checkpoint_3"]


def mistakes_and_failures_are_raised():
    def job():
        first = Job()
        first.train(2, "good")
        fail_save("bad")
        first.accelerator.save_state("bad")
        with fails("Work", "the disk has gone"):
            first.accelerator.save_state("next")
        with fails("Damaged", "bad", "cut short"):
            first.accelerator.load_state("bad")
        first.progress.losses.append(object())
        with fails("InvalidInput", "custom/losses/2", "nothing is pickled"):
            first.accelerator.save_state("next")
        first.accelerator.register_for_checkpointing(Progress())
        with fails("Mismatch", "1 registered objects"):
            first.accelerator.load_state("good")

        # A script that only evaluates prepares nothing but the model.
        other = Accelerator(cpu=True)
        other.register_for_checkpointing(Progress())
        model = other.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8)))
        with fails("Mismatch", "model/2.weight"):
            other.load_state("good")
        other.load_state("good", strict=False)
        assert torch.equal(model[0].weight, first.model[0].weight)

        numbered = Job("run")
        numbered.train(2)
        numbered.accelerator.project_configuration.iteration = 0
        with pytest.raises(ValueError, match="already exists"):
            numbered.accelerator.save_state()

    run(1, job)


def a_job_with_a_disk_on_each_host_outlives_one():
    def job(hosts, steps):
        own = Job(host_folder(hosts), checkpoint_options={"per_host": True})
        accelerator = own.accelerator
        found = []

        def write(models, weights, folder):
            Path(folder, "notes").mkdir()
            Path(folder, f"notes/{accelerator.process_index}.txt").write_text(Path(folder).name)
            Path(folder, "empty").touch()
            Path(folder, "same name").write_text(str(accelerator.process_index) * (2 << 20))

        def read(models, folder):
            files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            found.extend(path.read_text()[:12] for path in files)

        accelerator.register_save_state_pre_hook(write)
        accelerator.register_load_state_pre_hook(read)
        if accelerator.checkpoint_run.steps():
            accelerator.load_state()
            assert found == ["", "checkpoint_1", "checkpoint_1", "0" * 12]
        own.train(steps)
        with fails("NotFound", "no step 99"):
            accelerator.load_state(f"{host_folder(hosts)}/checkpoints/checkpoint_99")
        accelerator.checkpoint_run.wait()
        assert accelerator.checkpoint_run.steps() == [steps // 2 - 1]
        return own.state()

    wanted = run(2, train, "stock", kind=STOCK)
    run(2, job, "ab", 4)
    lose_host("a")
    assert_same(run(2, job, "cb", 8), wanted)

    def refused():
        with fails("InvalidInput", "automatic_checkpoint_naming"):
            Job(checkpoint_options={"per_host": True})
        with fails("Misuse", "per_host=True"):
            Job("host-b").accelerator.load_state()
        beside_folders = Job("stock", checkpoint_options={"per_host": True}).accelerator
        with fails("Occupied", "passed over", "load_state"):
            beside_folders.save_state()
        beside_folders.load_state()
        assert beside_folders.save_state().name == "checkpoint_4"
        beside_folders.wait_for_checkpoint()

    def only_the_main_process_saves():
        _callers.LONG_PATIENCE_SECONDS = 0.2
        own = Job(host_folder("xy"), checkpoint_options={"per_host": True}).accelerator
        if own.is_main_process:
            with fails("Misuse", "every process must call"):
                own.save_state()

    run(1, refused)
    run(2, only_the_main_process_saves)


if __name__ == "__main__":
    main(
        a_killed_job_ends_on_the_same_bits,
        it_resumes_from_the_stock_class_and_goes_back,
        hooks_files_stay_with_their_checkpoint_when_it_is_overwritten,
        a_scripts_own_file_is_never_newer_than_the_state,
        the_main_process_may_save_by_itself,
        mistakes_and_failures_are_raised,
        a_job_with_a_disk_on_each_host_outlives_one,
    )
