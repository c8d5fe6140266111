"""Reads and loads the state of torchdata's loaders, without changing what they yield.

torchdata's loaders start to iterate when they are asked for their state, and draw a seed from the
global generator when they resume. Either would make a job differ from one that was never stopped.
They have no public way to avoid that, so this module uses some of their private names.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from shardpoint._core.rewinding import rewinding
from shardpoint._core.state import StateHandler, handler_for
from shardpoint._errors import Error

# A key that we add to the state of a `StatefulDataLoader` which has yet to draw its seed.
NOT_STARTED = "shardpoint_not_started"
# Another has the size of the job, and the number of shares into which its sampler cut the data.
SPLIT = "shardpoint_split"


def _loaded_class(module: str, name: str) -> tuple[type, ...]:
    """Returns the class for `isinstance`, or an empty tuple if its module is not imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return (kind,) if kind else ()


def _stateful_loader() -> tuple[type, ...]:
    return _loaded_class("torchdata.stateful_dataloader", "StatefulDataLoader")


def _node_loader() -> tuple[type, ...]:
    return _loaded_class("torchdata.nodes", "Loader")


def _attributes(value: object) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _find_loaders(value: object) -> list[Any]:
    """Returns `value` if it is one of torchdata's loaders, or else those among its attributes."""
    kinds = _stateful_loader() + _node_loader()
    if isinstance(value, kinds):
        return [value]
    found = {}
    for attribute in _attributes(value).values() if kinds else ():
        members = attribute if isinstance(attribute, dict | list | tuple) else [attribute]
        for member in members.values() if isinstance(members, dict) else members:
            if not isinstance(member, kinds):
                # The container may be a long list of samples, so the search ends early.
                break
            found[id(member)] = member
    return list(found.values())


def _samplers(loader: Any) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def _split_of(value: Any) -> list[int] | None:
    """What `SPLIT` holds, if `value` is a `StatefulDataLoader` with a distributed sampler."""
    dist = sys.modules["torch"].distributed
    samplers = _samplers(value) if isinstance(value, _stateful_loader()) else ()
    for shares in (getattr(sampler, "num_replicas", None) for sampler in samplers):
        if isinstance(shares, int):
            is_job = dist.is_available() and dist.is_initialized()
            return [dist.get_world_size() if is_job else 1, shares]
    return None


def _without_split(value: Any, state: Any) -> Any:
    """Refuses a position in other shares. A job of another size has had to choose already."""
    if not isinstance(state, dict) or SPLIT not in state:
        return state
    processes, shares = state[SPLIT]
    own = _split_of(value)
    if own and own[0] == processes and own[1] != shares:
        raise Error(
            f"the loader was saved with its data cut into {shares} shares, and now has {own[1]}, "
            "so its position stands for other rows; leave it out of `like`, and give `partial`",
            "Mismatch",
        )
    return {key: item for key, item in state.items() if key != SPLIT}


def _first_state(loader: Any) -> dict[str, Any]:
    """Gets a `StatefulDataLoader`'s state before its first batch, from a throwaway iterator."""
    parts = [_attributes(part) for part in [loader.dataset, *_samplers(loader)]]
    copies = [dict(part) for part in parts]
    try:
        with rewinding([loader.generator, *(item for part in parts for item in part.values())]):
            iterator = loader._get_iterator()
            state = iterator.state_dict()
            if loader.num_workers:
                iterator._shutdown_workers()
    finally:
        for part, before in zip(parts, copies, strict=True):
            part.clear()
            part.update(before)
    return {**state, NOT_STARTED: True}


class _FakeIterator:
    """Takes the place of a loader's iterator while the loader is asked for its state."""

    def __init__(self, state_dict: Callable[[], Any]) -> None:
        self.state_dict = state_dict


@contextlib.contextmanager
def _replacing(loader: Any, name: str, state_dict: Callable[[], Any]) -> Iterator[None]:
    before = getattr(loader, name)
    setattr(loader, name, _FakeIterator(state_dict))
    try:
        yield
    finally:
        setattr(loader, name, before)


