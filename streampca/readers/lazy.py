"""Arrays that are read one region at a time, views that combine them, and arithmetic on regions.

A region is a tuple of slices, one for each axis, with explicit bounds and no steps.
"""

from __future__ import annotations

import sys
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from itertools import accumulate, pairwise, product
from math import inf, prod
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard, TypeVar

import numpy as np

from streampca.typing import Array

if TYPE_CHECKING:
    import dask.array as da

Region: TypeAlias = tuple[slice, ...]
ChunkOverlap: TypeAlias = tuple[tuple[int, ...], Region, Region]
T = TypeVar("T")
R = TypeVar("R")

SCRATCH_BYTES = 4 << 20  # the size of a temporary array
_REQUESTS_IN_FLIGHT = 16
RECYCLED_BYTES = 32 << 20  # glibc may keep freed buffers up to this size, which count as our memory
_REUSED_BYTES = 1 << 19  # the allocator seldom returns smaller buffers to the system
_CACHE_LINE = 64
_this_thread = threading.local()


class Snapshot(Protocol):
    """The state of an input at one moment."""

    def check_unchanged(self) -> None:
        """Raise InputError if the input has changed since then."""


class StoredInput(Protocol):
    """A file or Zarr array that values are read from, and that can be watched for changes."""

    @property
    def name(self) -> str: ...

    @property
    def remote(self) -> bool: ...

    def snapshot(self, job_bytes: int) -> Snapshot:
        """Record the present state, at a cost that suits a job which reads `job_bytes`."""


