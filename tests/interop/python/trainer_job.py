"""Trains with the `Trainer` of transformers, with ours and with the stock one."""

import json
import os
from pathlib import Path

import peft
import pytest
import shardpoint
import torch
import transformers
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
from shardpoint.transformers import Trainer, TrainerMixin
from support import assert_same, fails
from transformers import AutoModelForCausalLM, GPT2Config, MixtralConfig

STOCK = transformers.Trainer
GPT2 = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
MIXTRAL = MixtralConfig(
    vocab_size=50, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_local_experts=2
)


def make(output, kind=Trainer, config=GPT2, adapt=None, callbacks=None, options=None, **settings):
    transformers.set_seed(0)
    rows = torch.randint(50, (20, 8))
    data = [{"input_ids": row, "labels": row} for row in rows]
    model = AutoModelForCausalLM.from_config(config)
    usual = {"max_steps": 8, "save_steps": 2, "save_total_limit": 1, "learning_rate": 0.01}
    args = transformers.TrainingArguments(
        output,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        **usual | settings,
    )
    model = adapt(model) if adapt else model
    given = {"callbacks": callbacks} | ({"checkpoint_options": options} if options else {})
    trainer = kind(model, args, train_dataset=data, eval_dataset=data[:4], **given)
    # Each process has other dropout masks.
    torch.manual_seed(args.process_index)
    return trainer


def state_of(trainer):
    states = trainer.optimizer.state_dict()["state"].values()
    moments = [dict(sorted(own.items())) for own in states]
    return whole([trainer.model.state_dict(), moments, trainer.lr_scheduler.get_last_lr()])


def train(output, resume=None, **settings):
    trainer = make(output, **settings)
    trainer.train(resume)
    return state_of(trainer)


def loaded(resume, **settings):
    """Returns the state with which training begins."""
    states = []

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            states.append(state_of(trainer))

    trainer = make("loaded", callbacks=[Look()], save_strategy="no", **settings)
    trainer.train(resume)
    return states[0]


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], lora_dropout=0.1))


def a_killed_job_ends_on_the_same_bits():
    for count, settings in [(1, {}), (2, {}), (1, {"adapt": lora}), (1, {"config": MIXTRAL})]:
        name = f"{count}-{'-'.join(settings)}"
        wanted = run(count, train, f"{name} stock", kind=STOCK, save_strategy="no", **settings)
        run_and_kill(count, "checkpoint-6/", train, name, **settings)
        assert names(name) == [".shardpoint-unfinished", "checkpoint-4"]
        assert_same(run(count, train, name, resume=True, **settings), wanted)
        assert names(name) == ["checkpoint-8"]
        files = [path.name for path in Path(name).rglob("*")]
        assert not [own for own in files if own.endswith((".bin", ".pt", ".pth"))]
        if "adapt" in settings:
            assert "adapter_model.safetensors" in files
        else:
            assert_same(run(1, pretrained, f"{name}/checkpoint-8")[0], wanted[0][0])


def pretrained(folder):
    return whole(AutoModelForCausalLM.from_pretrained(folder).state_dict())


def it_resumes_from_the_stock_class_and_on_another_number_of_processes():
    wanted = run(2, train, "run", kind=STOCK, save_total_limit=None)
    # The stock class was killed before it had written its last file.
    Path("run/checkpoint-8/trainer_state.json").unlink()
    Path("run/checkpoint-6/trainer_state.json").write_text('{"epoch"')
    assert_same(run(2, train, "run", resume=True, save_total_limit=None), wanted)
    assert "optimizer.pt" not in names("run/checkpoint-6")
    assert_same(run(1, loaded, "run/checkpoint-8")[0], wanted[0])

    def refused():
        Path("run/checkpoint-2/trainer_state.json").unlink()
        with fails("Damaged", "checkpoint-2", "cut short"):
            train("other", resume="run/checkpoint-2")
        with pytest.raises(ValueError, match="No valid checkpoint"):
            train("empty", resume=True)

    run(1, refused)


