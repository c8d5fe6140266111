"""JAX's arrays and PRNG keys."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from shardpoint import _numpy
from shardpoint._errors import Error
from shardpoint._leaf import (
    Bytes,
    Data,
    Index,
    Kind,
    Leaf,
    Memory,
    Room,
    Saved,
    Shape,
    extents,
    kind_text,
)
from shardpoint._native import Sharding

# JAX packs these, and a checkpoint has a byte for each element.
PACKED = {"int2", "int4", "uint4", "float4_e2m1fn"}
# A smaller shard goes to a GPU by way of the host, which spares compiling a kernel for its shape.
DIRECT_BYTES = 1 << 20


class Placed(NamedTuple):
    sharding: Sharding | None
    # The number of each of this process's devices.
    numbers: dict[Any, int]


def _partition(spec: PartitionSpec) -> list[list[Any]]:
    return [[] if cut is None else list(cut) if isinstance(cut, tuple) else [cut] for cut in spec]


@functools.lru_cache(maxsize=4096)
def _place(sharding: Any, shape: Shape | None) -> Placed:
    if isinstance(sharding, NamedSharding):
        if sharding.spec.unreduced:
            raise Error("it is unreduced; reshard it first", "Unsupported")
        devices = list(sharding.mesh.devices.flat)
        axes = [(str(name), size) for name, size in sharding.mesh.shape.items()]
        ours = Sharding.partitioned(axes, [list(map(str, c)) for c in _partition(sharding.spec)])
    else:
        assert shape is not None
        held = sharding.devices_indices_map(shape)
        devices = list(held)
        regions = [[s.indices(n)[:2] for s, n in zip(held[d], shape, strict=True)] for d in devices]
        ours = Sharding.explicit(regions)
    numbers = {d: n for n, d in enumerate(devices) if d in sharding.addressable_devices}
    return Placed(None if len(devices) == 1 and numbers else ours, numbers)


def place(sharding: Any, shape: Shape) -> Placed:
    return _place(sharding, None if isinstance(sharding, NamedSharding) else shape)


def _gpu(device: Any, memory_kind: str | None) -> int | None:
    """The number of the GPU whose own memory that is, if it is NVIDIA's."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return device.local_hardware_id if is_cuda and memory_kind in (None, "device") else None


def _on_gpu(shard: Any, gpu: int | None) -> Memory | None:
    if gpu is None or shard.dtype.name in PACKED:
        return None
    layout = shard.format.layout
    if layout.tiling or layout.major_to_minor != tuple(range(shard.ndim)):
        return None
    return Memory(shard, shard.block_until_ready().unsafe_buffer_pointer(), shard.shape, None, gpu)


def _read(shard: jax.Array, has_x64: bool, index: Index) -> Bytes:
    # The setting belongs to a thread, and this one is not the caller's.
    with jax.enable_x64(has_x64):
        piece = jax.lax.dynamic_slice(shard, [part.start for part in index], extents(index))
        return _numpy.to_bytes(np.asarray(piece))


def _source(shard: Any, device: Any) -> Data:
    memory = _on_gpu(shard, _gpu(device, shard.sharding.memory_kind))
    if memory is None and device.platform == "cpu":
        # This is a view, which keeps the memory from being donated until the call has returned.
        memory = _numpy.memory_of(np.asarray(shard))
    return memory or functools.partial(_read, shard, shard.dtype.itemsize >= 8)


def is_key(array: Any) -> bool:
    is_plain = isinstance(array.dtype, np.dtype)
    return not is_plain and bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def leaf_of(array: Any) -> Leaf:
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise Error(f"a {type(array).__name__} has no values; save outside of `jax.jit`")
    if array.is_deleted():
        raise Error("it has been deleted, or donated")
    sharding, numbers = place(array.sharding, array.shape)
    if sharding is None:
        shards = [(0, _source(array, next(iter(numbers))))]
    else:
        shards = [(numbers[s.device], _source(s.data, s.device)) for s in array.addressable_shards]
        shards.sort(key=lambda shard: shard[0])
    dtype = _numpy.dtype_name(array.dtype)
    return Leaf(dtype, array.shape, shards, sharding, not array.is_fully_addressable)


@functools.lru_cache(maxsize=4096)
def _kind(sharding: Any, prng: str | None, weak: bool) -> str:
    mesh = None
    if isinstance(sharding, NamedSharding) and all(type(n) is str for n in sharding.mesh.shape):
        # Each process may have a mesh of its own, and all must give the same description.
        is_shared = jax.process_count() == 1 or not sharding.is_fully_addressable
        mesh = {
            "axes": list(sharding.mesh.shape.items()),
            "types": [kind.name for kind in sharding.mesh.axis_types],
            "devices": sharding.mesh.device_ids.flatten().tolist() if is_shared else None,
            "partition": _partition(sharding.spec),
            "memory": sharding.memory_kind,
        }
    return kind_text("jax", mesh=mesh, prng=prng, weak=weak)


def describe(array: Any) -> tuple[Leaf, str, bool]:
    if isinstance(array, jax.Array) and is_key(array):
        leaf, prng = leaf_of(jax.random.key_data(array)), jax.random.key_impl(array)
        if not isinstance(prng, str):
            raise Error(f"its generator {prng} has no name; save its `key_data`", "Unsupported")
        return leaf, _kind(array.sharding, prng, False), False
    return leaf_of(array), _kind(array.sharding, None, array.weak_type), False


