"""Saves and fills a dict by the rules of PyTorch's distributed checkpoint.

A `Stateful` at the top of the dict stands for its `state_dict`. A load fills the keys that the dict
has, in place, and casts to the dtypes that it has.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

from shardpoint._errors import Error


def _is_opened_here(value: object) -> bool:
    """Whether its `state_dict` goes into the tree.

    A module or an ordinary optimizer goes in itself, so that a fresh optimizer gets its state.
    """
    if isinstance(value, torch.optim.Optimizer):
        return not type(value).state_dict.__module__.startswith("torch.")
    return isinstance(value, Stateful) and not isinstance(value, torch.nn.Module)


def tree_of(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state_dict, Mapping):
        raise Error(f"`state_dict` is a {type(state_dict).__name__}, but must be a dict")
    # A `state_dict` may run collectives, so every process calls them in the same order.
    keys = sorted((key for key, own in state_dict.items() if _is_opened_here(own)), key=str)
    return {**state_dict, **{key: state_dict[key].state_dict() for key in keys}}


def _merge(own: Any, restored: Any) -> Any:
    """Puts restored values into the containers that the program has, and may have kept."""
    if own is restored:
        return own
    if isinstance(own, MutableMapping) and isinstance(restored, Mapping):
        for key, value in restored.items():
            own[key] = _merge(own.get(key), value)
        return own
    if isinstance(own, list) and isinstance(restored, list) and len(own) == len(restored):
        own[:] = map(_merge, own, restored)
        return own
    return restored


def fill(
    state_dict: MutableMapping[str, Any],
    restore: Callable[..., Any],
    path: str | int,
    allow_missing: bool = False,
) -> None:
    """Loads `state_dict` from `path`. `restore` is that of the package or of a checkpointer.

    With the `restore` of a run, `path` is the number of a step.
    """
    like = tree_of(state_dict)
    restored = restore(
        path, like, partial=True, allow_cast=True, allow_missing=allow_missing, choose=0
    )
    for key in sorted(like, key=str):
        value = _merge(like[key], restored[key])
        if _is_opened_here(state_dict[key]):
            state_dict[key].load_state_dict(value)
        else:
            state_dict[key] = value
