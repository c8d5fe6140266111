"""Jobs on several hosts. The job's script has the scenarios."""

import sys

import pytest
from support import HERE, ROOT, Job, free_port


def run_scenarios(directory, *names):
    command = [sys.executable, HERE / "hosts_job.py", directory, *names]
    Job([command], directory / "log", PYTHONPATH=str(HERE.parent)).finish(600)


def test_jobs_on_hosts_with_disks_and_links_of_their_own(tmp_path):
    run_scenarios(tmp_path, "runs")


def test_the_transports_of_pytorch_and_jax(tmp_path):
    run_scenarios(tmp_path, "transports")


def test_the_example_that_loses_a_host(tmp_path):
    command = [sys.executable, ROOT / "examples/lose_a_host.py", tmp_path / "hosts"]
    assert "has the same" in Job([command], tmp_path / "log").finish()


@pytest.mark.parametrize("ending", ["run.close()", "del run", ""])
def test_a_job_that_ends_right_after_its_save_exits_cleanly(tmp_path, ending):
    job = tmp_path / "job.py"
    job.write_text(f"""
import shardpoint, torch.distributed as dist
dist.init_process_group("gloo")
run = shardpoint.Run(f"{tmp_path}/{{dist.get_rank()}}", per_host=True)
run.save(1, {{"step": 1}})
{ending}
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    Job([[*torchrun, *address, job]], tmp_path / "log").finish()
    assert all((tmp_path / host / "1/zarr.json").exists() for host in "01")
