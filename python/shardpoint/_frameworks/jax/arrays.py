"""The `ArrayAdapter` of JAX's arrays and PRNG keys.

A save reads each shard where it lies if that is the host or an NVIDIA GPU, and otherwise asks JAX
for one piece at a time. JAX's arrays cannot change, so a restore always fills new memory, and makes
the array from that afterwards.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh

from shardpoint import _native
from shardpoint._core import digest
from shardpoint._core.arrays import (
    ArrayKind,
    Bytes,
    DigestingSource,
    Index,
    Leaf,
    Memory,
    RestoreTarget,
    Reuse,
    SavedArray,
    Shape,
    ShardData,
    encode_kind,
    extents,
)
from shardpoint._core.framework import current_job
from shardpoint._errors import Error
from shardpoint._frameworks.jax import provenance, shardings
from shardpoint._frameworks.numpy import arrays as numpy_arrays

# JAX packs several elements of these dtypes into a byte, and a checkpoint has a byte for each.
PACKED_DTYPES = {"int2", "int4", "uint4", "float4_e2m1fn"}
# A smaller shard goes to a GPU by way of the host, which spares compiling a kernel for its shape.
DIRECT_BYTES = 1 << 20
ABSTRACT_CLASSES = (jax.core.Tracer, jax.ShapeDtypeStruct)
NO_MESH = Mesh(np.empty((), object), ())
# Newer releases of JAX deprecate the class, and older ones lack the function.
single_device: Callable[..., Any] = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


def _outside_mesh() -> contextlib.AbstractContextManager[object]:
    """Leaves the mesh of `jax.set_mesh`, under which JAX refuses to compute on other devices."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(NO_MESH) if is_set else contextlib.nullcontext()


def _calling_outside_mesh(finish: Callable[[], object]) -> Callable[[], object]:
    def run() -> object:
        with _outside_mesh():
            return finish()

    return run


