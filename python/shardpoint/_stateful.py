"""Modules, optimizers and other objects that have a `state_dict`."""

import copy
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from shardpoint._errors import Error
from shardpoint._optimizer import guided


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _load(value: Any, state: Any, /) -> Any:
    value.load_state_dict(state)
    return value


def _load_from_meta(module: Any, state: Any, /) -> Any:
    """A copy into the meta device does nothing, and new parameters would be tied to none."""
    torch = sys.modules["torch"]
    first_names: dict[int, str] = {}
    for name, own in module.state_dict(keep_vars=True).items():
        new = state.get(name)
        if id(own) in first_names and not new.is_meta and not torch.equal(own, new):
            first = first_names[id(own)]
            message = f"{name!r} is tied to {first!r}, but they were saved with other values"
            raise Error(message, "Mismatch")
        if getattr(own, "is_meta", False) and isinstance(new, torch.Tensor) and not new.is_meta:
            is_parameter = isinstance(own, torch.nn.Parameter)
            real = torch.nn.Parameter(new, own.requires_grad) if is_parameter else new.detach()
            vars(real).update(vars(own))
            torch.utils.swap_tensors(own, real)
            first_names[id(own)] = name
    module.load_state_dict(state)
    tensors = [*module.named_parameters(), *module.named_buffers()]
    if names := [name for name, tensor in tensors if tensor.is_meta]:
        logging.getLogger("shardpoint").warning("%s were not saved, and are still on meta", names)
    return module


def _is_unsized(value: Any) -> bool:
    """Whether it is an array that has yet to get its shape, as in a lazy module or a buffer."""
    torch = sys.modules.get("torch")
    is_lazy = torch is not None and torch.nn.parameter.is_lazy(value)
    return is_lazy or hasattr(value, "dtype") and 0 in getattr(value, "shape", ())


def open_stateful(value: Any, is_like: bool) -> tuple[Any, Callable[[Any], Any]]:
    """Its state, and what loads a restored one into it."""
    state, load, torch = value.state_dict(), _load, sys.modules.get("torch")
    if not is_like or not isinstance(state, dict):
        return state, functools.partial(load, value)
    if torch and isinstance(value, torch.optim.Optimizer) and "state" in state:
        state = guided(value, state)
    elif torch and isinstance(value, torch.nn.Module):
        if any(getattr(tensor, "is_meta", False) for tensor in state.values()):
            load = _load_from_meta
    if unsized := [key for key, item in state.items() if _is_unsized(item)]:
        state = copy.copy(state)
        state.update(dict.fromkeys(unsized))
    return state, functools.partial(load, value)
