"""The `ArrayAdapter` of PyTorch's tensors."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from shardpoint._core import digest
from shardpoint._core.arrays import (
    Allocator,
    ArrayKind,
    Bytes,
    DigestingSource,
    Index,
    Leaf,
    Memory,
    RestoreTarget,
    Reuse,
    SavedArray,
    ShardData,
    encode_kind,
    extents,
)
from shardpoint._core.boxes import BOXES_ADAPTER
from shardpoint._core.writable import is_writable
from shardpoint._errors import Error
from shardpoint._frameworks.numpy import arrays as numpy_arrays
from shardpoint._frameworks.torch import flattening
from shardpoint._frameworks.torch.flattening import ORDINARY_CLASSES, is_dtensor, local_tensor
from shardpoint._frameworks.torch.sharded_tensor import ShardedBoxes, is_sharded_tensor

LAZY_CLASSES = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)

DIGEST_PIECE_BYTES = 16 << 20


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"PyTorch has no dtype {name}", "Unsupported")
    return dtype


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a lazy module, and has no shape yet."""
    return isinstance(tensor, LAZY_CLASSES)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several of its elements share one address, as after `expand`."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and any(extent > 1 and not stride for extent, stride in axes)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in a storage of its own."""
    if type(tensor) in ORDINARY_CLASSES:
        return not tensor.is_nested and tensor.layout is torch.strided
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not (is_wrapper or is_lazy(tensor) or tensor.is_nested) and tensor.layout == torch.strided
    )


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors with the same elements, even on the meta device."""
    local = local_tensor(tensor)
    if not _is_plain(local):
        is_composite = flattening.can_flatten(local)
        return (memory_key(flattening.plain_parts(local)[0]),) if is_composite else id(tensor)
    start = local.data_ptr() if not local.is_meta else 0
    place = start or (local.untyped_storage()._cdata, local.storage_offset())
    return place, local.shape, local.stride()


def is_read_only(tensor: torch.Tensor) -> bool:
    local = local_tensor(tensor)
    # A storage that can be resized is PyTorch's own, and not a mapping of a file.
    if not _is_plain(local) or not local.is_cpu or local.untyped_storage().resizable():
        return False
    return bool(local.numel()) and not is_writable(local.data_ptr())


def needs_memory(tensor: torch.Tensor) -> bool:
    """Whether a restore cannot fill it in place, and must give it new memory."""
    return tensor.is_meta or is_read_only(tensor)


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two tensors bit for bit. Of DTensors, only this process's shards are compared."""
    pairs = zip(flattening.plain_parts(first), flattening.plain_parts(second), strict=True)
    return all(torch.equal(_to_bytes(a.detach()), _to_bytes(b.detach())) for a, b in pairs)


def _gpu(tensor: torch.Tensor) -> int | None:
    """Returns the number of the NVIDIA GPU that holds the tensor, if one does."""
    return tensor.get_device() if tensor.is_cuda and not torch.version.hip else None


def _wait_if_pinned(tensor: torch.Tensor) -> None:
    """Waits for the GPUs if a copy with `non_blocking=True` may still be using this host memory."""
    if torch.cuda.is_initialized() and tensor.is_pinned():  # type: ignore[no-untyped-call]
        # A wait for a GPU that the process does not use would take some of its memory.
        is_used = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
        for gpu in filter(is_used, range(torch.cuda.device_count())):
            torch.cuda.synchronize(gpu)


