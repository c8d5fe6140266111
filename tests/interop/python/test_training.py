"""The example scripts train on two processes, are killed, and resume."""

import re
import time

import pytest
import shardpoint
from support import ROOT, Job, assert_same, jax_job, torchrun

from conftest import shardpoint as command

STEPS = 60


@pytest.mark.parametrize(
    ("launch", "name"), [(torchrun, "torch"), (jax_job, "jax")], ids=["torch", "jax"]
)
def test_a_killed_job_ends_on_the_bits_of_one_never_stopped(tmp_path, launch, name):
    def start(count, run, steps=STEPS):
        program = ROOT / f"examples/train_{name}.py"
        commands = launch(count, program, tmp_path / run, f"--steps={steps}")
        return Job(commands, tmp_path / "log", JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"))

    def last(run, step=STEPS):
        tree = shardpoint.restore(tmp_path / run / str(step), framework="numpy")
        return {
            key: getattr(value, "values", None) if key == "random" else value
            for key, value in tree.items()
        }

    losses = re.findall(r"loss (\S+)", start(2, "steady").finish())
    assert float(losses[-1]) < float(losses[0]) - 0.1

    with start(2, "killed") as job:
        while "step 20:" not in job.log.read_text():
            assert all(process.poll() is None for process in job.processes), job.log.read_text()
            time.sleep(0.002)
    resumed = re.findall(r"resumes after step (\d+)", start(2, "killed").finish())
    assert len(resumed) == 2 and 10 <= int(resumed[0]) < STEPS
    assert_same(last("killed"), last("steady"))
    command("diff", tmp_path / "killed" / str(STEPS), tmp_path / "steady" / str(STEPS))

    printed = start(1, "killed", STEPS + 10).finish()
    assert f"resumes after step {STEPS}" in printed
    assert float(re.findall(r"loss (\S+)", printed)[0]) < float(losses[0])
