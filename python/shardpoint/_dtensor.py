"""Which part of a DTensor each process holds."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardpoint._errors import Error
from shardpoint._leaf import Data, Leaf, Shape
from shardpoint._native import Sharding

Axes = list[tuple[str, int]]


def _axes(mesh: DeviceMesh, names: list[str]) -> tuple[Axes, list[int]]:
    """The axes of the mesh that `mesh` is a slice of, and its ranks in row-major order.

    The other slices hold replicas, as those of tensor parallelism do under data parallelism.
    """
    ranks: list[int] = mesh._get_root_mesh().mesh.flatten().tolist()
    position = {rank: at for at, rank in enumerate(ranks)}
    own = torch.tensor([position[rank] for rank in mesh.mesh.flatten().tolist()], device="cpu")
    grid = own.view(mesh.mesh.shape)
    steps = {
        name: set(grid.diff(dim=dim).flatten().tolist()) or {1} for dim, name in enumerate(names)
    }
    axes: Axes = []
    covered = 1
    for name, size in sorted(zip(names, grid.shape, strict=True), key=lambda a: min(steps[a[0]])):
        stride = min(steps[name]) if size > 1 else covered
        if len(steps[name]) > 1 or stride < covered or stride % covered:
            raise Error("its device mesh is not a regular slice of its parent", "Unsupported")
        axes += [(f"replica {len(axes)}", stride // covered)] * (stride > covered)
        axes.append((name, size))
        covered = stride * size
    axes += [(f"replica {len(axes)}", len(ranks) // covered)] * (len(ranks) > covered)
    return axes[::-1], ranks


class Placed(NamedTuple):
    sharding: Sharding
    # This process's device and the shape of its shard, if it is in the mesh.
    own: tuple[int, Shape] | None


@functools.lru_cache(maxsize=4096)
def _place(mesh: DeviceMesh, placements: Any, shape: Shape, rank: int) -> Placed:
    names = list(mesh.mesh_dim_names or (f"dim {dim}" for dim in range(mesh.ndim)))
    partition: list[list[str]] = [[] for _ in shape]
    sizes = dict(zip(names, mesh.shape, strict=True))
    for name, placement in reversed(list(zip(names, placements, strict=True))):
        if isinstance(placement, _StridedShard):
            # FSDP cuts what tensor parallelism has left, though its axis comes first.
            cuts = partition[placement.dim]
            before = [math.prod(sizes[n] for n in cuts[:count]) for count in range(len(cuts) + 1)]
            if placement.split_factor not in before:
                raise Error(f"with {placements}, a shard is not one box of it", "Unsupported")
            cuts.insert(before.index(int(placement.split_factor)), name)
        elif isinstance(placement, Shard):
            partition[placement.dim].insert(0, name)
        elif not placement.is_replicate():
            raise Error(f"its placement is {placement}; redistribute it first", "Unsupported")
    axes, ranks = _axes(mesh, names)
    sharding = Sharding.nested(axes, partition, shape)
    if rank not in ranks:
        return Placed(sharding, None)
    device = ranks.index(rank)
    return Placed(sharding, (device, tuple(sharding.shape_of(device, shape))))


def leaf(tensor: Any, dtype: str, data: Callable[[torch.Tensor], Data]) -> Leaf:
    shape = tuple(tensor.shape)
    sharding, own = _place(tensor.device_mesh, tuple(tensor.placements), shape, dist.get_rank())
    if own is None:
        return Leaf(dtype, shape, [], sharding, is_local=True)
    device, shard_shape = own
    with torch.no_grad():
        local = tensor.to_local()
    # The result of a collective that may not have ended.
    local = local.wait() if hasattr(local, "wait") else local
    if 0 in shard_shape and not local.numel():
        # PyTorch gives an empty shard any empty shape.
        local = local.new_empty(shard_shape)
    if local.shape != shard_shape:
        raise Error(
            f"its local shape is {tuple(local.shape)}, but its placements give {shard_shape}"
        )
    return Leaf(dtype, shape, [(device, data(local))], sharding, is_local=True)