@functools.lru_cache(maxsize=4096)
def _allocator(shape: Shape, dtype: Any, sharding: Any) -> Callable[[], Any]:
    row_major = Format(Layout(tuple(range(len(shape)))), sharding)
    allocate: Callable[[], Any] = jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=row_major)
    return allocate


def room(shape: Shape, dtype: Any, sharding: Any, layout: Any = None) -> Room:
    """Room for an array on `sharding`, or without one for an array that is on no device yet."""
    if sharding is None:
        host = _numpy.empty(shape, dtype)
        return Room(_numpy.leaf_to_fill(host), lambda: jax.device_put(host))
    ours, numbers = place(sharding, shape)
    shard_shape, held = sharding.shard_shape(shape), sharding.addressable_devices_indices_map(shape)
    is_direct = layout is None and math.prod(shard_shape) * dtype.itemsize >= DIRECT_BYTES
    shards: list[tuple[int, Data]] = []
    # Replicas that go by way of the host share its memory.
    hosts: dict[str, Any] = {}
    parts = []
    for device, number in numbers.items():
        single = SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        gpu = _gpu(device, sharding.memory_kind) if is_direct and dtype.name not in PACKED else None
        memory = None if gpu is None else _on_gpu(_allocator(shard_shape, dtype, single)(), gpu)
        region = repr(held[device])
        if memory:
            shards.append((number, memory))
        elif region not in hosts:
            hosts[region] = _numpy.empty(shard_shape, dtype)
            shards.append((number, _numpy.leaf_to_fill(hosts[region]).shards[0][1]))
        target = single if layout is None else Format(layout, single)
        parts.append((memory.owner if memory else hosts[region], target))

    def finish() -> jax.Array:
        arrays = [jax.device_put(part, target) for part, target in parts]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)

    return Room(Leaf(_numpy.dtype_name(dtype), shape, shards, ours, True), finish)


def _saved_sharding(kind: Kind) -> NamedSharding | None:
    """The one that it was saved on, if this job has those devices."""
    saved = kind.get("mesh")
    by_id = {device.id: device for device in jax.devices()}
    if not saved or not saved["devices"] or not by_id.keys() >= set(saved["devices"]):
        return None
    names, sizes = zip(*saved["axes"], strict=True) if saved["axes"] else ((), ())
    devices = np.array([by_id[number] for number in saved["devices"]]).reshape(sizes)
    mesh = Mesh(devices, names, tuple(AxisType[name] for name in saved["types"]))
    spec = PartitionSpec(*(tuple(cut) or None for cut in saved["partition"]))
    kinds = {memory.kind for memory in jax.local_devices()[0].addressable_memories()}
    memory = saved["memory"] if saved["memory"] in kinds else None
    return NamedSharding(mesh, spec, memory_kind=memory)


def _typed(plain: Room, prng: str | None, is_weak: bool) -> Room:
    def finish() -> Any:
        array: Any = plain.finish()
        if prng:
            return jax.random.wrap_key_data(array, impl=prng)
        if is_weak:
            # It decides the dtype of whatever is computed from the array.
            sharding = jax.typeof(array).sharding if array.committed else None
            return convert_element_type_p.bind(
                array, new_dtype=array.dtype, weak_type=True, sharding=sharding
            )
        return array

    return plain._replace(finish=finish)


def _checked(dtype: Any) -> Any:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        message = f"it is {dtype}, which JAX would cut to 32 bits; enable `jax_enable_x64`"
        raise Error(message, "Mismatch")
    return dtype


def new_room(saved: Saved) -> Room:
    dtype, kind = _checked(_numpy.dtype_of(saved.dtype)), saved.kind
    plain = room(saved.shape, dtype, _saved_sharding(kind))
    return _typed(plain, kind.get("prng"), bool(kind.get("weak")))


@functools.cache
def _key_data(dtype: Any) -> tuple[str, Shape]:
    """The name of a key's generator, and the shape of its data."""
    names = []

    def unwrap(key: jax.Array) -> jax.Array:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    shape = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype)).shape
    return names[0], shape


def room_like(like: Any, saved: Saved) -> Room:
    sharding, shape = like.sharding, tuple(like.shape)
    is_abstract = isinstance(like, jax.ShapeDtypeStruct)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        # `jax.eval_shape` gives a mesh without devices.
        mesh = jax.sharding.get_mesh()
        if not sharding.mesh.empty and mesh.empty:
            raise Error("its sharding in `like` has no devices; restore under `jax.set_mesh`")
        sharding = None if sharding.mesh.empty else NamedSharding(mesh, sharding.spec)
    elif not is_abstract and not like.committed and len(sharding.device_set) == 1:
        sharding = None
    if is_key(like):
        prng, data_shape = _key_data(like.dtype)
        if saved.kind.get("prng", prng) != prng:
            raise Error(f"it was saved as a key of {saved.kind['prng']}, not {prng}", "Mismatch")
        return _typed(room(shape + data_shape, np.dtype(np.uint32), sharding), prng, False)
    layout = like.format.layout if is_abstract and sharding is like.sharding else None
    plain = room(shape, _checked(like.dtype), sharding, layout)
    is_same = saved.kind.get("library") == "jax" and saved.dtype == plain.leaf.dtype
    return _typed(plain, None, bool(saved.kind.get("weak")) if is_same else like.weak_type)
