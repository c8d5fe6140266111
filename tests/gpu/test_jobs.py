"""Whole jobs on NCCL, with and without a training framework, resume on the same bits."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, Job, free_port

ALONE = ["trainer fp16", "trainer lora", "accelerate", "lightning"]
IN_PAIRS = [
    *["ddp overlap", "zero overlap", "fsdp1 overlap", "fsdp2 overlap", "fsdp2 dcp"],
    *["fsdp1 offload", "fsdp2 offload overlap"],
    *["trainer fsdp1", "trainer fsdp2", "trainer fsdp2 lora"],
    *["accelerate fsdp1", "accelerate fsdp2"],
    *["lightning fsdp1", "lightning fsdp2", "lightning fsdp1 stock"],
]


def launch(count, log, *arguments):
    """Starts processes that all use the first GPU. NCCL allows that only to different hosts."""
    commands = [[sys.executable, *arguments]]
    if count > 1:
        shared = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", f"WORLD_SIZE={count}"]
        shared += ["LOCAL_RANK=0", "LOCAL_WORLD_SIZE=1", "NCCL_SOCKET_IFNAME=lo", "NCCL_NET=Socket"]
        own = ["RANK", "NODE_RANK", "NCCL_HOSTID"]
        commands = [
            ["env", *shared, *(f"{name}={rank}" for name in own), *commands[0]]
            for rank in range(count)
        ]
    return Job(commands, log, CUDA_VISIBLE_DEVICES="0").finish()


@pytest.mark.parametrize("way", ALONE + IN_PAIRS)
def test_a_job_resumes_on_the_same_bits(tmp_path, way):
    count = 1 if way in ALONE else 2
    for phase in "whole", "resumed":
        launch(count, tmp_path / "log", Path(__file__).with_name("jobs.py"), way, tmp_path, phase)
    for rank in range(count):
        whole = torch.load(tmp_path / f"whole-{rank}.pt", weights_only=False)
        resumed = torch.load(tmp_path / f"resumed-{rank}.pt", weights_only=False)
        assert not [at for at, (a, b) in enumerate(zip(whole, resumed, strict=True)) if a != b]


def test_the_example_resumes_on_the_same_losses(tmp_path):
    def losses():
        log = launch(2, tmp_path / "log", ROOT / "examples/train_torch.py", tmp_path, "--steps=30")
        return set(re.findall(r"process \d, step (?:2[1-9]|30): loss \d\.\d+", log))

    whole = losses()
    (tmp_path / "30").rename(tmp_path / "aside")
    assert len(whole) == 20 and losses() == whole
