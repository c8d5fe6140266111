"""`examples/job.rs` under Open MPI's `mpirun`."""

import json
import os
import signal
import subprocess

import numpy as np
import tensorstore as ts

from conftest import BUILD, list_arrays, read_with_tensorstore, shardpoint

SHAPE = (1200, 256)
ENVIRONMENT = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def mpirun(count, run, last_step):
    job = [BUILD / "examples" / "job", run, str(last_step)]
    command = ["mpirun", "--oversubscribe", "-n", str(count), *job]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True)


def finish(job):
    output, _ = job.communicate(timeout=120)
    assert job.returncode == 0
    return sorted(output.splitlines())


def steps(run):
    return json.loads(shardpoint("ls", run, "--json"))["steps"]


def check(run, step, chunks):
    checkpoint = run / str(step)
    (array,) = list_arrays(checkpoint)
    expected = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE) + step
    np.testing.assert_array_equal(read_with_tensorstore(checkpoint, array), expected)
    tree = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{checkpoint}/"}).result()
    assert sum(key.startswith(b"w/c.") for key in tree.list().result()) == chunks
    files = checkpoint.glob("__processes/*/metadata.json")
    seen = [json.loads(file.read_text())["rows_seen"]["json"] for file in files]
    assert (len(seen), sum(seen)) == (chunks, SHAPE[0] * step)


def test_a_job_resumes_on_other_numbers_of_processes(tmp_path):
    for count, done in [(4, 0), (3, 200), (1, 400), (7, 600)]:
        lines = finish(mpirun(count, tmp_path, done + 200))
        assert lines == [f"process {i} of {count} starts after step {done}" for i in range(count)]
        assert steps(tmp_path) == [done + 100, done + 200]
        check(tmp_path, done + 200, count)
    assert sorted(os.listdir(tmp_path)) == ["700", "800", "shardpoint-run.json"]


def test_a_signal_that_mpirun_passes_on_stops_all_at_one_saved_step(tmp_path):
    job = mpirun(3, tmp_path, 10**6)
    for _ in range(3):
        assert "starts after step 0" in job.stdout.readline()
    job.send_signal(signal.SIGUSR1)
    lines = finish(job)
    step = steps(tmp_path)[-1]
    assert lines == [f"process {i} of 3 stops at step {step}" for i in range(3)]
    check(tmp_path, step, 3)


def on_hosts(*disks, wrapper=()):
    """Runs `examples/hosts.rs` with a process for each of the directories."""
    each = [word for disk in disks for word in (":", "-n", "1", BUILD / "examples/hosts", disk)]
    command = [*wrapper, "mpirun", "--oversubscribe", *each[1:]]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=120)


def totals(first_step):
    count = 2400 * 2048
    steps = range(first_step, first_step + 3)
    return [
        f"step {n}: the weights add up to {count * (count - 1) // 2 + count * n}" for n in steps
    ]


def test_a_job_that_loses_a_host_resumes_over_mpi(tmp_path):
    a, b, c, d = (tmp_path / name for name in "abcd")
    assert on_hosts(a, b, c).stdout.splitlines() == totals(1)
    assert on_hosts(d, c, b, d).stdout.splitlines() == totals(4)
    failed = on_hosts(tmp_path / "new", b)
    assert failed.returncode and "no host of this job has" in failed.stderr, failed.stderr
    assert on_hosts(b, c).stdout.splitlines() == totals(7)


def test_a_copy_that_fills_a_disk_ends_the_mpi_job_with_that_error(tmp_path):
    (small := tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=18m none "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, small]
    failed = on_hosts(tmp_path / "a", small, tmp_path / "c", wrapper=wrapper)
    assert failed.returncode and "No space left" in failed.stderr, failed.stderr
