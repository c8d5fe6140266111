"""Times saves and restores of JAX's arrays on a GPU, beside Orbax and a raw copy.

It needs the wheel, JAX and Orbax, and checks every restored value. Without a GPU it runs on the
processor.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import shardpoint

Tree = dict[str, jax.Array]


class Saver(NamedTuple):
    start: Callable[[Path, Tree], object]
    wait: Callable[[], object]
    restore: Callable[[Path, Any], Any]


def state_of(layers: int, width: int) -> Tree:
    """The weights of a transformer like GPT-2, with two moments for each."""
    shapes = {"words": (64 * width, width), "norm": (width,)}
    for layer in range(layers):
        for name, (rows, columns) in enumerate([(1, 3), (1, 1), (1, 4), (4, 1)]):
            shapes[f"{layer}.{name}.weight"] = rows * width, columns * width
            shapes[f"{layer}.{name}.bias"] = (columns * width,)
        shapes |= {f"{layer}.norm.{name}": (width,) for name in range(4)}
    named = [(f"{part}.{name}", own) for part in ("w", "mu", "nu") for name, own in shapes.items()]
    return {
        name: jax.random.normal(jax.random.key(seed), shape)
        for seed, (name, shape) in enumerate(named)
    }


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return jax.block_until_ready(work(*arguments)), time.perf_counter() - started


def evict(directory: Path) -> None:
    for file in filter(Path.is_file, directory.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(saver: Saver, state: Tree, path: Path) -> dict[str, float]:
    # JAX keeps the host copy of an array once it is made, so each save gets new arrays.
    state = jax.block_until_ready({name: own + 1 for name, own in state.items()})
    stall = timed(saver.start, path, state)[1]
    save = stall + timed(saver.wait)[1] + timed(os.sync)[1]
    evict(path)
    like = {
        name: jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=own.sharding)
        for name, own in state.items()
    }
    restored, restore = timed(saver.restore, path, like)
    for name, own in state.items():
        if not jnp.array_equal(restored[name], own):
            raise SystemExit(f"{name} came back different")
    shutil.rmtree(path)
    return {"stall": stall, "save": save, "cold restore": restore}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", default=".", help="a folder on the disk to use")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="use a state of 4 MB, for a test")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")

    state = state_of(2, 64) if given.small else state_of(12, 768)
    megabytes = sum(own.nbytes for own in state.values()) / 1e6
    place = jax.devices()[0].device_kind
    print(f"{len(state)} arrays, {megabytes:,.0f} MB, JAX {jax.__version__}, on {place}")
    orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def restore_with_orbax(path: Path, like: Any) -> Any:
        return orbax.restore(path, restore_args=ocp.checkpoint_utils.construct_restore_args(like))

    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory(dir=Path(given.directory).resolve()) as directory,
        shardpoint.Checkpointer() as ours,
    ):
        savers = {
            "Shardpoint": Saver(ours.save_in_background, ours.wait, ours.restore),
            "Orbax": Saver(orbax.save, orbax.wait_until_finished, restore_with_orbax),
        }
        for number in range(1 + given.rounds):
            for name, saver in savers.items():
                path = Path(directory, f"{name}-{number}")
                for figure, own in measure(saver, state, path).items():
                    seconds[figure if number else f"first {figure}", name].append(own)
    print(
        f"Every value came back. Milliseconds, as medians of {given.rounds} rounds after a first:"
    )
    print("\n| figure | Shardpoint | Orbax | ratio |\n" + "|---" * 4 + "|")
    for figure in dict.fromkeys(figure for figure, _ in seconds):
        own, other = (1e3 * statistics.median(seconds[figure, name]) for name in savers)
        print(f"| {figure} | {own:.1f} | {other:.1f} | {own / other:.2f}x |")


if __name__ == "__main__":
    main()