@contextlib.contextmanager
def _undisturbed(loader: Any) -> Iterator[None]:
    """Makes `loader.state_dict()` change nothing of what the loader will yield."""
    if isinstance(loader, _stateful_loader()):
        own: Any = loader
        if own._iterator is not None:
            yield
            return
        with _replacing(own, "_iterator", lambda: own.next_iter_state or _first_state(own)):
            yield
    elif loader._next_iter_state_dict is not None:
        with _replacing(loader, "_it", lambda: loader._next_iter_state_dict):
            yield
    elif loader._it is not None:
        yield
    else:
        with rewinding():
            yield
        if loader._it is not None:
            # The loader has made an iterator to tell its state, which would ignore a state that is
            # loaded later.
            loader._next_iter_state_dict = loader._it.state_dict()
            loader._iter_for_state_dict = False


def _resume(loader: Any) -> Any:
    """Makes the first iterator after a restore, and leaves each generator as it was at the save."""
    import torch

    del loader._get_iterator
    state = loader.next_iter_state
    generator = loader.generator
    if state is None:
        return loader._get_iterator()
    with contextlib.ExitStack() as undo:
        if NOT_STARTED not in state:
            # The job that saved had drawn this epoch's seed already.
            undo.callback(setattr, loader, "generator", generator)
            loader.generator = torch.Generator()
            if not hasattr(loader.dataset, "load_state_dict"):
                # Such a dataset may be read again up to where it was.
                undo.enter_context(rewinding())
        elif loader.num_workers and generator is None:
            # The workers' seed is the next that the global generator gives, and not the saved one.
            with rewinding():
                seed = torch.empty((), dtype=torch.int64).random_().item()
            loader.next_iter_state = copy.deepcopy(state)
            loader.next_iter_state["_snapshot"]["_main_snapshot"]["_base_seed"] = seed
        iterator = loader._get_iterator()
    if iterator._finished:
        # The epoch had ended, so its position must not be where the next one begins.
        for sampler in _samplers(loader):
            if getattr(sampler, "next_yielded", None) is not None:
                sampler.next_yielded = None
    shuffles = (getattr(sampler, "generator", None) for sampler in _samplers(loader))
    if generator is not None and not loader.num_workers and generator in shuffles:
        # The sampler has set the loader's generator back to repeat the epoch's shuffle. The saved
        # job also drew the iterator's base seed from it afterwards, so that draw is repeated too.
        torch.empty((), dtype=torch.int64).random_(generator=generator)
    return iterator


def _prepare_to_resume(loader: Any) -> None:
    """Makes a loader that has just been loaded begin its next iteration from that state."""
    if isinstance(loader, _stateful_loader()):
        # The iterator cannot be made now, since the script may yet call `set_epoch`.
        vars(loader)["_get_iterator"] = functools.partial(_resume, loader)
    else:
        loader._iter_for_state_dict &= loader._next_iter_state_dict is None


def _would_start_workers(value: Any) -> bool:
    """Whether it is a loader of torchdata's that must start workers to tell its state."""
    if isinstance(value, _stateful_loader()):
        own: Any = value
        return bool(own.num_workers) and own._iterator is None
    return isinstance(value, _node_loader()) and vars(value)["_it"] is None


def open_loaders(
    value: Any, read: Callable[[], Any], load: Callable[[Any], object], is_like: bool
) -> tuple[Any, StateHandler] | None:
    """Returns the state and the handler of a torchdata loader, or of an object that holds some."""
    loaders = _find_loaders(value)
    if not loaders:
        return None

    def load_and_prepare(state: Any) -> None:
        load(_without_split(value, state))
        for loader in loaders:
            _prepare_to_resume(loader)

    handler = handler_for(value, load_and_prepare)
    handler.is_per_process = True
    if is_like and _would_start_workers(value):
        return None, handler
    with contextlib.ExitStack() as undo:
        if is_like:
            undo.enter_context(rewinding())
        for loader in loaders:
            undo.enter_context(_undisturbed(loader))
        state = read()
    split = None if is_like or not isinstance(state, dict) else _split_of(value)
    return state if split is None else {**state, SPLIT: split}, handler
