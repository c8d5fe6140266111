"""Modules, optimizers and other objects that have a `state_dict`."""

import functools
import sys
from collections.abc import Callable
from typing import Any


class Guide:
    """Stands for an optimizer's state in a `like`, as a fresh optimizer has none yet.

    What was saved with the shape of its parameter is restored on that parameter's devices.
    """

    def __init__(self, parameters: dict[int, Any], state: Any, parameter: Any = None) -> None:
        self._parameters, self._state, self._parameter = parameters, state, parameter

    def member(self, key: Any) -> "Guide":
        state = self._state.get(key) if isinstance(self._state, dict) else None
        return Guide({}, state, self._parameters.get(key, self._parameter))

    def like(self, dtype: str, shape: list[int], may_grow: bool) -> Any:
        from shardpoint import _torch

        torch, own, parameter = sys.modules["torch"], self._state, self._parameter
        if isinstance(own, torch.Tensor):
            return own
        # A step count has no shape, and belongs on the host.
        if parameter is None or not shape or len(shape) != parameter.ndim:
            return None
        # An extent of 1 is that of a factored moment.
        pairs = zip(shape, parameter.shape, strict=True)
        if not all(old == new or may_grow and 1 < old < new for old, new in pairs):
            return None
        return torch.empty_like(parameter.detach(), dtype=_torch.dtype_of(dtype))


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _load(value: Any, state: Any, **options: bool) -> Any:
    value.load_state_dict(state, **options)
    return value


def open_stateful(value: Any, is_like: bool) -> tuple[Any, Callable[[Any], Any]]:
    """Its state, and what loads a restored one into it."""
    state, torch = value.state_dict(), sys.modules.get("torch")
    if is_like and torch and isinstance(value, torch.optim.Optimizer) and "state" in state:
        groups = zip(state["param_groups"], value.param_groups, strict=True)
        parameters = {
            index: parameter
            for saved, own in groups
            for index, parameter in zip(saved["params"], own["params"], strict=True)
        }
        state = {**state, "state": Guide(parameters, state["state"]), "param_groups": None}
    elif is_like and torch and isinstance(value, torch.nn.Module):
        # A copy into the meta device does nothing.
        if any(getattr(tensor, "is_meta", False) for tensor in state.values()):
            return state, functools.partial(_load, value, assign=True)
    return state, functools.partial(_load, value)
