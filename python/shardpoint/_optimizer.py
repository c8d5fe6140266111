"""What stands for the state of a PyTorch optimizer in a `like`, as a fresh one has none yet."""

import sys
from typing import Any

from shardpoint._errors import Error

# PyTorch's other optimizers keep, beside scalars, only tensors that are shaped like a parameter.
IRREGULAR = ("Adafactor", "LBFGS")


class Guide:
    """Follows what was saved, down from a place at which the optimizer has `own`."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def _own_member(self, key: Any) -> Any:
        if isinstance(self.own, list):
            return self.own[key] if key in range(len(self.own)) else None
        return self.own.get(key) if isinstance(self.own, dict) else None

    def member(self, key: Any) -> "Guide":
        raise NotImplementedError

    def like(self, dtype: str, shape: list[int], may_grow: bool) -> Any:
        """For an array that was saved here. `None` means as it was."""

    def check(self, saved: Any) -> None:
        """For a part that has no arrays."""


class Groups(Guide):
    """PyTorch pairs states and parameters by position alone, and only once all is filled."""

    def __init__(self, own: Any, key: Any = None) -> None:
        super().__init__(own)
        self._key = key

    def member(self, key: Any) -> Guide:
        return Groups(self._own_member(key), key)

    def check(self, saved: Any) -> None:
        own, key = self.own, self._key
        if isinstance(saved, list) and isinstance(own, list) and key in (None, "params"):
            if len(saved) != len(own):
                what = "parameters in a group" if key else "groups"
                message = f"it was saved with {len(saved)} {what}, and has {len(own)}"
                raise Error(message, "Mismatch")
        if key == "param_names" and own and saved != own and sorted(saved) == sorted(own):
            raise Error("it was saved with its parameters in another order", "Mismatch")
        if isinstance(saved, dict) or key is None and isinstance(saved, list):
            for name, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
                self.member(name).check(item)


class Moments(Guide):
    """What was saved with the shape of its parameter is restored on that parameter's devices."""

    def __init__(self, own: Any, parameters: Any, is_elementwise: bool) -> None:
        """`parameters` has them by number, until it is the one that this state belongs to."""
        super().__init__(own)
        self._parameters, self._is_elementwise = parameters, is_elementwise

    def member(self, key: Any) -> Guide:
        parameters = self._parameters
        parameter = parameters.get(key) if isinstance(parameters, dict) else parameters
        return Moments(self._own_member(key), parameter, self._is_elementwise)

    def like(self, dtype: str, shape: list[int], may_grow: bool) -> Any:
        from shardpoint import _torch

        torch, parameter = sys.modules["torch"], self._parameters
        if isinstance(self.own, torch.Tensor) and self.own.numel():
            return self.own
        # A step count has no shape, and belongs on the host.
        if not isinstance(parameter, torch.Tensor) or not shape:
            return None
        # In other optimizers, an extent of 1 is that of a factored moment.
        pairs = zip(shape, parameter.shape, strict=False)
        fits = all(old == new or may_grow and 1 < old < new for old, new in pairs)
        if self._is_elementwise or fits and len(shape) == parameter.ndim:
            return torch.empty_like(parameter.detach(), dtype=_torch.dtype_of(dtype))
        return None


def guided(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
    parameters = {
        index: parameter
        for saved, own in groups
        for index, parameter in zip(saved["params"], own["params"], strict=True)
    }
    if any(parameter.is_meta for parameter in parameters.values()):
        raise Error("its parameters are on the meta device; call the model's `to_empty` first")
    kind = type(optimizer)
    is_own = kind.__module__.startswith("torch.optim.")
    moments = Moments(state["state"], parameters, is_own and kind.__name__ not in IRREGULAR)
    return {**state, "state": moments, "param_groups": Groups(state["param_groups"])}
