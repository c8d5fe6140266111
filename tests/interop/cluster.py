"""Hosts on one machine, for the tests and the benchmark.

Each host is a network namespace with a name, a disk and a link of limited rate, and one of them
runs MinIO. All lie in a network of their own, which leads nowhere else and goes with its last
process. It needs `unshare`, `ip` and `tc`, and a kernel that lets the user make namespaces.
"""

import contextlib
import ctypes
import itertools
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import servers

BUCKET_HOST = "bucket"
INTERFACE = "eth0"
CLONE_NEWNS = 0x00020000
CLONE_NEWUTS = 0x04000000
CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run(words: str, *more: object) -> str:
    command = [*words.split(), *map(str, more)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def isolate() -> None:
    """Starts this program again as root of namespaces of its own, unless it is there already."""
    if "SHARDPOINT_IS_ISOLATED" not in os.environ:
        unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
        path = os.environ["PATH"] + ":/usr/sbin:/sbin"
        variables = {**os.environ, "SHARDPOINT_IS_ISOLATED": "1", "PATH": path}
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], variables)
    _run("mount -t tmpfs none /run")
    _run("ip link add name switch up type bridge")


def _join_network(path: str) -> None:
    with open(path) as namespace:
        _check(_libc.setns(namespace.fileno(), CLONE_NEWNET))


class Job:
    """The processes of one start of a job. Whatever is left of them is killed at the end."""

    def __init__(self, hosts: Sequence[str], processes: list[Any], notes: Path) -> None:
        self.hosts = hosts
        self.processes = processes
        self._notes = notes

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def kill(self, host: str) -> None:
        doomed = [own for own, at in zip(self.processes, self.hosts, strict=True) if at == host]
        for process in doomed:
            process.kill()
        for process in doomed:
            process.join()

    def notes(self, name: str) -> list[Any]:
        """The values that the processes have given to `note` under this name."""
        lines = self._notes.read_text().split("\n")[:-1]
        return [value for key, value in map(json.loads, lines) if key == name]

    def wait_until(self, condition: Callable[[], object], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            codes = [own.exitcode for own in self.processes]
            if any(codes) or time.monotonic() > deadline:
                raise RuntimeError(f"the job has failed or hangs: {codes}")
            time.sleep(0.002)

    def finish(self, seconds: float = 180) -> "Job":
        with self:
            self.wait_until(lambda: all(own.exitcode == 0 for own in self.processes), seconds)
        return self


def note(name: str, value: object = None) -> None:
    """Tells the program that has started this process."""
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(json.dumps([name, value]) + "\n")


class Cluster:
    """Some hosts and a bucket. Each host sees its own disk, and no other, at the path `local`."""

    def __init__(self, top: Path, hosts: Sequence[str], link_rate: float) -> None:
        """Makes the hosts, whose links carry `link_rate` bytes a second in each direction."""
        self.top = top.resolve()
        self.local = self.top / "local"
        self.local.mkdir()
        self.addresses = {
            host: f"10.0.0.{number}" for number, host in enumerate([BUCKET_HOST, *hosts], 1)
        }
        self._ports = itertools.count(20000)
        self._endpoint = servers.NOWHERE
        for host, address in self.addresses.items():
            self.disk(host).mkdir(parents=True)
            _run(f"ip netns add {host}")
            _run(f"ip link add name to-{host} type veth peer name {INTERFACE} netns {host}")
            _run(f"ip link set to-{host} master switch up")
            _run(f"ip -n {host} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {host} link set {INTERFACE} up")
            _run(f"ip -n {host} link set lo up")
            self.limit(host, link_rate)

    def disk(self, host: str) -> Path:
        return self.top / "disks" / host

    def wipe(self, host: str) -> None:
        for entry in self.disk(host).iterdir():
            shutil.rmtree(entry)

    def limit(self, host: str, rate: float) -> None:
        shape = f"root tbf rate {rate:.0f}bps burst 256kb latency 20ms"
        _run(f"tc qdisc replace dev to-{host} {shape}")
        _run(f"tc -n {host} qdisc replace dev {INTERFACE} {shape}")

    def set_link(self, host: str, is_up: bool) -> None:
        _run(f"ip link set to-{host}", "up" if is_up else "down")

    def traffic(self, host: str) -> tuple[int, int]:
        """The bytes that a host has sent and received so far, with the headers of their packets."""
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
        counts = next(own for own in map(str.split, lines) if own[0] == f"to-{host}:")
        return int(counts[1]), int(counts[9])

    @contextlib.contextmanager
    def bucket(self) -> Iterator[str]:
        """Runs MinIO, and yields the URL of its bucket."""
        with contextlib.ExitStack() as stack:
            with open("/proc/thread-self/ns/net") as outside:
                _join_network(f"/run/netns/{BUCKET_HOST}")
                server = servers.minio(self.disk(BUCKET_HOST), host=self.addresses[BUCKET_HOST])
                self._endpoint = stack.enter_context(server)
                _check(_libc.setns(outside.fileno(), CLONE_NEWNET))
            yield f"s3://{servers.BUCKET}"

    def _enter(self, host: str, variables: dict[str, str], work: Callable[[], object]) -> None:
        _join_network(f"/run/netns/{host}")
        _check(_libc.unshare(CLONE_NEWNS | CLONE_NEWUTS))
        socket.sethostname(host)
        _run("mount --rbind", self.disk(host), self.local)
        _run("mount -t tmpfs none", self.top / "disks")
        os.environ.update(variables)
        work()

    def start(self, hosts: Sequence[str], work: Callable[[], object]) -> Job:
        """Forks a process for each of `hosts`, with the variables that torchrun would give it."""
        port = next(self._ports)
        notes = self.top / f"notes-{port}"
        notes.touch()
        shared = servers.environment(
            AWS_ENDPOINT_URL=f"http://{self._endpoint}",
            MASTER_ADDR=self.addresses[hosts[0]],
            MASTER_PORT=str(port),
            WORLD_SIZE=str(len(hosts)),
            GLOO_SOCKET_IFNAME=INTERFACE,
            NOTES=str(notes),
        )
        processes = []
        for rank, host in enumerate(hosts):
            own = {
                "RANK": str(rank),
                "LOCAL_RANK": str(hosts[:rank].count(host)),
                "LOCAL_WORLD_SIZE": str(hosts.count(host)),
            }
            fork = multiprocessing.get_context("fork")
            processes.append(fork.Process(target=self._enter, args=(host, shared | own, work)))
            processes[-1].start()
        return Job(hosts, processes, notes)
