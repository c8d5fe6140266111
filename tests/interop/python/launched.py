"""Runs jobs as a launcher would, and kills them. It forks them, to import a framework only once."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import shardpoint
import torch
from support import free_port


def _process(rank, count, port, results, function, args, kwargs):
    warnings.simplefilter("ignore")
    if count > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    result = function(*args, **kwargs)
    Path(results, str(rank)).write_bytes(pickle.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def _exit_codes(count, results, function, args, kwargs):
    port = free_port()
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=_process, args=(rank, count, port, results, function, args, kwargs))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 120
    while not any(own.exitcode for own in processes) and time.monotonic() < deadline:
        if not (alive := [own.sentinel for own in processes if own.is_alive()]):
            break
        multiprocessing.connection.wait(alive, 1)
    codes = [own.exitcode for own in processes]
    for process in processes:
        process.kill()
        process.join()
    return codes


def run(count, function, *args, **kwargs):
    """Calls `function` in each process of a job of `count`, and returns what each has returned."""
    with tempfile.TemporaryDirectory() as results:
        codes = _exit_codes(count, results, function, args, kwargs)
        assert codes == [0] * count, f"{function.__name__}{args}{kwargs} ended with {codes}"
        return [pickle.loads(Path(results, str(rank)).read_bytes()) for rank in range(count)]


def at_save(place, action):
    """Has process 0 call `action` during the background save whose path contains `place`.

    The action comes a moment after the call, when the framework has done what it does after a save.
    """
    save = shardpoint.Checkpointer.save_in_background

    def save_with_action(self, path, tree, additional_work=None, **options):
        def work():
            if additional_work:
                additional_work()
            if place in str(path) and os.environ.get("RANK", "0") == "0":
                time.sleep(0.3)
                action()

        return save(self, path, tree, additional_work=work, **options)

    shardpoint.Checkpointer.save_in_background = save_with_action


def run_and_kill(count, place, function, *args, **kwargs):
    """Runs a job that gets SIGKILL during the save whose path contains `place`."""

    def doomed():
        at_save(place, lambda: os.kill(os.getpid(), signal.SIGKILL))
        function(*args, **kwargs)

    with tempfile.TemporaryDirectory() as results:
        assert _exit_codes(count, results, doomed, (), {})[0] == -signal.SIGKILL


def host_folder(hosts):
    """The folder of this process's host. `hosts` has a letter for each process."""
    return f"host-{hosts[int(os.environ.get('RANK', 0))]}"


def lose_host(name):
    shutil.rmtree(f"host-{name}")


def fail_save(place):
    def fail():
        raise OSError("the disk has gone")

    at_save(place, fail)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def whole(state):
    """Returns a copy of a state in which every tensor is whole, and is a NumPy array."""
    if isinstance(state, dict):
        return {key: whole(own) for key, own in state.items()}
    if isinstance(state, list | tuple):
        return [whole(own) for own in state]
    if not isinstance(state, torch.Tensor):
        return state
    full = state.full_tensor() if hasattr(state, "full_tensor") else state
    return full.detach().numpy().copy()


def names(directory):
    return sorted(os.listdir(directory))


def main(*scenarios):
    """Runs each scenario, or those that the arguments name, in a directory of its own."""
    top, *chosen = sys.argv[1:]
    for scenario in scenarios:
        if scenario.__name__ in chosen or not chosen:
            Path(top, scenario.__name__).mkdir()
            os.chdir(Path(top, scenario.__name__))
            print(scenario.__name__, flush=True)
            scenario()
