"""How an array of any framework is described to the native module.

`python/src/leaf` reads these named tuples by position, so the order of their fields is fixed.
"""

import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from shardpoint._native import Sharding

Shape = tuple[int, ...]
Index = tuple[slice, ...]
Bytes = np.ndarray[Any, np.dtype[np.uint8]]
# What a framework needs to make an array again, such as whether it was a parameter. It is stored as
# JSON, and its "library" is the name of the framework.
ArrayKind = dict[str, Any]


class Memory(NamedTuple):
    """Elements that Rust reads or writes where they lie. A wrong field corrupts memory."""

    # The object that keeps the memory alive.
    owner: object
    address: int
    shape: Sequence[int]
    # The strides count elements. `None` means row-major, which a GPU's memory must be.
    strides: Sequence[int] | None = None
    gpu: int | None = None
    # Whether the job cannot change the elements while `owner` lives. On the host, a save then takes
    # no snapshot. On a GPU, the copies then need not wait for its queued work.
    is_immutable: bool = False


# Where Rust cannot reach the elements, its threads call one of these for each piece.
Source = Callable[[Index], Bytes]
Sink = Callable[[Index, bytearray], None]


class DigestingSource(NamedTuple):
    """A source on an accelerator, with a function that digests all its elements there."""

    read: Source
    digest: Callable[[], int]


ShardData = Memory | Source | DigestingSource | Sink


class Leaf(NamedTuple):
    """An array to read from or to fill: its whole shape, and the shards in this process."""

    dtype: str
    shape: Sequence[int]
    # For each device of this process, its number in the sharding and its elements.
    shards: Sequence[tuple[int, ShardData]]
    sharding: Sharding | None = None
    # Whether `shards` may lack some of the sharding's devices, which other processes then have.
    is_local: bool = False
    # Whether the mesh's first axis has replicas that the framework's sharding does not declare.
    has_undeclared_replicas: bool = False
    # In place of a sharding, the start and the end on each axis of the box that each shard holds.
    regions: Sequence[Sequence[tuple[int, int]]] | None = None


class RestoreTarget(NamedTuple):
    """Where a restore puts an array."""

    leaf: Leaf
    # Returns the framework's array, once the leaf is filled.
    finish: Callable[[], object]
    # Set if the leaf is the caller's own memory. If that overlaps an earlier target, Rust calls
    # this for a target with memory of its own. The argument is the earlier target's name if the
    # two are the very same elements, and `None` otherwise.
    on_overlap: "Callable[[str | None], RestoreTarget] | None" = None


class Allocator(NamedTuple):
    """Makes small arrays of one dtype and kind, which are complete once Rust has filled them."""

    # Returns a new row-major array on the host.
    make: Callable[[Shape], object]
    # Returns the address of such an array. `None` means that the buffer protocol gives it.
    address_of: Callable[[Any], int] | None
    # An array of this size or more goes to the adapter's `new_target`.
    too_large_bytes: int


class SavedArray(NamedTuple):
    """What a checkpoint says of one array."""

    dtype: str
    shape: Shape
    kind: ArrayKind


# Whether an array in an object's present state serves as `like` for the array saved in its place.
Reuse = Literal["always", "never", "if_it_fits"]


class ArrayAdapter(Protocol):
    """Reaches the memory of one framework's arrays. A module with these functions is one.

    A save calls `describe` for each array. A restore calls `target_like` for each array of `like`,
    and `new_target` for each other array that was saved. Rust then fills every target's leaf, and
    calls its `finish`.
    """

    def describe(self, array: Any) -> tuple[Leaf, str, bool]:
        """Returns the array's leaf, its kind from `encode_kind`, and whether it is mutable."""

    def new_target(self, saved: SavedArray) -> RestoreTarget:
        """Allocates an array like the one that was saved."""

    def allocator(self, dtype: str, kind: ArrayKind) -> Allocator | None:
        """Returns a quicker way than `new_target` to make such arrays, if it has one."""

    def target_like(self, like: Any, saved: SavedArray) -> RestoreTarget:
        """Returns a target that fills `like` if that is writable, or else an array like it."""

    def reuse(self, array: Any, is_in_iterable: bool) -> Reuse:
        """Says what to do with an array in the state of an object that is loaded in place.

        An array in the state of an iterable may be a view of its data, and must not be written to.
        """

    def placeholder_key(self, array: Any) -> Hashable | None:
        """Returns a key that tied arrays share if `array` has no memory yet, and else `None`."""


def encode_kind(framework: str, **traits: object) -> str:
    """Returns an `ArrayKind` as JSON, without the traits that are false or absent."""
    present = {key: trait for key, trait in traits.items() if trait}
    return json.dumps({"library": framework, **present})


def extents(index: Index) -> Shape:
    return tuple(part.stop - part.start for part in index)