def _wait_for_gpu(tensor: torch.Tensor) -> None:
    """Waits for every stream, since the job and the threads that copy pieces may have others."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def _unwrapped_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that has the elements of a subclass, or refuses the subclass."""
    tensor = flattening.unwrapped(tensor)
    name = type(tensor).__name__
    if flattening.can_flatten(tensor):
        raise Error(
            f"its elements lie in a {name}, which is supported here only in a model or an "
            "optimizer; put that itself into the tree, and not its `state_dict()`",
            "Unsupported",
        )
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper and not tensor.is_nested:
        message = f"a {name} is not supported, as it has no `__tensor_flatten__`"
        raise Error(f"{message}; make it a plain tensor")
    return tensor


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that has its elements, if those can be read and filled."""
    if type(tensor) not in ORDINARY_CLASSES:
        tensor = _unwrapped_subclass(tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error("a sparse, nested or quantized tensor is not supported; make it a plain one")
    if tensor.is_meta:
        raise Error("it is on the meta device, and so has no memory; call `to_empty` first")
    return tensor


def _memory(tensor: torch.Tensor) -> Memory | None:
    """Returns `None` if only PyTorch can get at its values."""
    gpu = _gpu(tensor)
    if tensor.is_cpu:
        _wait_if_pinned(tensor)
    is_contiguous = tensor.is_contiguous()
    is_reachable = tensor.is_cpu if gpu is None else is_contiguous
    if not is_reachable or tensor.is_conj() or tensor.is_neg():
        _wait_for_gpu(tensor)
        return None
    shape = tensor.shape
    strides = None if is_contiguous else tensor.stride()
    # How many elements of the storage the tensor spans.
    reach = tensor.numel()
    if strides and reach:
        reach = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    storage = tensor.untyped_storage()
    # FSDP frees the memory of a tensor and leaves its shape.
    if reach and storage.nbytes() < (int(tensor.storage_offset()) + reach) * tensor.itemsize:
        raise Error("its storage has been freed or shrunk")
    return Memory(storage, tensor.data_ptr(), shape, strides, gpu)


def _to_bytes(tensor: torch.Tensor) -> torch.Tensor:
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    packed.view(tensor.shape).copy_(tensor)
    return packed.view(torch.uint8)


def _read(tensor: torch.Tensor, index: Index) -> Bytes:
    return _to_bytes(tensor[index]).numpy()


def _write(tensor: torch.Tensor, index: Index, piece: bytearray) -> None:
    with torch.inference_mode():
        tensor[index].copy_(torch.frombuffer(piece, dtype=tensor.dtype).view(extents(index)))
    # The kernel that puts the elements in their places has only been queued.
    _wait_for_gpu(tensor)


def _digest_of(tensor: torch.Tensor) -> int:
    """Digests a few rows at a time, so that the temporary tensors stay small."""
    row_bytes = tensor.nbytes // len(tensor)
    # A multiple of 8 rows makes each piece begin at a whole word.
    rows = 8 * max(1, DIGEST_PIECE_BYTES // (8 * row_bytes))
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for first in range(0, len(tensor), rows):
        piece = tensor[first : first + rows]
        words = torch.zeros(-(-piece.nbytes // 8), dtype=torch.int64, device=tensor.device)
        words.view(torch.uint8)[: piece.nbytes].view(tensor.dtype).view(piece.shape).copy_(piece)
        start = first * row_bytes // 8
        positions = torch.arange(start, start + len(words), device=tensor.device)
        total += digest.of_words(words, positions)
    return digest.unsigned(total)


def _source(tensor: torch.Tensor) -> ShardData:
    tensor = _checked(tensor)
    if memory := _memory(tensor):
        return memory
    read = functools.partial(_read, tensor.detach())
    if tensor.nbytes < digest.MIN_BYTES:
        return read
    return DigestingSource(read, functools.partial(_digest_of, tensor.detach()))


def _sink(tensor: torch.Tensor) -> ShardData:
    tensor = _checked(tensor)
    if is_expanded(tensor):
        raise Error("`like` has an expanded tensor there, which cannot be written to")
    return _memory(tensor) or functools.partial(_write, tensor.detach())


def _leaf(tensor: torch.Tensor, data: Callable[[torch.Tensor], ShardData]) -> Leaf:
    """Describes a tensor. `data` is `_source` to read it, or `_sink` to fill it."""
    if type(tensor) not in ORDINARY_CLASSES and is_dtensor(inner := flattening.unwrapped(tensor)):
        # Importing DTensor is slow, and a program that has one has done so already.
        from shardpoint._frameworks.torch import dtensor

        return dtensor.leaf(inner, dtype_name(tensor.dtype), data)
    shards = [(0, data(tensor))]
    return Leaf(dtype_name(tensor.dtype), tensor.shape, shards)


@functools.cache
def _kind(cuda: bool, parameter: bool, requires_grad: bool, dtensor: bool) -> str:
    traits = {"parameter": parameter, "requires_grad": requires_grad, "dtensor": dtensor}
    return encode_kind("torch", cuda=cuda, **traits)


def describe(array: torch.Tensor) -> tuple[Leaf, str, bool]:
    # `python/src/leaf/torch.rs` does the same for most contiguous tensors.
    is_subclass = type(array) not in ORDINARY_CLASSES
    if is_subclass and is_sharded_tensor(array):
        return BOXES_ADAPTER.describe(ShardedBoxes(array))
    is_parameter = type(array) is not torch.Tensor and isinstance(array, torch.nn.Parameter)
    kind = _kind(
        array.is_cuda, is_parameter, array.requires_grad, is_subclass and is_dtensor(array)
    )
    return _leaf(array, _source), kind, True


def allocator(dtype: str, kind: ArrayKind) -> Allocator | None:
    if any(map(kind.get, ["cuda", "parameter", "requires_grad"])):
        return None
    make = functools.partial(torch.empty, dtype=dtype_of(dtype), device="cpu")
    return Allocator(make, torch.Tensor.data_ptr, numpy_arrays.MAPPED_BYTES)


def new_target(saved: SavedArray) -> RestoreTarget:
    dtype = dtype_of(saved.dtype)
    kind = saved.kind
    size = math.prod(saved.shape) * dtype.itemsize
    if kind.get("cuda") and not kind.get("dtensor") and torch.cuda.is_available():
        tensor = torch.empty(saved.shape, dtype=dtype, device="cuda")
    elif size < numpy_arrays.MAPPED_BYTES:
        tensor = torch.empty(saved.shape, dtype=dtype, device="cpu")
    else:
        storage = torch.frombuffer(
            numpy_arrays.map_memory(size), dtype=torch.uint8
        ).untyped_storage()
        # The tensor must not be a view, which autograd would treat differently.
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(saved.shape)

    def finish() -> torch.Tensor:
        # A copy of the checkpoint may have cast it to integers.
        learns = bool(kind.get("requires_grad")) and (dtype.is_floating_point or dtype.is_complex)
        if kind.get("parameter"):
            return torch.nn.Parameter(tensor, learns)
        return tensor.requires_grad_(learns)

    return RestoreTarget(_leaf(tensor, _sink), finish)


def _new_like(like: Any) -> RestoreTarget:
    is_parameter = isinstance(like, torch.nn.Parameter)
    if not is_dtensor(like) and not flattening.can_flatten(like):
        kind = {"parameter": is_parameter, "requires_grad": like.requires_grad}
        return new_target(SavedArray(dtype_name(like.dtype), tuple(like.shape), kind))
    device = like.device_mesh.device_type if is_dtensor(like) else "cpu"
    new = torch.empty_like(like.detach(), device=device)

    def finish() -> torch.Tensor:
        if is_parameter:
            return torch.nn.Parameter(new, like.requires_grad)
        return new.requires_grad_(like.requires_grad)

    return RestoreTarget(_leaf(new, _sink), finish)


def target_like(like: torch.Tensor, saved: SavedArray) -> RestoreTarget:
    if is_sharded_tensor(like):
        return BOXES_ADAPTER.target_like(ShardedBoxes(like), saved)
    if needs_memory(like):
        return _new_like(like)

    def finish() -> torch.Tensor:
        if not like.is_inference():
            torch.autograd.graph.increment_version(like)
        return like

    return RestoreTarget(_leaf(like, _sink), finish, functools.partial(_staged_target, like))


def _staged_target(like: torch.Tensor, tied_name: str | None) -> RestoreTarget:
    """Reads into new memory, because `like` overlaps an array that is restored already.

    If `like` is the very array named `tied_name`, the two saved arrays must be equal. Otherwise the
    values are copied into `like` at the end.
    """
    own: Any = like.detach()
    new: Any = torch.empty_like(own, memory_format=torch.contiguous_format)

    def finish() -> torch.Tensor:
        ours = local_tensor(own)
        theirs = local_tensor(new)
        if tied_name is None:
            with torch.inference_mode():
                ours.copy_(theirs)
        elif not have_same_bits(ours, theirs):
            message = (
                f"it is tied to {tied_name!r} in `like`, but they were saved with other values"
            )
            raise Error(message, "Mismatch")
        return like

    return RestoreTarget(_leaf(new, _sink), finish)


def reuse(array: torch.Tensor, is_in_iterable: bool) -> Reuse:
    if is_dtensor(array) or is_sharded_tensor(array):
        return "always"
    if is_in_iterable or is_lazy(array) or is_expanded(array):
        return "never"
    if is_read_only(array):
        raise Error(
            "it lies in read-only memory, to which `load_state_dict` may write; give the object a "
            "`clone()` of it first"
        )
    return "if_it_fits"


def placeholder_key(array: torch.Tensor) -> Hashable | None:
    return memory_key(array) if not is_sharded_tensor(array) and array.is_meta else None
