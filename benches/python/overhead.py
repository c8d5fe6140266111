"""Times Rust, NumPy, PyTorch and JAX in turn on one state. `run` starts this."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import shardpoint
import torch

TARGET = 1.1
ACTIONS = {
    "stall": "stall of a background save",
    "save": "blocking save, until durable",
    "restore": "cold restore into the caller's arrays",
    "new": "cold restore into new memory",
}
Arrays = dict[str, Any]
Times = dict[str, dict[str, list[float]]]


class Rust:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def reply(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())

    def time(self, action: str, path: Path) -> float:
        print(json.dumps([action, str(path)]), file=self.process.stdin, flush=True)
        return float(self.reply())


class Python:
    def __init__(self, checkpointer: shardpoint.Checkpointer, tree: Arrays, like: Arrays) -> None:
        self.checkpointer, self.tree, self.like = checkpointer, tree, like

    def time(self, action: str, path: Path) -> float:
        calls: dict[str, Callable[[], Any]] = {
            "stall": lambda: self.checkpointer.save_in_background(path, self.tree),
            "save": lambda: shardpoint.save(path, self.tree),
            "restore": lambda: shardpoint.restore(path, self.like),
            "new": lambda: jax.block_until_ready(shardpoint.restore(path)),
        }
        for array in self.like.values() if action == "restore" else ():
            np.asarray(array).fill(0)
        started = time.perf_counter()
        result = calls[action]()
        seconds = time.perf_counter() - started
        self.checkpointer.wait()
        if isinstance(result, dict):
            assert all(np.array_equal(result[name], self.tree[name]) for name in self.tree)
        return seconds


def prepare(action: str, path: Path) -> None:
    """Before a save the path is empty, and before a restore its files are out of the cache."""
    if action in ("stall", "save"):
        shutil.rmtree(path)
        path.mkdir()
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.sync()


def report(seconds: Times, names: list[str]) -> None:
    print(f"| figure | Rust, seconds | {' | '.join(names)} | target |")
    print("|---" * (3 + len(names)) + "|")
    for action, times in seconds.items():
        rust = statistics.median(times["Rust"])
        ratios = {name: statistics.median(each) / rust for name, each in times.items()}
        cells = [f"{ratios[name]:.2f}x" if name in ratios else "" for name in names]
        spread = f"{rust:.3f} ({min(times['Rust']):.3f} to {max(times['Rust']):.3f})"
        verdict = "met" if max(ratios.values()) <= TARGET else "MISSED"
        print(f"| {ACTIONS[action]} | {spread} | {' | '.join(cells)} | {TARGET}x, {verdict} |")


def compare(rust: Rust, path: Path, rounds: int) -> None:
    generator = np.random.default_rng(0)
    tree = {name: generator.random(shape, np.float32) for name, shape in rust.reply()}
    like = {name: array.copy() for name, array in tree.items()}
    checkpointer = shardpoint.Checkpointer(budget="2GiB")
    checkpointer.warm(tree)
    tensors = ({name: torch.from_numpy(a) for name, a in own.items()} for own in (tree, like))
    peers: dict[str, Rust | Python] = {
        "Rust": rust,
        "NumPy": Python(checkpointer, tree, like),
        "PyTorch": Python(checkpointer, *tensors),
        "JAX": Python(checkpointer, jax.block_until_ready(jax.device_put(tree)), {}),
    }
    seconds: Times = {action: defaultdict(list) for action in ACTIONS}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(peers), len(peers)):
            # JAX's arrays cannot be written to.
            for action in (a for a in ACTIONS if (name, a) != ("JAX", "restore")):
                prepare(action, path)
                seconds[action][name].append(peers[name].time(action, path))
    gigabytes = sum(array.nbytes for array in tree.values()) / 1e9
    print(f"{len(tree)} arrays, {gigabytes:.2f} GB; medians of {rounds} rounds\n")
    report(seconds, list(peers)[1:])


def main(worker: str, root: str, rounds: str) -> None:
    with (
        tempfile.TemporaryDirectory(dir=root) as directory,
        subprocess.Popen(worker, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as rust,
    ):
        path = Path(directory, "step")
        path.mkdir()
        compare(Rust(rust), path, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
