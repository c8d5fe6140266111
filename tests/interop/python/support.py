"""Assertions, and ways to run scripts and jobs, that the tests in this folder share."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import shardpoint

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


@contextlib.contextmanager
def fails(kind, *words):
    with pytest.raises(shardpoint.Error) as caught:
        yield caught
    assert caught.value.kind == kind, caught.value
    for word in words:
        assert word in str(caught.value)


def assert_same(got, wanted):
    """Asserts that two trees have the same types, keys, order and bits, all the way down."""
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert_same(list(got), list(wanted))
        assert_same(list(got.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert got.tobytes() == wanted.tobytes()
    elif isinstance(wanted, float | complex):
        assert repr(got) == repr(wanted)
    else:
        assert got == wanted


def environment(**more):
    own = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    quiet = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**own, **quiet, "PYTHONPATH": str(HERE), **more}


def run_script(text, *arguments, file=None, **variables):
    """Runs Python in a process of its own. A program that spawns workers needs a `file`."""
    program = ["-c", textwrap.dedent(text)]
    if file:
        file.write_text(textwrap.dedent(text))
        program = [file]
    command = [sys.executable, *map(str, [*program, *arguments])]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=180
    )


def script(text, *arguments, **variables):
    """Runs a program as `run_script` does, and asserts that it succeeds."""
    ran = run_script(text, *arguments, **variables)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(count, program, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [[*launcher, *place, program, *arguments]]


def jax_job(count, program, *arguments):
    place = [f"--coordinator=127.0.0.1:{free_port()}", f"--processes={count}"]
    return [[sys.executable, program, *arguments, *place, f"--process={n}"] for n in range(count)]


def join_jax_job() -> None:
    """Makes a program that `jax_job` has started join its job, in the directory it was given."""
    import jax

    parser = argparse.ArgumentParser()
    for name in "directory", "--coordinator", "--processes", "--process":
        parser.add_argument(name)
    given = parser.parse_args()
    os.chdir(given.directory)
    jax.distributed.initialize(given.coordinator, int(given.processes), int(given.process))


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


class Job:
    """The processes of some commands. Whatever is left of them is killed at the end."""

    def __init__(self, commands, log, **variables):
        self.log = log
        with log.open("w") as output:
            self.processes = [
                subprocess.Popen(
                    list(map(str, command)),
                    env=environment(**variables),
                    stdout=output,
                    stderr=output,
                )
                for command in commands
            ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        running = [process for process in self.processes if process.poll() is None]
        for process in running:
            for pid in [*children(process.pid), process.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in running:
            process.wait()

    def finish(self, seconds=240):
        with self:
            codes = [process.wait(seconds) for process in self.processes]
        assert not any(codes), self.log.read_text()
        return self.log.read_text()
