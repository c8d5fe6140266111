"""Trains a small GPT with FSDP, saves in the background, and resumes wherever it was killed.

    torchrun --nproc-per-node 2 examples/train_torch.py runs/torch

Start it again to resume, on any number of processes. On the same number, it ends on the same bits
as a job that was never stopped.
"""

import argparse
import os
import signal
from pydoc_data.topics import topics

import shardpoint
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

CONTEXT, WIDTH, BATCH = 32, 64, 8
# Python's own manual, as bytes.
TEXT = torch.tensor(list("".join(topics.values()).encode()), dtype=torch.long)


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
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    generator = torch.cuda if has_gpu else torch.random

    torch.manual_seed(0)
    model = GPT().to(device)
    for module in [*model.blocks, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    # Each process draws its own batches and dropout.
    torch.manual_seed(1 + dist.get_rank())

    def state(step: int) -> dict[str, object]:
        random = shardpoint.PerProcess(generator.get_rng_state())
        return dict(step=step, model=model, optimizer=optimizer, schedule=schedule, random=random)

    with shardpoint.Run(
        arguments.directory, keep_last=3, save_every_steps=10, save_on_signal=signal.SIGTERM
    ) as run:
        done = 0
        if run.steps():
            # The model, the optimizer and the schedule are loaded in place.
            restored = run.restore(like=state(0))
            done = restored["step"]
            # A job of another size keeps its fresh seeds.
            if restored["random"].is_own:
                generator.set_rng_state(restored["random"].value)
            print(f"process {dist.get_rank()} resumes after step {done}", flush=True)

        for step in range(done + 1, arguments.steps + 1):
            starts = torch.randint(len(TEXT) - CONTEXT, (BATCH,), device=device).cpu()
            batch = TEXT[starts[:, None] + torch.arange(CONTEXT + 1)].to(device)
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()

            if run.should_save(step) or step == arguments.steps:
                run.save(step, state(step), metrics={"loss": loss})
                if dist.get_rank() == 0:
                    print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if run.is_preempted():
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
