"""Trains with FSDP2 on three hosts, loses one with its disk, and resumes from the other two.

    python examples/lose_a_host.py runs/hosts

Each "host" here is a process of `train_torch.py` with a directory of its own, so that it runs on
one machine. There is no mirror: what the lost host had can only come from its peers.
"""

import argparse
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

TRAIN = Path(__file__).with_name("train_torch.py")
STEPS = 39


def start(disks: list[Path], log: Path) -> list[subprocess.Popen[bytes]]:
    """Starts a process on each host, with the variables that torchrun would give it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(disks))}
    variables = {**os.environ, **job, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        return [
            subprocess.Popen(
                [sys.executable, TRAIN, disk, "--per-host", f"--steps={STEPS}"],
                env={**variables, "RANK": str(rank)},
                stdout=output,
            )
            for rank, disk in enumerate(disks)
        ]


def losses(log: Path) -> dict[int, str]:
    found = re.findall(r"process 0, step (\d+): loss ([\d.]+)", log.read_text())
    return {int(step): loss for step, loss in found}


def stop(job: list[subprocess.Popen[bytes]], log: Path, after_step: int | None = None) -> None:
    """Waits for the job to end, or kills it once it has made a step."""
    while after_step not in losses(log) and any(own.poll() is None for own in job):
        if any(own.poll() for own in job):
            break
        time.sleep(0.01)
    has_failed = any(own.poll() for own in job)
    for process in job:
        process.kill()
        process.wait()
    if has_failed:
        raise SystemExit("the job has failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory for the hosts' disks")
    top = parser.parse_args().directory
    if top.exists():
        parser.error(f"{top} is there already")
    top.mkdir(parents=True)
    log = top / "log"

    stop(start([top / "a", top / "b", top / "c"], log), log, after_step=25)
    before = losses(log)
    shutil.rmtree(top / "a")
    print(f"The job was killed after step {max(before)}, and host a is gone with its disk.")

    stop(start([top / "d", top / "b", top / "c"], log), log)
    after = losses(log)
    repeated = sorted(before.keys() & after.keys())
    print(f"On hosts d, b and c it resumes after step {min(after) - 1}.")
    if not repeated or any(before[step] != after[step] for step in repeated):
        raise SystemExit(f"the losses differ: {before} and {after}")
    print(f"From step {repeated[0]} to {repeated[-1]} it has the same losses, bit for bit.")


if __name__ == "__main__":
    main()
