"""Finds and watches the tensors that only an optimizer's step changes, for `overlap=True`."""

from collections.abc import Iterator
from typing import Any

import torch

from shardpoint._core.overlap import Overlap, Span
from shardpoint._frameworks.torch.flattening import ORDINARY_CLASSES, plain_parts
from shardpoint._frameworks.torch.guards import install_guards

# A GPU's other tensors are cloned there, up to this size in all, so that the host need not wait.
MAX_CLONED_BYTES = 64 << 20
EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def _hooked(optimizer: Any) -> torch.optim.Optimizer | None:
    """Returns the optimizer, or the one that it wraps, if all its writes come after our hook."""
    if not getattr(type(optimizer).step, "hooked", False):
        inner = vars(optimizer).get("optimizer")
        return _hooked(inner) if isinstance(inner, torch.optim.Optimizer) else None
    # A CUDA graph replays a captured step without any hook. An optimizer with a `train` method, as
    # the schedule-free ones have, changes its parameters there.
    is_captured = any(group.get("capturable") for group in optimizer.param_groups)
    return None if is_captured or hasattr(optimizer, "train") else optimizer


def _renormalized(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yields the parameters that the forward pass of PyTorch's own layers writes to."""
    modules: list[Any] = [model]
    while modules:
        module = modules.pop()
        if module is not None:
            modules.extend(module._modules.values())
            if isinstance(module, EMBEDDINGS) and module.max_norm is not None:
                yield module.weight


def _stepped_tensors(objects: list[Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for given in objects:
        if not isinstance(given, torch.optim.Optimizer) or not (optimizer := _hooked(given)):
            continue
        for group in optimizer.param_groups:
            # No step changes a parameter without a gradient, so something else may.
            found += [own for own in group["params"] if own.requires_grad]
        # `ZeroRedundancyOptimizer` keeps its state in an inner optimizer.
        for state in vars(optimizer).get("optim", optimizer).state.values():
            if isinstance(state, dict):
                found += [own for own in state.values() if isinstance(own, torch.Tensor)]
    return found


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill the `nbytes` from its address, and its writes are counted."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
        return False
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


class SteppedTensors:
    """The `Watch` of the parameters and the state of a tree's optimizers."""

    def __init__(self, tree: Overlap) -> None:
        self._cloned_bytes = 0
        # A wrapper, such as a DTensor, has a version counter beside those of its inner tensors.
        self._tensors: list[torch.Tensor] = []
        self.spans: list[Span] = []
        models = [own for own in tree.objects if isinstance(own, torch.nn.Module)]
        written = [part for own in models for w in _renormalized(own) for part in plain_parts(w)]
        # Under FSDP1 such a weight is a view of the parameter that is stepped.
        avoided = {own.untyped_storage()._cdata for own in written}
        for tensor in _stepped_tensors(tree.objects):
            is_ordinary = type(tensor) in ORDINARY_CLASSES
            for part in (tensor,) if is_ordinary else plain_parts(tensor):
                if type(part) not in ORDINARY_CLASSES or not _is_dense(part):
                    continue
                if avoided and part.untyped_storage()._cdata in avoided:
                    continue
                span = part.data_ptr(), part.nbytes
                self._tensors += (part,) if is_ordinary else (part, tensor)
                self.spans += (span,) if is_ordinary else (span, span)
        self._versions = [tensor._version for tensor in self._tensors]
        if self.spans:
            install_guards()

    def changed(self) -> list[Span]:
        watched = zip(self._tensors, self._versions, self.spans, strict=True)
        return [span for tensor, version, span in watched if tensor._version != version]

    def stream_of(self, gpu: int) -> int:
        handle: int = torch.cuda.current_stream(gpu).cuda_stream
        return handle

    def copy_within_gpu(self, owner: object, address: int, size: int) -> tuple[object, int] | None:
        if not isinstance(owner, torch.UntypedStorage):
            return None
        if self._cloned_bytes + size > MAX_CLONED_BYTES:
            return None
        self._cloned_bytes += size
        whole = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
        start = address - owner.data_ptr() if size else 0
        clone = whole[start : start + size].clone()
        return clone, clone.data_ptr()