def the_best_model_is_kept_and_loaded():
    def best(kind):
        by_step = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        # The highest loss is the first, so the best is not the last.
        best = {"metric_for_best_model": "loss", "greater_is_better": True}
        trainer = make(kind.__module__, kind, save_total_limit=2, **by_step, **best)
        trainer.train()
        state = json.loads(Path(kind.__module__, "checkpoint-8/trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == f"{kind.__module__}/checkpoint-2"
        assert names(kind.__module__) == ["checkpoint-2", "checkpoint-8"]
        return whole(trainer.model.state_dict())

    assert_same(run(2, best, Trainer), run(2, best, STOCK))


def training_goes_on_during_a_save_and_hears_of_its_failure():
    def job():
        trainer = make("run", save_steps=4)
        at_save("checkpoint-4/", lambda: wait_until(lambda: trainer.state.global_step == 8))
        trainer.train()
        assert names("run") == ["checkpoint-8"]
        fail_save("checkpoint-4/")
        with fails("Work", "the disk has gone"):
            train("failing")
        assert "checkpoint-2" in names("failing") and "checkpoint-4" not in names("failing")

    run(1, job)


def subclasses_and_callbacks_keep_their_files():
    class Notes(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (folder / "notes").write_text(str((folder / "model.safetensors").is_file()))

    class WithAHead(STOCK):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            Path(output_dir, "head").touch()

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir(exist_ok=True)
            (folder / "model_ema.pt").touch()

    class Mixed(TrainerMixin, WithAHead):
        pass

    class Checking(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            assert "model.safetensors" in names(output_dir)

    def named(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"]), "mine")

    def job():
        wanted = train("notes", callbacks=[Notes()], save_strategy="epoch")
        assert names("notes") == ["checkpoint-8"]
        assert Path("notes/checkpoint-8/notes").read_text() == "True"
        train("mixed", kind=Mixed, save_total_limit=None)
        assert {"head", "model_ema.pt", "shardpoint"} < set(names("mixed/checkpoint-4"))
        train("checking", kind=Checking)
        adapted = train("named", kind=STOCK, adapt=named, save_total_limit=None)
        assert_same(train("named", resume="named/checkpoint-4", adapt=named), adapted)
        assert "mine" in names("named/checkpoint-8")
        assert_same(train("mixed", resume="mixed/checkpoint-4", kind=Mixed), wanted)
        train("only", save_only_model=True)
        assert_same(pretrained("only/checkpoint-8"), wanted[0])

        with fails("InvalidInput", "must come before"):
            type("Late", (WithAHead, TrainerMixin), {})
        del STOCK._save_scaler
        with fails("Unsupported", "lacks _save_scaler", "transformers 5.27"):
            make("new")

    run(1, job)


def the_scaler_resumes_and_the_hub_gets_whole_folders():
    def job():
        def scaled(output, scale):
            trainer = make(output, max_steps=4, save_total_limit=None)
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale, growth_interval=99)
            return trainer

        first = scaled("run", 8.0)
        pushed = []
        first.args.push_to_hub = True
        STOCK._push_from_checkpoint = lambda _, folder: pushed.append(names(folder))
        first.train()
        assert len(pushed) == 2 and all("model.safetensors" in own for own in pushed)
        second = scaled("other", 2.0)
        second.train("run/checkpoint-2")
        assert second.accelerator.scaler.get_scale() == 8.0
        assert_same(state_of(second), state_of(first))

    run(1, job)


def a_sharded_model_resumes_on_another_number_of_processes():
    def sharded(output, resume=None):
        """Accelerate shards nothing on a processor, so it gets a sharded model to leave alone."""
        trainer = make(output, config=MIXTRAL, max_grad_norm=0, max_steps=4)
        torch.distributed.fsdp.fully_shard(trainer.model)
        trainer.accelerator.prepare_model = lambda model, **_: model
        trainer.train(resume)
        return state_of(trainer)

    wanted = run(2, sharded, "run")[0]
    assert_same(run(1, pretrained, "run/checkpoint-4")[0], wanted[0])
    assert_same(run(1, loaded, "run/checkpoint-4", config=MIXTRAL, max_steps=4)[0], wanted)
    with shardpoint.open("run/checkpoint-4/shardpoint") as saved:
        assert "optimizer/state/model/lm_head.weight/exp_avg" in saved


def a_job_with_a_disk_on_each_host_outlives_one():
    class StopsAtSix(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 6

    def job(hosts, name, resume=None, **settings):
        options = {"per_host": True, "mirror": f"mirror-{name}"}
        trainer = make(f"{host_folder(hosts)}/{name}", options=options, **settings)
        if resume:
            with fails("Occupied", "step 6", "resume_from_checkpoint=True"):
                trainer.train()
        trainer.train(resume)
        assert names(trainer.args.output_dir) == ["shardpoint"]
        return state_of(trainer), trainer.checkpoint_run.steps()

    # The highest loss is the first, so the best is not the last.
    best = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    for name, settings, kept in ("best", best, [2, 8]), ("lora", {"adapt": lora}, [8]):
        wanted = run(2, train, f"{name} stock", kind=STOCK, **settings)
        run(2, job, "ab", name, callbacks=[StopsAtSix()], **settings)
        lose_host("a")
        assert_same(run(2, job, "cb", name, True, **settings), [(own, kept) for own in wanted])
    assert "files/adapter_model.safetensors" in dict(shardpoint.open("mirror-lora/8"))

    def beside_old_folders():
        # Another experiment has left a folder with the number of this job's best step.
        train("old", max_steps=2, learning_rate=0.1)
        settings = {"options": {"per_host": True}, **best}
        with fails("Occupied", "checkpoint-2", "resume_from_checkpoint=True"):
            train("old", **settings)
        train("start", save_steps=1, save_total_limit=None)
        wanted = train("clean", "start/checkpoint-1", **settings)
        assert_same(train("old", "start/checkpoint-1", **settings), wanted)

        with fails("Misuse", "per_host=True"):
            train("clean")
        with fails("InvalidInput", "evaluated before it is saved"):
            late = {"eval_strategy": "epoch", "load_best_model_at_end": False}
            train("refused", **settings | late)
        with fails("Unsupported", "save_on_each_node", "per_host"):
            make("refused", save_on_each_node=True)
        with fails("InvalidInput", "`mirror`", "per_host"):
            make("refused", options={"mirror": "mirror"})

    run(1, beside_old_folders)


if __name__ == "__main__":
    main(
        a_killed_job_ends_on_the_same_bits,
        it_resumes_from_the_stock_class_and_on_another_number_of_processes,
        the_best_model_is_kept_and_loaded,
        training_goes_on_during_a_save_and_hears_of_its_failure,
        subclasses_and_callbacks_keep_their_files,
        the_scaler_resumes_and_the_hub_gets_whole_folders,
        a_sharded_model_resumes_on_another_number_of_processes,
        a_job_with_a_disk_on_each_host_outlives_one,
    )
