"""Trains a small GPT with FSDP, saves in the background, and resumes wherever it was stopped.

    torchrun --nproc-per-node 2 examples/train_torch.py runs/torch

It needs PyTorch and torchdata. Stop it with SIGTERM or SIGKILL and start it again: it goes on with
the same losses, bit for bit, as a job that was never stopped.
"""

import argparse
import os
import signal
from pydoc_data.topics import topics
from typing import Any

import shardpoint
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

CONTEXT, WIDTH, BATCH = 32, 64, 8
# The start of Python's own manual, as rows of bytes. An epoch on two processes has 25 steps.
TEXT = torch.tensor(list("".join(topics.values()).encode()), dtype=torch.long)
ROWS = TEXT[: 400 * (CONTEXT + 1)].view(-1, CONTEXT + 1)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.head.weight = self.tokens.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(self.norm(hidden))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--per-host", action="store_true", help="each host has its own directory")
    parser.add_argument("--mirror", help="a bucket or a directory that all hosts share")
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")

    torch.manual_seed(0)
    model = GPT().to(device)
    for module in [*model.blocks, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    data = TensorDataset(ROWS)
    sampler = StatefulDistributedSampler(data)
    loader = StatefulDataLoader(data, BATCH, sampler=sampler, num_workers=2)
    # Each process draws its own dropout.
    torch.manual_seed(1 + dist.get_rank())
    random = torch.cuda.default_generators[device.index] if has_gpu else torch.default_generator

    state: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "loader": loader,
        "random": random,
        "epoch": 0,
        "step": 0,
    }
    with shardpoint.Run(
        arguments.directory,
        per_host=arguments.per_host,
        mirror=arguments.mirror,
        keep_last=3,
        save_every_steps=10,
        save_on_signal=signal.SIGTERM,
    ) as run:
        if run.steps():
            # The objects are loaded in place. Each process gets its own loader and random state.
            state = run.restore(like=state)
            print(f"process {dist.get_rank()} resumes after step {state['step']}", flush=True)

        while state["step"] < arguments.steps and not run.is_preempted():
            sampler.set_epoch(state["epoch"])
            for (batch,) in loader:
                batch = batch.to(device)
                logits = model(batch[:, :-1]).transpose(1, 2)
                loss = nn.functional.cross_entropy(logits, batch[:, 1:])
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                schedule.step()
                step = state["step"] = state["step"] + 1
                print(f"process {dist.get_rank()}, step {step}: loss {loss.item()}", flush=True)

                if run.should_save(step) or step == arguments.steps:
                    run.save(step, state, metrics={"loss": loss})
                if run.is_preempted() or step == arguments.steps:
                    break
            else:
                state["epoch"] += 1
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
