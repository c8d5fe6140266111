"""Trains for six steps in one of several ways, and writes the state that it ends with.

jobs.py WAY DIRECTORY whole      saves after steps 3 and 6
jobs.py WAY DIRECTORY resumed    begins with other weights and seeds, and restores step 3
"""

import os
import sys

import shardpoint
import torch
import torch.distributed as dist
from on_gpu import GPU, bits
from torch.distributed import fsdp

WAY, DIRECTORY, PHASE = sys.argv[1:]
RESUMES = PHASE == "resumed"
RANK = int(os.environ.get("RANK", 0))
COUNT = int(os.environ.get("WORLD_SIZE", 1))
ROWS = torch.arange(24 * 512.0).reshape(24, 512).sin()


def network(dropout=0.1):
    torch.manual_seed(RESUMES)
    layers = [torch.nn.Linear(512, 1024), torch.nn.Dropout(dropout), torch.nn.Linear(1024, 511)]
    return torch.nn.Sequential(*layers)


def batch(step):
    return ROWS[(COUNT * step + RANK) * 2 :][:2].to(GPU)


def plain():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("cpu:gloo,cuda:nccl" if "offload" in WAY else "nccl")
    model = network().to(GPU)
    if "fsdp2" in WAY:
        settings = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16)}
        if "offload" in WAY:
            settings["offload_policy"] = fsdp.CPUOffloadPolicy()
        for module in model[0], model:
            fsdp.fully_shard(module, **settings)
    elif "fsdp1" in WAY:
        offload = fsdp.CPUOffload("offload" in WAY)
        model = fsdp.FullyShardedDataParallel(model, cpu_offload=offload, device_id=0)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if "zero" in WAY:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(10 * RESUMES + RANK)
    random = torch.cuda.default_generators[torch.cuda.current_device()]
    tree = {"model": model, "optimizer": optimizer, "random": random}
    if "dcp" in WAY:
        import shardpoint.dcp as dcp

        if RESUMES:
            dcp.load(tree, checkpoint_id="3")
    with shardpoint.Run("run") as run:
        if RESUMES and "dcp" not in WAY:
            run.restore(like=tree, step=3)
        for step in range(3 * RESUMES, 6):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            optimizer.step()
            if step % 3 == 2 and not RESUMES and "dcp" in WAY:
                future = dcp.async_save(tree, checkpoint_id=str(step + 1))
            elif step % 3 == 2 and not RESUMES:
                run.save(step + 1, tree, overlap="overlap" in WAY)
    if "dcp" in WAY and not RESUMES:
        future.result()
    return model, getattr(optimizer, "optim", optimizer)


def with_trainer():
    import peft
    import transformers
    from shardpoint.transformers import Trainer

    settings = {"fp16": True} if "fp16" in WAY else {"bf16": True}
    if "fsdp" in WAY:
        settings |= {"fsdp": True, "fsdp_config": {"version": 2 if "fsdp2" in WAY else 1}}
    args = transformers.TrainingArguments(
        PHASE, per_device_train_batch_size=2, max_steps=6, save_steps=3, data_seed=0, **settings
    )
    # An adapter's checkpoint leaves the base model out.
    torch.manual_seed(RESUMES and "lora" not in WAY)
    config = transformers.GPT2Config(vocab_size=999, n_positions=8, n_embd=512, n_layer=2, n_head=8)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if "lora" in WAY:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"]))
    rows = torch.arange(24 * 8).reshape(24, 8)
    trainer = Trainer(model, args, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
    torch.manual_seed(10 * RESUMES + RANK)
    trainer.train("whole/checkpoint-3" if RESUMES else None)
    if not RANK and "lora" not in WAY:
        load = transformers.AutoModelForCausalLM.from_pretrained
        _, report = load(f"{PHASE}/checkpoint-6", output_loading_info=True)
        assert not any(report.values()), report
    return trainer.model, trainer.optimizer


def with_accelerate():
    from accelerate import FullyShardedDataParallelPlugin
    from shardpoint.accelerate import Accelerator

    plugin = None
    if "fsdp" in WAY:
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2 if "fsdp2" in WAY else 1)
    accelerator = Accelerator(mixed_precision="fp16", fsdp_plugin=plugin)
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    torch.manual_seed(10 * RESUMES + RANK)
    if RESUMES:
        accelerator.load_state("3")
    for step in range(3 * RESUMES, 6):
        optimizer.zero_grad()
        accelerator.backward(model(batch(step)).square().mean())
        optimizer.step()
        if step % 3 == 2 and not RESUMES:
            accelerator.save_state(str(step + 1))
    accelerator.wait_for_checkpoint()
    return model, optimizer


def with_lightning():
    import lightning
    import shardpoint.lightning as ours
    from lightning.pytorch import strategies as stock
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            # Lightning saves no random state.
            self.layers = network(dropout=0)

        def configure_model(self):
            if "fsdp2" in WAY:
                fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.trainer.model.parameters())

        def training_step(self, _, number):
            return self.layers(batch(number)).square().mean()

        def on_train_end(self):
            write_result(self.trainer.model, self.trainer.optimizers[0])

    classes = stock if "stock" in WAY and not RESUMES else ours
    if "fsdp1" in WAY:
        settings = {"strategy": classes.FSDPStrategy()}
    elif "fsdp2" in WAY:
        strategy = classes.ModelParallelStrategy(data_parallel_size=COUNT, tensor_parallel_size=1)
        settings = {"strategy": strategy}
    else:
        settings = {"plugins": [ours.CheckpointIO()], "precision": "16-mixed"}
    trainer = lightning.Trainer(
        accelerator=GPU,
        devices=1,
        num_nodes=COUNT,
        max_epochs=2,
        callbacks=[ModelCheckpoint(PHASE, save_top_k=-1)],
        logger=False,
        use_distributed_sampler=False,
        **settings,
    )
    loader = torch.utils.data.DataLoader(range(3))
    trainer.fit(Model(), loader, ckpt_path="whole/epoch=0-step=3.ckpt" if RESUMES else None)


def write_result(model, optimizer):
    """Writes this process's own part of the state, without the help of Shardpoint."""
    parameters = [own for group in optimizer.param_groups for own in group["params"]]
    states = [optimizer.state[own] for own in parameters if own.numel()]
    tensors = [*model.parameters(), *(state[key] for state in states for key in sorted(state))]
    assert any(states)
    local = [getattr(own, "_local_tensor", own) for own in tensors]
    torch.save([bits(own) for own in local], f"{PHASE}-{RANK}.pt")


if __name__ == "__main__":
    os.chdir(DIRECTORY)
    ways = {"trainer": with_trainer, "accelerate": with_accelerate, "lightning": with_lightning}
    if result := ways.get(WAY.split()[0], plain)():
        write_result(*result)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