class LazyArray:
    """An array whose values are read on demand. It is safe in threads.

    A subclass sets `shape` and `dtype`, and overrides `read_into`, `read` or both. One that wraps another
    array keeps it as `array`, and one that reads a file keeps that as `file`.

    Attributes
    ----------
    remote : bool
        Whether reading waits on a network, so that requests should overlap.
    in_memory : bool
        Whether the values are already in this process's memory or mapped into it.
    portable : bool
        Whether another process can read a pickled copy.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    remote = False
    in_memory = False
    portable = True

    def read_into(self, region: Region, out: Array) -> None:
        """Fill `out` with a region, which is in bounds and not empty."""
        out[...] = self.read(region)

    def read(self, region: Region) -> Array:
        """The values of a region. They may share memory with the caller's data, so do not modify them."""
        out = new_buffer(region_shape(region), self.dtype)
        if out.size:
            self.read_into(region, out)
        return out

    def read_converted(self, region: Region, out: Array) -> None:
        """Do as `read_into`, where `out` may have another dtype."""
        if self.dtype == out.dtype:
            self.read_into(region, out)
        else:
            out[...] = self.read(region)

    @property
    def inputs(self) -> Sequence[StoredInput]:
        """The files and Zarr arrays that this array reads directly, not through its children."""
        return [self.file] if hasattr(self, "file") else []

    @property
    def children(self) -> Sequence[LazyArray]:
        """The lazy arrays that this one is made from."""
        array = getattr(self, "array", None)
        return [array] if isinstance(array, LazyArray) else []

    def with_children(self, arrays: Sequence[LazyArray]) -> LazyArray:
        """A copy that is made from other children of the same shapes."""
        other = copy(self)
        vars(other).update(zip(["array"], arrays, strict=False))
        return other

    def walk(self) -> Iterator[LazyArray]:
        """This array and all its descendants."""
        yield self
        for array in self.children:
            yield from array.walk()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else () if key is Ellipsis else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        region, within = [], list[Any]()
        for item, size in zip(key, self.shape, strict=True):
            picked = range(size)[item]
            if isinstance(picked, range):
                low, high = sorted((picked[0], picked[-1])) if picked else (0, -1)
                within.append(slice(None, None, picked.step))
            else:
                low = high = picked
                within.append(0)
            region.append(slice(low, high + 1))
        return self.read(tuple(region))[(*within, ...)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


class WrappedArray(LazyArray):
    """Another library's array, read by slicing it."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape = tuple(array.shape)
        self.dtype, self.in_memory = np.dtype(array.dtype).newbyteorder("="), type(array) is np.ndarray

    def read(self, region: Region) -> Array:
        return np.asarray(self.array[region], self.dtype)


class ConcatenatedArray(LazyArray):
    """Arrays joined along one axis."""

    def __init__(self, pieces: Sequence[LazyArray], axis: int) -> None:
        self.pieces, self.axis = pieces, axis
        self.edges = [0, *accumulate(piece.shape[axis] for piece in pieces)]
        self.shape = replace_at(pieces[0].shape, axis, self.edges[-1])
        self.dtype = np.result_type(*{piece.dtype for piece in pieces})
        self.remote = pieces[0].remote

    @property
    def children(self) -> Sequence[LazyArray]:
        return self.pieces

    def with_children(self, arrays: Sequence[LazyArray]) -> LazyArray:
        return ConcatenatedArray(arrays, self.axis)

    def read_into(self, region: Region, out: Array) -> None:
        def read_piece(overlap: tuple[int, slice, slice]) -> None:
            number, inside, target = overlap
            view = out[index_along(self.axis, target)]
            self.pieces[number].read_converted(replace_at(region, self.axis, inside), view)

        thread_map(read_piece, edge_overlaps(region[self.axis], self.edges), self.remote)


class ExpandedArray(LazyArray):
    """An array with a new first axis of length one."""

    def __init__(self, array: LazyArray) -> None:
        self.array = array
        self.shape, self.dtype, self.remote = (1, *array.shape), array.dtype, array.remote

    def read_into(self, region: Region, out: Array) -> None:
        self.array.read_into(region[1:], out[0, ...])


class SqueezedArray(LazyArray):
    """An array with one axis of length one removed."""

    def __init__(self, array: LazyArray, axis: int) -> None:
        self.array, self.axis, self.dtype, self.remote = array, axis, array.dtype, array.remote
        self.shape = array.shape[:axis] + array.shape[axis + 1 :]

    def read_into(self, region: Region, out: Array) -> None:
        whole = (*region[: self.axis], slice(0, 1), *region[self.axis :])
        self.array.read_into(whole, np.expand_dims(out, self.axis))


class SlicedArray(LazyArray):
    """A slice of an array along one axis."""

    def __init__(self, array: LazyArray, axis: int, span: slice) -> None:
        self.array, self.axis, self.start = array, axis, span.start
        self.shape, self.dtype = replace_at(array.shape, axis, span.stop - span.start), array.dtype
        self.remote, self.in_memory = array.remote, array.in_memory

    def _in_parent(self, region: Region) -> Region:
        span = region[self.axis]
        return replace_at(region, self.axis, slice(span.start + self.start, span.stop + self.start))

    def read(self, region: Region) -> Array:
        return self.array.read(self._in_parent(region))

    def read_into(self, region: Region, out: Array) -> None:
        self.array.read_into(self._in_parent(region), out)


def as_lazy(array: Any) -> LazyArray:
    return array if isinstance(array, LazyArray) else WrappedArray(array)


def chunk_lengths(chunk_sizes: int | tuple[int, ...], size: int) -> tuple[int, ...]:
    """The length of every chunk along an axis of this size."""
    if isinstance(chunk_sizes, tuple):
        return chunk_sizes
    return tuple(stop - start for start, stop in pairwise([*range(0, size, chunk_sizes), size]))


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)


def replace_at(items: tuple[T, ...], axis: int, item: T) -> tuple[T, ...]:
    """A copy of a tuple with one item replaced."""
    return (*items[:axis], item, *items[axis + 1 :])


def index_along(axis: int, span: Any) -> tuple[Any, ...]:
    """The key that applies an index to one axis."""
    return (*[slice(None)] * axis, span)


def _overlap(span: slice, number: int, start: int, stop: int) -> tuple[int, slice, slice]:
    low, high = max(span.start, start), min(span.stop, stop)
    return number, slice(low - start, high - start), slice(low - span.start, high - span.start)


def edge_overlaps(span: slice, edges: Sequence[int]) -> Iterator[tuple[int, slice, slice]]:
    """For each interval between `edges` that `span` meets: its number, and the overlap within each."""
    for number in range(bisect_right(edges, span.start) - 1, bisect_right(edges, span.stop - 1)):
        if edges[number] < edges[number + 1]:
            yield _overlap(span, number, edges[number], edges[number + 1])


def chunk_overlaps(region: Region, chunks: Sequence[int]) -> Iterator[ChunkOverlap]:
    """For each chunk that a region meets: its position, and the overlap within chunk and region."""
    axes = [
        [_overlap(span, i, i * n, (i + 1) * n) for i in range(span.start // n, -(-span.stop // n))]
        for span, n in zip(region, chunks, strict=True)
    ]
    for overlap in product(*axes):
        position, inside, target = zip(*overlap, strict=True)
        yield position, inside, target


def block_keys(shape: tuple[int, ...], limit: int) -> Iterator[tuple[Any, ...]]:
    """Keys that split an array of this shape into views of at most `limit` values."""
    row = prod(shape[1:])
    if prod(shape) <= limit:
        yield (...,)
    elif row <= limit:
        yield from ((slice(start, start + limit // row),) for start in range(0, shape[0], limit // row))
    else:
        yield from ((first, *rest) for first in range(shape[0]) for rest in block_keys(shape[1:], limit))


def thread_map(function: Callable[[T], R], items: Iterable[T], concurrently: bool) -> list[R]:
    """Map `function` over `items`, in threads if `concurrently`. That is for calls that wait on a network."""
    items = list(items)
    if not concurrently or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT) as pool:
        return list(pool.map(function, items))


def map_blocks(array: Any, function: Callable[[Array], Array], dtype: np.dtype[Any], key: Any = None) -> Any:
    """Apply `function` to each block of a Dask array, under a name that is the same in any process.

    `key` must describe whatever the function's result depends on, apart from its name and the block.
    """
    from dask.base import tokenize

    name = f"decode-{tokenize(array.name, function.__name__, repr(key))}"
    return array.map_blocks(function, dtype=dtype, meta=np.empty((0,) * array.ndim, dtype), name=name)


def is_dask(data: object) -> TypeGuard[da.Array]:
    """Whether an object is a Dask array. This does not import Dask."""
    return hasattr(data, "__dask_graph__") and hasattr(data, "chunks")


def is_instance(data: Any, module: str, name: str) -> bool:
    """`isinstance` without importing the class: no instance exists before its library is loaded."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


class _IdleBuffers(list[Array]):
    """The buffers that one thread may use again. Unlike a plain list, it can be referred to weakly."""


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """Let `new_buffer` in this thread reuse large buffers that are no longer referenced.

    The allocator would return each to the system, which would then zero it again for the next block.
    """
    outer, _this_thread.idle = getattr(_this_thread, "idle", None), _IdleBuffers()
    try:
        yield
    finally:
        _this_thread.idle.clear()
        _this_thread.idle = outer


def _give_back(pool: weakref.ref[_IdleBuffers], memory: Array) -> None:
    if (idle := pool()) is not None:
        idle.append(memory)


def _aligned_bytes(size: int) -> Array:
    """Uninitialised bytes that start on a cache line.

    Large NumPy arrays start 16 bytes into a page, where AMD processors fill them from a file at half speed.
    """
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


def new_buffer(shape: tuple[int, ...], dtype: np.dtype[Any], *, temporary: bool = False) -> Array:
    """An uninitialised array, in reused memory where `reusing_buffers` is in force.

    A `temporary` one is dropped before the read ends, so it may borrow a buffer that is far too large.
    """
    size, idle = prod(shape) * dtype.itemsize, getattr(_this_thread, "idle", None)
    if size < _REUSED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    if idle is None:
        return _aligned_bytes(size).view(dtype).reshape(shape)
    idle.sort(key=len)
    most = inf if temporary else 1.25 * size
    place = next((i for i, memory in enumerate(idle) if size <= len(memory) <= most), None)
    if place is None:
        idle.clear()  # so that the thread never holds more than it has had in use at once
    # Encoded chunks vary in size, and pages that are never touched cost nothing.
    memory = _aligned_bytes(size + size // 16 * temporary) if place is None else idle.pop(place)
    owner = np.frombuffer(memory.data, dtype, prod(shape))  # every view of it keeps it alive
    weakref.finalize(owner, _give_back, weakref.ref(idle), memory)
    return owner.reshape(shape)
