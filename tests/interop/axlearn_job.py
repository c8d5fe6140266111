"""Trains under AXLearn's `Checkpointer`, with our storage and with the stock one.

AXLearn is in no registry, so `tests/interop/run` leaves this out. Run it with an empty directory,
in a Python that has AXLearn and this package. It starts the processes of its jobs itself.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path


class Counter:
    def __init__(self, start):
        self.position = start

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def die_during(place):
    import shardpoint

    save = shardpoint.Checkpointer.save_in_background

    def die():
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed(self, path, tree, **options):
        return save(
            self, path, tree, **options | ({"additional_work": die} if place in path else {})
        )

    shardpoint.Checkpointer.save_in_background = doomed


def train(directory, storage, steps, index, count, port, has_inputs, dies_at):
    import jax

    if count > 1:
        jax.distributed.initialize(f"127.0.0.1:{port}", count, index)
    import numpy as np
    import tensorflow as tf
    from axlearn.common.checkpointer import Checkpointer
    from axlearn.common.utils import TensorSpec
    from jax.experimental.multihost_utils import process_allgather
    from shardpoint.axlearn import RunCheckpointer, StateStorage

    config = Checkpointer.default_config().set(name="checkpointer", dir=directory, keep_last_n=1)
    if storage == "ours":
        config.storage = StateStorage.default_config()
    elif storage != "stock":
        # Each letter names the host of one process.
        own = {"dir": f"{directory}-{storage[index]}", "run": {"per_host": True, "keep_last": 1}}
        config = RunCheckpointer.default_config().set(name="checkpointer", **own)
    if dies_at:
        die_during(f"step_{dies_at:08}")
    rows = jax.sharding.PartitionSpec("data")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["data"])
    sharding = jax.sharding.NamedSharding(mesh, rows)
    inputs = {"counter": Counter(index * 100), "tf": iter(tf.data.Dataset.range(99))}
    inputs = inputs if has_inputs else {}
    checkpointer = config.instantiate(parent=None)
    step_once = jax.jit(lambda w, by: w * 1.5 + by, donate_argnums=0)
    with mesh, checkpointer:
        like = {"model": {"w": TensorSpec((8, 3), np.dtype("float32"), rows)}, **inputs}
        first, state = checkpointer.restore(state=like)
        w = state["model"]["w"]
        if first is None:
            w = jax.jit(lambda: jax.numpy.arange(24.0).reshape(8, 3), out_shardings=sharding)()
        for step in range((first or 0) + 1, steps + 1):
            w = step_once(w, float(next(inputs["tf"]) if inputs else step - 1))
            if inputs:
                inputs["counter"].position += 1
            checkpointer.save(step=step, state={"model": {"w": w}, **inputs})
        values = process_allgather(w, tiled=True).tolist()
    position = inputs["counter"].position if inputs else None
    Path(f"{directory}.{index}").write_text(json.dumps([values, position]))


def run(directory, count, steps, storage="ours", has_inputs=True, dies_at=None):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    directory = os.path.join(sys.argv[1], directory)
    calls = [[directory, storage, steps, n, count, port, has_inputs, dies_at] for n in range(count)]
    commands = [[sys.executable, __file__, "--process", json.dumps(call)] for call in calls]
    processes = [subprocess.Popen(command) for command in commands]
    codes = [process.wait(300) for process in processes]
    if dies_at:
        assert codes == [-signal.SIGKILL] * count, codes
        assert not Path(directory, f"step_{dies_at:08}", "index").exists()
        return None
    assert codes == [0] * count, codes
    return [json.loads(Path(f"{directory}.{index}").read_text()) for index in range(count)]


def main():
    for count in 1, 2:
        wanted = run(f"{count}-stock", count, 6, "stock")
        run(str(count), count, 2, "stock")
        run(str(count), count, 6, dies_at=5)
        assert run(str(count), count, 6) == wanted
    run("hosts", 2, 3, "ab")
    shutil.rmtree(os.path.join(sys.argv[1], "hosts-a"))
    assert run("hosts", 2, 6, "cb") == wanted
    assert os.path.exists(os.path.join(sys.argv[1], "hosts-c/6/zarr.json"))
    run("resized", 2, 3, has_inputs=False)
    assert run("resized", 1, 6, has_inputs=False)[0][0] == wanted[0][0]
    print("AXLearn's jobs have resumed to the same bits.")


if __name__ == "__main__":
    train(*json.loads(sys.argv[2])) if sys.argv[1] == "--process" else main()
