"""Jobs on hosts that each have a disk and a link of their own, and share only a bucket.

    hosts_job.py DIRECTORY [SCENARIO_OR_GROUP...]

`TORTURE_ROUNDS` and `TORTURE_SEED` make the scenario `torture` longer, or different.
"""

import collections
import contextlib
import functools
import io
import itertools
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import shardpoint
import torch.distributed as dist
from shardpoint._frameworks.torch import transport
from support import HERE, ROOT, fails

from cluster import BUCKET_HOST, Cluster, isolate, note

HOSTS = ["ash", "beech", "cedar", "dogwood", "elm"]
LINK_RATE = 50e6
LENGTH = 480_000


def part(first, length=LENGTH):
    """This process's part of an array whose elements count up from `first`."""
    rank, count = dist.get_rank(), dist.get_world_size()
    start, end = (at * length // count for at in (rank, rank + 1))
    return shardpoint.Shard(np.arange(first + start, first + end), [length], [start])


def save(run, step, length=LENGTH):
    """The frozen array changes now and then, so that kills meet its writing and its removal too."""
    tree = {"w": part(step, length), "base": part(step // 4)}
    return run.save(step, tree, frozen="base")


def restore(run, step=None, length=LENGTH):
    tree = run.restore(step, like={"w": part(0, length), "base": part(0)})
    step = run.restored_step
    assert np.array_equal(tree["w"].value, part(step, length).value)
    assert np.array_equal(tree["base"].value, part(step // 4).value)
    return step


def open_run(name, **settings):
    dist.init_process_group("gloo")
    return shardpoint.Run(cluster.local / name, per_host=True, **settings)


def torture():
    """Kills hosts and wipes their disks, no more at once than each file has copies on peers."""
    chance = random.Random(int(os.environ.get("TORTURE_SEED", 0)))

    def train():
        run = open_run("torture", peer_copies=copies, mirror=f"{bucket}/torture", keep_last=2)
        note("restoring")
        steps = run.steps()
        note("restored", [restore(run, step) for step in steps[-2:]])
        # From here on every file has all its copies again.
        run.wait()
        note("repaired")
        for step in itertools.count(max(steps, default=0) + 1):
            save(run, step).wait()
            note("saved", step)

    def shows(pattern):
        with contextlib.suppress(OSError):
            return any((cluster.disk(victims[0]) / "torture").glob(pattern))

    def is_uploading():
        before = cluster.traffic(BUCKET_HOST)[1]
        time.sleep(0.005)
        return cluster.traffic(BUCKET_HOST)[1] > before + 50_000

    moments = {
        "save": lambda: shows(".*.shardpoint-*/d/*"),
        "copy": lambda: shows("*/d/*.partial"),  # The star matches a hidden attempt too.
        "upload": is_uploading,
        "prune": lambda: shows(".*.removing"),
        "restore": lambda: True,
    }
    acknowledged = set()
    hits = collections.Counter()
    hosts = HOSTS[:3]
    copies = 1

    def check(job):
        job.wait_until(lambda: len(job.notes("repaired")) == len(job.hosts))
        # The newest step may have been committed without being acknowledged.
        restored = job.notes("restored")[0]
        assert max(restored, default=0) >= max(acknowledged, default=0), (restored, acknowledged)
        assert len(restored) >= min(2, len(acknowledged)), restored

    rounds = int(os.environ.get("TORTURE_ROUNDS", 5))
    for number, moment in zip(range(rounds), itertools.cycle(moments)):
        copies = chance.choice([1, 1, 2])
        spare = [host for host in HOSTS if host not in hosts]
        hosts += chance.sample(spare, max(0, chance.choice([3, 4]) - len(hosts)))
        chance.shuffle(hosts)
        victims = chance.sample(hosts, copies)
        processes = hosts + chance.sample(hosts, chance.choice([0, 1]))
        if moment == "restore":
            # A host that is lost before the last one's copies are replaced is lost at once with it.
            with cluster.start(processes, train) as job:
                check(job)
            acknowledged.update(job.notes("saved"))
        with cluster.start(processes, train) as job:
            if moment == "restore":
                job.wait_until(lambda: job.notes("restoring"))
                time.sleep(chance.uniform(0, 0.1))
                is_hit = not job.notes("restored")
            else:
                check(job)
                saves = chance.choice([1, 2, 3])
                job.wait_until(lambda: len(set(job.notes("saved"))) >= saves)  # noqa: B023
                # Uploads first wait for any removal that the last kill has cut short in the bucket.
                deadline = time.monotonic() + (20 if moment == "upload" else 5)
                while not (is_hit := moments[moment]()) and time.monotonic() < deadline:
                    pass
            for victim in victims:
                job.kill(victim)
                cluster.wipe(victim)
            # The launcher ends the others a little later.
            time.sleep(chance.choice([0, 0.3]))
        acknowledged.update(job.notes("saved"))
        hits[moment] += bool(is_hit)
        hosts = [host for host in hosts if host not in victims]
        if number % 25 == 24:
            print(f"round {number + 1}", flush=True)
    with cluster.start(hosts, train) as job:
        check(job)
    print(f"{rounds} rounds, {len(acknowledged)} steps acknowledged, kills during: {dict(hits)}")


def the_example_resumes_from_its_peers_on_the_same_losses():
    class Losses(io.TextIOBase):
        def write(self, text):
            for found in re.findall(r"(process \d, step \d+): loss (.*)", text):
                note("loss", found)

    def train(name):
        sys.stdout = Losses()
        options = [cluster.local / name, "--per-host", f"--mirror={bucket}/{name}", "--steps=40"]
        sys.argv[1:] = map(str, options)
        runpy.run_path(str(ROOT / "examples/train_torch.py"), run_name="__main__")

    steady = dict(cluster.start(HOSTS[:3], lambda: train("steady")).finish().notes("loss"))
    with cluster.start(HOSTS[:3], lambda: train("stopped")) as job:
        job.wait_until(lambda: "process 0, step 32" in dict(job.notes("loss")))
        job.kill("ash")
    cluster.wipe("ash")
    # The bucket is out of reach, so nothing can have come from there.
    cluster.set_link(BUCKET_HOST, False)
    with cluster.start(["dogwood", "beech", "cedar"], lambda: train("stopped")) as job:
        job.wait_until(lambda: len(job.notes("loss")) >= 3)
        cluster.set_link(BUCKET_HOST, True)
        resumed = dict(job.finish().notes("loss"))
    assert len(resumed) in (30, 60) and resumed.items() <= steady.items()


def a_signal_to_one_host_saves_one_step_on_all():
    def job():
        rules = {"save_every_steps": 10**9, "save_on_signal": signal.SIGTERM}
        with open_run("preempted", **rules) as run:
            note("restored", run.steps() and restore(run))
            for step in itertools.count(max(run.steps(), default=0) + 1):
                if dist.get_rank() == 1 and step % 50 == 20:
                    signal.raise_signal(signal.SIGTERM)
                if run.should_save(step):
                    save(run, step)
                if run.is_preempted():
                    note("stopped", step)
                    break

    (step,) = set(cluster.start(HOSTS[:3], job).finish().notes("stopped"))
    cluster.wipe("beech")
    assert cluster.start(["cedar", "ash"], job).finish().notes("restored") == [step] * 2


def the_command_says_what_a_host_holds():
    def job():
        with open_run("listed") as run:
            save(run, 1)

    def command(*words):
        words = [sys.executable, "-m", "shardpoint", *words, cluster.disk("ash") / "listed"]
        ran = subprocess.run(words, capture_output=True, text=True)
        return ran.returncode, ran.stdout + ran.stderr

    cluster.start(HOSTS[:3], job).finish()
    for name in "ls", "verify":
        status, text = command(name)
        assert not status and 'written by "beech" and copied to "cedar"' in text, text
    status, text = command("prune", "--step=1")
    assert status and "per_host" in text, text
    own, copy = sorted((cluster.disk("ash") / "listed/1/d").glob("*-0"))
    with own.open("r+b") as file:
        file.write(b"changed")
    status, text = command("verify")
    assert status and own.name in text and "checksum mismatch" in text, text
    copy.unlink()
    assert "incomplete" in command("ls")[1]


def a_full_disk_fails_the_save_and_loses_no_step():
    def job():
        with open_run("full/run") as run:
            save(run, 1).wait()
            # The first is too large for the host's own files, and the second for its peer's copy.
            for length in 16 * LENGTH, 5 * LENGTH:
                with fails("StorageFull", "process 1"):
                    save(run, 2, length).wait()
                assert restore(run) == 1
            save(run, 2).wait()
            assert restore(run) == 2

    small = cluster.disk("beech") / "full"
    small.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", small], check=True)
    cluster.start(HOSTS[:3], job).finish()
    subprocess.run(["umount", small], check=True)


def a_peer_that_dies_in_a_transfer_is_named():
    def job(name, **settings):
        if name == "unanswered":
            transport.ANSWER_SECONDS = 3
        run = open_run(name, **settings)
        try:
            save(run, 1, 48 * LENGTH).wait()
        except shardpoint.Error as error:
            note("error", [error.kind, error.process, str(error)])
        run.close()

    # A killed process closes its connections. A host that is cut off only falls silent, which
    # its heartbeats or a transfer shows, whichever runs out first.
    for name, settings in [("killed", {}), ("silent", {"liveness_timeout": 4}), ("unanswered", {})]:
        with cluster.start(HOSTS[:3], lambda: job(name, **settings)) as own:  # noqa: B023
            # It dies with messages partly across, in both directions.
            under_way = np.add(cluster.traffic("beech"), 8_000_000)
            own.wait_until(lambda: all(cluster.traffic("beech") > under_way))  # noqa: B023
            cluster.set_link("beech", name == "killed")
            own.kill("beech")
            del own.processes[1]
            errors = own.finish(30).notes("error")
        cluster.set_link("beech", True)
        assert [error[:2] for error in errors] == [["ProcessLost", 1]] * 2, errors
        assert name == "silent" or "a transfer with it failed" in errors[0][2], errors


def hosts_that_share_a_bucket_or_a_directory_save_and_read_once():
    whole = np.arange(9 << 20)

    def job(directory, **settings):
        dist.init_process_group("gloo")
        with shardpoint.Run(directory, **settings) as run:
            if run.steps():
                like = {"whole": np.zeros_like(whole), "own": shardpoint.PerProcess(None)}
                tree = run.restore(like=like)
                assert np.array_equal(tree["whole"], whole) and tree["own"].value == dist.get_rank()
            else:
                run.save(1, {"whole": whole, "own": shardpoint.PerProcess(dist.get_rank())})

    def traffic(work):
        before = {host: cluster.traffic(host)[0] for host in [BUCKET_HOST, *HOSTS[:3]]}
        cluster.start(HOSTS[:3], work).finish()
        return [(cluster.traffic(host)[0] - sent) / whole.nbytes for host, sent in before.items()]

    _, *sent = traffic(lambda: job(cluster.top / "shared", mirror=f"{bucket}/shared"))
    assert all(0.3 < own < 0.4 for own in sent), sent
    assert 1 < traffic(lambda: job(f"{bucket}/shared"))[0] < 1.1
    for _ in "save", "restore":
        traffic(lambda: job(f"{bucket}/direct"))


@functools.cache
def name_hosts():
    """JAX's own collectives look the host's name up."""
    names = cluster.top / "names"
    names.write_text("".join(f"{at} {host}\n" for host, at in cluster.addresses.items()))
    subprocess.run(["mount", "--bind", names, "/etc/hosts"], check=True)


def the_jobs_of_other_tests_run_on_hosts_that_share_a_directory():
    def job(name):
        place = os.environ
        place["JAX_NUM_CPU_DEVICES"] = "2"
        command = [sys.executable, HERE / f"{name}.py", cluster.top / name]
        if name == "jax_job":
            command.append(f"--coordinator={place['MASTER_ADDR']}:{place['MASTER_PORT']}")
            command += [f"--processes={place['WORLD_SIZE']}", f"--process={place['RANK']}"]
        os.execv(sys.executable, command)

    name_hosts()
    for name in "fsdp_job", "jax_job":
        (cluster.top / name).mkdir()
        cluster.start(HOSTS[:2], functools.partial(job, name)).finish()
        assert any((cluster.top / name).rglob("zarr.json"))


def a_job_of_jax_resumes_from_its_peers():
    def job():
        import jax

        place = os.environ
        coordinator = f"{place['MASTER_ADDR']}:{place['MASTER_PORT']}"
        jax.distributed.initialize(coordinator, int(place["WORLD_SIZE"]), int(place["RANK"]))
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        columns = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "x"))
        values = np.arange(2000 * 1800, dtype=np.int32).reshape(2000, 1800)
        with shardpoint.Run(cluster.local / "jax", per_host=True) as run:
            step = max(run.steps(), default=0)
            if step:
                like = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=columns)
                (shard,) = run.restore(like=like).addressable_shards
                assert np.array_equal(shard.data, values[shard.index] + step)
            next_values = values + step + 1
            array = jax.make_array_from_callback(values.shape, columns, next_values.__getitem__)
            run.save(step + 1, array)
        note("step", step)
        jax.distributed.shutdown()

    name_hosts()
    cluster.start(HOSTS[:3], job).finish()
    cluster.wipe("ash")
    assert cluster.start(["elm", "cedar", "beech", "elm"], job).finish().notes("step") == [1] * 4


SCENARIOS = {
    "runs": [
        torture,
        the_example_resumes_from_its_peers_on_the_same_losses,
        a_signal_to_one_host_saves_one_step_on_all,
        the_command_says_what_a_host_holds,
        a_peer_that_dies_in_a_transfer_is_named,
        hosts_that_share_a_bucket_or_a_directory_save_and_read_once,
        the_jobs_of_other_tests_run_on_hosts_that_share_a_directory,
    ],
    "transports": [
        a_full_disk_fails_the_save_and_loses_no_step,
        a_job_of_jax_resumes_from_its_peers,
    ],
}

if __name__ == "__main__":
    isolate()
    top, *chosen = sys.argv[1:]
    cluster = Cluster(Path(top), HOSTS, LINK_RATE)
    by_name = {own.__name__: [own] for group in SCENARIOS.values() for own in group} | SCENARIOS
    with cluster.bucket() as bucket:
        for name in chosen or SCENARIOS:
            for scenario in by_name[name]:
                print(scenario.__name__, flush=True)
                scenario()