def _gpu(device: Any, memory_kind: str | None) -> int | None:
    """Returns the device's number if it is an NVIDIA GPU, and that memory is the GPU's own."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return device.local_hardware_id if is_cuda and memory_kind in (None, "device") else None


def _custom_layout(array: Any) -> Any:
    """Returns its layout, unless that is plain row-major or left to JAX."""
    layout = array.format.layout
    if not isinstance(layout, Layout):
        return None
    is_row_major = not layout.tiling and layout.major_to_minor == tuple(range(array.ndim))
    return None if is_row_major else layout


def _on_gpu(shard: Any, gpu: int | None) -> Memory | None:
    """Waits for a shard on a GPU and returns its memory, or `None` if Rust cannot use that."""
    if gpu is None or shard.dtype.name in PACKED_DTYPES or _custom_layout(shard):
        return None
    address = shard.block_until_ready().unsafe_buffer_pointer()
    return Memory(shard, address, shard.shape, None, gpu, True)


def _read(shard: jax.Array, has_x64: bool, index: Index) -> Bytes:
    # `enable_x64` is a setting of each thread, and this thread is not the caller's.
    with jax.enable_x64(has_x64), _outside_mesh():
        piece = jax.lax.dynamic_slice(shard, [part.start for part in index], extents(index))
        return numpy_arrays.to_bytes(np.asarray(piece))


@jax.jit
def _signed_digest(shard: jax.Array) -> Any:
    flat = shard.reshape(-1)
    if jnp.iscomplexobj(flat):
        flat = jnp.stack([flat.real, flat.imag], -1).reshape(-1)
    elif flat.dtype == jnp.bool_:
        flat = flat.astype(jnp.uint8)
    bits = 8 * flat.dtype.itemsize
    count = 64 // bits
    narrow = jax.lax.bitcast_convert_type(flat, np.dtype(f"uint{bits}"))
    narrow = jnp.pad(narrow, (0, -narrow.size % count))
    # Strided slices need no short last axis, which a TPU would pad many times over.
    parts = (narrow[n::count].astype(jnp.int64) << n * bits for n in range(count))
    words = functools.reduce(jnp.bitwise_or, parts)
    return digest.of_words(words, jnp.arange(words.size, dtype=jnp.int64))


def _digest_of(shard: jax.Array) -> int:
    with jax.enable_x64(True), _outside_mesh():
        return digest.unsigned(_signed_digest(shard))


def _callback_source(shard: Any) -> ShardData:
    """Returns a source that asks JAX for each piece of the shard."""
    read = functools.partial(_read, shard, shard.dtype.itemsize >= 8)
    is_on_device = shard.sharding.memory_kind in (None, "device")
    if not is_on_device or shard.dtype.name in PACKED_DTYPES or shard.nbytes < digest.MIN_BYTES:
        return read
    return DigestingSource(read, functools.partial(_digest_of, shard))


def _on_host(shard: Any) -> Memory | None:
    # While this view lives, JAX neither frees the memory nor reuses it for a donation.
    view = np.asarray(shard)
    if view.flags.c_contiguous and provenance.is_computed(shard):
        return Memory(view, view.ctypes.data, view.shape, None, None, True)
    return numpy_arrays.memory_of(view)


def _source(shard: Any, device: Any) -> ShardData:
    memory = _on_gpu(shard, _gpu(device, shard.sharding.memory_kind))
    if memory is None and device.platform == "cpu":
        memory = _on_host(shard)
    return memory or _callback_source(shard)


def _read_shards(shards: list[tuple[Index, Any]], dtype: Any, index: Index) -> Bytes:
    """Puts a piece of an array together from its distinct shards, each with the part it holds."""
    piece = np.empty(extents(index), dtype)
    for held, shard in shards:
        pairs = zip(index, held, strict=True)
        common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if any(extent <= 0 for extent in extents(common)):
            continue
        if isinstance(shard, np.ndarray):
            part = shard[_within(common, held)]
        else:
            read = _read(shard, dtype.itemsize >= 8, _within(common, held))
            part = read.view(dtype).reshape(extents(common))
        piece[_within(common, index)] = part
    return numpy_arrays.to_bytes(piece)


def _within(part: Index, whole: Index) -> Index:
    """Returns `part` relative to the start of `whole`."""
    pairs = zip(part, whole, strict=True)
    return tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)


def _whole_source(array: Any) -> ShardData:
    """Returns a source of all the elements of an array whose devices belong to this process."""
    distinct = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    if len(distinct) == 1:
        return _source(distinct[0].data, distinct[0].device)
    shards = []
    for shard in distinct:
        axes = zip(shard.index, array.shape, strict=True)
        held = tuple(slice(*part.indices(extent)[:2]) for part, extent in axes)
        is_on_host = shard.device.platform == "cpu"
        shards.append((held, np.asarray(shard.data) if is_on_host else shard.data))
    return functools.partial(_read_shards, shards, array.dtype)


def _has_other_processes() -> bool:
    """Whether this process is one of several, whether JAX knows of the others or not."""
    job = current_job(connect=False)
    return (job.count if job else _native.launched_processes()) > 1


def is_key(array: Any) -> bool:
    is_plain = isinstance(array.dtype, np.dtype)
    return not is_plain and bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _check_values(array: Any) -> None:
    if isinstance(array, ABSTRACT_CLASSES):
        raise Error(f"a {type(array).__name__} has no values; save outside of `jax.jit`")
    if array.is_deleted():
        raise Error("it has been deleted, or donated")


def leaf_of(array: Any) -> Leaf:
    """Describes the array with its sharding."""
    _check_values(array)
    dtype = numpy_arrays.dtype_name(array.dtype)
    if device := shardings.only_device(array.sharding):
        return Leaf(dtype, array.shape, [(0, _source(array, device))])
    sharding, numbers = shardings.place(array.sharding, array.shape)
    shards = [(numbers[s.device], _source(s.data, s.device)) for s in array.addressable_shards]
    shards.sort(key=lambda shard: shard[0])
    return Leaf(dtype, array.shape, shards, sharding, not array.is_fully_addressable)


def _leaf_in_tree(array: Any) -> Leaf:
    """Describes an array of a tree, with its sharding only if that covers the job.

    A sharding within one process says nothing of what the other processes hold. So such an array is
    saved with no sharding, and is compared between processes as NumPy's arrays are.
    """
    _check_values(array)
    if shardings.only_device(array.sharding):
        return leaf_of(array)
    if not array.is_fully_addressable and len(shardings.holders(array.sharding)) == 1:
        # The one process that holds it cannot tell that the others lack it, and gives no sharding.
        return Leaf(numpy_arrays.dtype_name(array.dtype), array.shape, [])
    if array.is_fully_addressable and len(array.sharding.device_set) > 1 and _has_other_processes():
        shardings.check_reduced(array.sharding)
        return Leaf(numpy_arrays.dtype_name(array.dtype), array.shape, [(0, _whole_source(array))])
    return leaf_of(array)


@functools.lru_cache(maxsize=4096)
def _kind(sharding: Any, prng: str | None, weak: bool) -> str:
    return encode_kind("jax", mesh=shardings.describe_mesh(sharding), prng=prng, weak=weak)


def describe(array: Any) -> tuple[Leaf, str, bool]:
    if isinstance(array, jax.Array) and is_key(array):
        with _outside_mesh():
            leaf = _leaf_in_tree(jax.random.key_data(array))
            prng = jax.random.key_impl(array)
        if not isinstance(prng, str):
            raise Error(f"its generator {prng} has no name; save its `key_data`", "Unsupported")
        return leaf, _kind(array.sharding, prng, False), False
    return _leaf_in_tree(array), _kind(array.sharding, None, array.weak_type), False


@functools.lru_cache(maxsize=4096)
def _allocator(shape: Shape, dtype: Any, sharding: Any) -> Callable[[], Any]:
    row_major = Format(Layout(tuple(range(len(shape)))), sharding)
    allocate: Callable[[], Any] = jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=row_major)
    return allocate


def _allocate(shape: Shape, dtype: Any, sharding: Any) -> Any:
    with _outside_mesh():
        return _allocator(shape, dtype, sharding)()


def target_on(shape: Shape, dtype: Any, sharding: Any, layout: Any = None) -> RestoreTarget:
    """Allocates an array on `sharding`. Without one, the array is committed to no device."""
    if sharding is None:
        host = numpy_arrays.empty(shape, dtype)
        return RestoreTarget(
            numpy_arrays.leaf_to_fill(host), _calling_outside_mesh(lambda: jax.device_put(host))
        )
    native_sharding, numbers = shardings.place(sharding, shape)
    shard_shape = sharding.shard_shape(shape)
    held = sharding.addressable_devices_indices_map(shape)
    is_direct = layout is None and math.prod(shard_shape) * dtype.itemsize >= DIRECT_BYTES
    shards: list[tuple[int, ShardData]] = []
    # Replicas that go by way of the host share its memory.
    hosts: dict[str, Any] = {}
    parts = []
    for device, number in numbers.items():
        single = single_device(device, memory_kind=sharding.memory_kind)
        gpu = (
            _gpu(device, sharding.memory_kind)
            if is_direct and dtype.name not in PACKED_DTYPES
            else None
        )
        memory = None if gpu is None else _on_gpu(_allocate(shard_shape, dtype, single), gpu)
        region = repr(held[device])
        if memory:
            shards.append((number, memory))
        elif region not in hosts:
            hosts[region] = numpy_arrays.empty(shard_shape, dtype)
            shards.append((number, numpy_arrays.leaf_to_fill(hosts[region]).shards[0][1]))
        target = single if layout is None else Format(layout, single)
        parts.append((memory.owner if memory else hosts[region], target))

    def finish() -> jax.Array:
        arrays = [jax.device_put(part, target) for part, target in parts]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)

    return RestoreTarget(
        Leaf(numpy_arrays.dtype_name(dtype), shape, shards, native_sharding, True),
        _calling_outside_mesh(finish),
    )


def _with_type(plain: RestoreTarget, prng: str | None, is_weak: bool) -> RestoreTarget:
    """Makes the target give a PRNG key of the generator `prng`, or a weakly typed array."""

    def finish() -> Any:
        array: Any = plain.finish()
        if prng:
            return jax.random.wrap_key_data(array, impl=prng)
        if is_weak:
            # This import is slow, and would count in the stall of the first save.
            from jax.extend.core.primitives import convert_element_type_p

            # A weak type decides the dtype of whatever is computed from the array.
            sharding = jax.typeof(array).sharding if array.committed else None
            return convert_element_type_p.bind(
                array, new_dtype=array.dtype, weak_type=True, sharding=sharding
            )
        return array

    return plain._replace(finish=_calling_outside_mesh(finish)) if prng or is_weak else plain


def _check_x64(dtype: Any) -> Any:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        message = f"it is {dtype}, which JAX would cut to 32 bits; enable `jax_enable_x64`"
        raise Error(message, "Mismatch")
    return dtype


def allocator(dtype: str, kind: ArrayKind) -> None:
    return None


def new_target(saved: SavedArray) -> RestoreTarget:
    dtype = _check_x64(numpy_arrays.dtype_of(saved.dtype))
    kind = saved.kind
    plain = target_on(saved.shape, dtype, shardings.saved_sharding(kind, saved.shape))
    return _with_type(plain, kind.get("prng"), bool(kind.get("weak")))


@functools.cache
def _key_data(dtype: Any) -> tuple[str, Shape]:
    """Returns the name of a key's generator, and the shape of its data."""
    names = []

    def unwrap(key: jax.Array) -> jax.Array:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    shape = jax.eval_shape(unwrap, jax.ShapeDtypeStruct((), dtype)).shape
    return names[0], shape


def target_like(like: Any, saved: SavedArray) -> RestoreTarget:
    sharding = shardings.sharding_like(like, saved)
    shape = tuple(like.shape)
    if is_key(like):
        prng, data_shape = _key_data(like.dtype)
        if saved.kind.get("prng", prng) != prng:
            raise Error(f"it was saved as a key of {saved.kind['prng']}, not {prng}", "Mismatch")
        return _with_type(target_on(shape + data_shape, np.dtype(np.uint32), sharding), prng, False)
    # A donated array no longer knows its layout.
    has_layout = sharding is not None and not (isinstance(like, jax.Array) and like.is_deleted())
    plain = target_on(
        shape, _check_x64(like.dtype), sharding, _custom_layout(like) if has_layout else None
    )
    is_same = saved.kind.get("library") == "jax" and saved.dtype == plain.leaf.dtype
    return _with_type(plain, None, bool(saved.kind.get("weak")) if is_same else like.weak_type)


def reuse(array: Any, is_in_iterable: bool) -> Reuse:
    # A key has another shape and dtype than its stored data.
    return "always" if is_key(array) and not is_in_iterable else "if_it_fits"


def placeholder_key(array: Any) -> None:
    return None
