"""Times the saves, restores and uploads of four hosts, each beside what it should be compared with.

    measure.py DIRECTORY ROUNDS [PART...]

A time is that of the slowest process, and the median over the rounds. Every restore starts in new
processes with nothing cached, includes opening the run, and is checked.
"""

import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shardpoint
import torch
import torch.distributed as dist

from cluster import BUCKET_HOST, Cluster, Job, isolate, note

HOSTS = ["ash", "beech", "cedar", "dogwood"]
SPARE = "elm"
LINK_RATE = 100e6
# With four faster links, MinIO's hashing on a small machine would be the limit.
UPLOAD_RATE = 20e6
ARRAYS = 32
LENGTH = 2 << 20
STATE_BYTES = ARRAYS * LENGTH * 4

Tree = dict[str, Any]


def state(parts: int | None = None, arrays: int = ARRAYS) -> Tree:
    """This process's part of each array, or all of it if there is only one part."""
    parts = parts or dist.get_world_size()
    length = LENGTH // parts
    start = dist.get_rank() % parts * length
    values = np.arange(start, start + length, dtype=np.int32)
    return {f"w{n}": shardpoint.Shard(values + n, [LENGTH], [start]) for n in range(arrays)}


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    dist.barrier()
    started = time.perf_counter()
    yield
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        note(name, seconds.item())


def save_in_every_way(rounds: int, scale: int) -> None:
    tree = state(arrays=scale * ARRAYS)
    rank, count = dist.get_rank(), dist.get_world_size()
    sent, received = torch.ones(2, scale * STATE_BYTES // count, dtype=torch.uint8)
    plain = shardpoint.Run(cluster.top / f"plain-{scale}", keep_last=1)
    local = shardpoint.Run(cluster.local / f"local-{scale}", alone=True, keep_last=1)
    with_copies = shardpoint.Run(cluster.local / f"copied-{scale}", per_host=True, keep_last=1)
    own = {name: shard.value for name, shard in tree.items()}
    for step in range(rounds + 1):
        # The first round allocates the memory and connects the transport.
        prefix = "" if step else "first "
        for name, run in ("plain", plain), ("per host", with_copies):
            with timed(prefix + name):
                started = time.perf_counter()
                handle = run.save(step, tree)
                note(f"{prefix}{name} stall", time.perf_counter() - started)
                handle.wait()
            run.wait()
        with timed(prefix + "local write"):
            local.save(step, own).wait()
        local.wait()
        with timed(prefix + "transfer"):
            sending = dist.isend(sent, (rank + 1) % count)
            dist.recv(received, (rank - 1) % count)
            assert sending is not None
            sending.wait()
    for run in plain, local, with_copies:
        run.close()


def save(directory: Path, **settings: Any) -> None:
    with shardpoint.Run(directory, **settings) as run:
        run.save(1, state()).wait()
        with timed("upload"):
            run.wait()


def restore(directory: Path | str, parts: int | None = None, **settings: Any) -> None:
    wanted, like = state(parts), state(parts)
    for shard in like.values():
        shard.value.fill(0)
    with timed("restore"):
        run = shardpoint.Run(directory, **settings)
        run.restore(like=like)
    run.close()
    assert all(np.array_equal(like[name].value, shard.value) for name, shard in wanted.items())


def job(hosts: Sequence[str], work: Callable[..., None], *arguments: Any, **settings: Any) -> Job:
    def process() -> None:
        dist.init_process_group("gloo")
        work(*arguments, **settings)
        dist.barrier()

    os.sync()
    for file in filter(Path.is_file, (cluster.top / "disks").rglob("*")):
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return cluster.start(hosts, process).finish(900)


def report(figure: str, own: float, other: float, unit: str, target: float) -> None:
    ratio = own / other
    print(f"| {figure} | {own:.3g} {unit} | {other:.3g} {unit} | {ratio:.2f}x | {target}x |")


@functools.cache
def stored_run() -> dict[str, Any]:
    """Saves a step on the hosts and in the bucket, and returns the settings of that run."""
    settings = {"per_host": True, "mirror": f"{bucket}/stored"}
    cluster.limit(BUCKET_HOST, 10 * LINK_RATE)
    job(HOSTS, save, cluster.local / "stored", **settings)
    cluster.limit(BUCKET_HOST, LINK_RATE / 10)
    return settings


def saving(rounds: int) -> None:
    for scale in 1, 4:
        notes = job(HOSTS, save_in_every_way, 3 * rounds, scale).notes
        names = "per host", "local write", "transfer", "per host stall", "plain stall"
        safe, write, transfer, stall, plain = (statistics.median(notes(name)) for name in names)
        size = f"{scale * STATE_BYTES >> 20} MiB"
        figure = f"Time until {size} are safe (write {write:.2f} s, transfer {transfer:.2f} s)"
        report(figure, safe, max(write, transfer), "s", 1.3)
        report(f"Stall for {size}", 1000 * stall, 1000 * plain, "ms", 1.1)


def restoring(rounds: int) -> None:
    settings = stored_run()
    hosts, spare = HOSTS.copy(), SPARE
    from_peers, from_bucket = [], []
    for number in range(rounds):
        lost = number % len(hosts)
        hosts[lost], spare = spare, hosts[lost]
        cluster.wipe(spare)
        from_peers += job(hosts, restore, cluster.local / "stored", **settings).notes("restore")
        from_bucket += job(hosts, restore, settings["mirror"]).notes("restore")
    own, other = statistics.median(from_peers), statistics.median(from_bucket)
    report("Restore after one host is replaced", own, other, "s", 0.2)


def replicas(_: int) -> None:
    mirror = stored_run()["mirror"]
    before, _ = cluster.traffic(BUCKET_HOST)
    job(HOSTS, restore, mirror, parts=1)
    sent = cluster.traffic(BUCKET_HOST)[0] - before
    report(
        "Bytes that the bucket sends to four replicas", sent / 1e6, STATE_BYTES / 1e6, "MB", 1.05
    )


def mirroring(rounds: int) -> None:
    cluster.limit(BUCKET_HOST, 10 * LINK_RATE)
    for host in HOSTS:
        cluster.limit(host, UPLOAD_RATE)

    def upload(hosts: list[str], name: str) -> float:
        settings = {"per_host": len(hosts) > 1, "mirror": f"{bucket}/{name}"}
        return float(job(hosts, save, cluster.local / name, **settings).notes("upload")[0])

    pairs = [(upload(HOSTS, f"all-{n}"), upload(HOSTS[:1], f"one-{n}")) for n in range(rounds)]
    own, other = map(statistics.median, zip(*pairs, strict=True))
    report("Time to mirror", own, other, "s", 0.35)


if __name__ == "__main__":
    isolate()
    top, rounds, *chosen = sys.argv[1:]
    cluster = Cluster(Path(top), [*HOSTS, SPARE], LINK_RATE)
    print("| figure | measured | compared with | ratio | target |\n|---|---|---|---|---|")
    with cluster.bucket() as bucket:
        for part in saving, restoring, replicas, mirroring:
            if part.__name__ in chosen or not chosen:
                part(int(rounds))
                sys.stdout.flush()
