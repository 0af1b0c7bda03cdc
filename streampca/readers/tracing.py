"""Dask arrays that only slice and join files, such as `open_mfdataset(...).sel(...)`, read with no graph.

Dask spends about a millisecond on each chunk, and holds the GIL meanwhile. A graph with any step that is
not known here is left to it.
"""

from __future__ import annotations

from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from streampca.locations import is_url
from streampca.readers.backing import innermost, original_layers, store_location
from streampca.readers.lazy import (
    SCRATCH_BYTES,
    Array,
    Box,
    Joined,
    LazyArray,
    Sliced,
    edge_overlaps,
    extent,
    lengths,
)
from streampca.readers.rerouting import rerouted
from streampca.readers.source import Grain

_Picks: TypeAlias = tuple[int | range, ...]  # for each axis of an original array

_READS = ("open_dataset-", "xarray-", "from-zarr-", "open-")
_STEPS = ("getitem-", "concatenate-")


class _Unknown(Exception):
    """The graph does more than this module can follow."""


class _Window(Sliced):
    """A box of another array. `edges` are those of its chunks along the first axis."""

    def __init__(self, array: Any, picks: _Picks, edges: list[int]) -> None:
        super().__init__(array)
        self.picks, self.edges, self.remote = picks, edges, _is_remote(array)
        self.shape = tuple(len(pick) for pick in picks if isinstance(pick, range))

    def _fetch(self, box: Box) -> Array:
        picks = _narrowed(self.picks, box)
        key = tuple(slice(pick.start, pick.stop) if isinstance(pick, range) else pick for pick in picks)
        return np.asarray(self.array[key], self.dtype)

    def _runs(self, box: Box) -> list[slice]:
        """Whole chunks, a few at a time, as xarray makes several copies of what it decodes."""
        rows = SCRATCH_BYTES // max(1, prod(extent(box[1:])) * self.dtype.itemsize)
        ends = [0]
        for _, _, target in () if self.remote else edge_overlaps(box[0], self.edges):
            if target.stop - ends[-1] > rows and target.start > ends[-1]:
                ends.append(target.start)
        return [slice(*pair) for pair in pairwise([*ends, box[0].stop - box[0].start])]

    def read(self, box: Box) -> Array:
        return self._fetch(box) if len(self._runs(box)) == 1 else LazyArray.read(self, box)

    def read_into(self, box: Box, out: Array) -> None:
        for run in self._runs(box):
            out[run] = self._fetch((slice(box[0].start + run.start, box[0].start + run.stop), *box[1:]))


def _is_remote(array: Any) -> bool:
    """Whether requests may be slow to answer, and so should be many at a time."""
    backend = innermost(array)
    store = getattr(innermost(getattr(backend, "backend", backend)), "store", None)
    if store is None:
        return getattr(array, "remote", False)
    return not (place := store_location(store)) or is_url(place)


def _narrowed(picks: _Picks, key: tuple[Any, ...]) -> _Picks:
    axes = [axis for axis, pick in enumerate(picks) if isinstance(pick, range)]
    items = dict(zip(axes, key, strict=True))
    return tuple(pick[items[axis]] if isinstance(pick, range) else pick for axis, pick in enumerate(picks))


def _quick(original: Any) -> Any:
    """The same values, from an array that any thread may slice."""
    if isinstance(original, LazyArray):
        return original
    if type(original).__module__.startswith("zarr."):
        from streampca.readers.zarr_store import as_stored

        swapped = as_stored(original)
    else:
        swapped = rerouted(original)
    if swapped is None or swapped is original:
        raise _Unknown
    return swapped


def _stored_chunks(original: Any) -> tuple[int, ...] | None:
    """Those of a Zarr array that is taken whole. Dask's may be much larger."""
    array = innermost(original)
    return (
        array.chunks if type(array).__module__.startswith("zarr.") and array.shape == original.shape else None
    )


class _Tracer:
    def __init__(self, lazy: Any) -> None:
        self.layers = getattr(lazy.__dask_graph__(), "layers", {})
        self.originals = {
            name.removeprefix("original-"): layer[name] for name, layer in original_layers(lazy).items()
        }
        reads = all(name.startswith(_READS) and name in self.layers for name in self.originals)
        steps = [name for name in self.layers if name.removeprefix("original-") not in self.originals]
        if not self.originals or not reads or not all(name.startswith(_STEPS) for name in steps):
            raise _Unknown

    def origin(self, key: tuple[Any, ...]) -> tuple[str, _Picks]:
        """The name of the array that a chunk comes from, and its place there."""
        from dask.array.chunk import getitem

        name, layer = key[0], self.layers[key[0]]
        if name in self.originals:
            (slices,) = layer.io_deps.values()
            return name, tuple(range(part.start, part.stop) for part in slices[key[1:]])
        task = layer[key]
        target = getattr(task, "target", task)
        if isinstance(target, tuple) and isinstance(target[0], str):
            return self.origin(target)
        if task.func is not getitem or not all(type(item) in (int, slice) for item in task.args[1]):
            raise _Unknown
        name, picks = self.origin(task.args[0].key)
        return name, _narrowed(picks, task.args[1])


def _regions(lazy: Any, tracer: _Tracer) -> list[tuple[str, _Picks, list[range]]]:
    """The boxes of original arrays that make up the array, each with its place in it."""
    spans = [[range(*ends) for ends in pairwise(accumulate(axis, initial=0))] for axis in lazy.chunks]
    groups: dict[tuple[Any, ...], list[tuple[_Picks, tuple[range, ...]]]] = {}
    for index, place in zip(np.ndindex(*lazy.numblocks), product(*spans), strict=True):
        if not all(place):  # an empty chunk
            continue
        name, picks = tracer.origin((lazy.name, *index))
        runs = [pick for pick in picks if isinstance(pick, range)]
        if [(len(run), run.step) for run in runs] != [(len(span), 1) for span in place]:
            raise _Unknown
        shift = tuple(run.start - span.start for run, span in zip(runs, place, strict=True))
        fixed = tuple(None if isinstance(pick, range) else pick for pick in picks)
        groups.setdefault((name, shift, fixed), []).append((picks, place))
    regions = []
    for (name, *_), chunks in groups.items():
        (first, start), (last, end) = chunks[0], chunks[-1]
        whole = _spanning(start, end)
        inside = all(
            a.start >= b.start and a.stop <= b.stop
            for _, each in chunks
            for a, b in zip(each, whole, strict=True)
        )
        if not inside or sum(prod(map(len, each)) for _, each in chunks) != prod(map(len, whole)):
            raise _Unknown
        regions.append((name, tuple(_spanning(first, last)), whole))
    return regions


def _spanning(first: Any, last: Any) -> list[Any]:
    return [range(a.start, b.stop) if isinstance(a, range) else a for a, b in zip(first, last, strict=True)]


def _joined(lazy: Any) -> tuple[LazyArray, Grain]:
    tracer, grain = _Tracer(lazy), lazy.chunks
    if lazy.name in tracer.originals:
        everything = [range(size) for size in lazy.shape]
        regions = [(lazy.name, tuple[int | range, ...](everything), everything)]
        grain = _stored_chunks(tracer.originals[lazy.name]) or grain
    else:
        regions = _regions(lazy, tracer)
    cut = {axis for *_, place in regions for axis, span in enumerate(place) if len(span) < lazy.shape[axis]}
    if len(cut) > 1:
        raise _Unknown
    edges = np.cumsum([0, *lengths(grain[0], lazy.shape[0])])
    windows: list[LazyArray] = []
    for name, picks, (rows, *_) in regions:
        low, high = np.searchsorted(edges, [rows.start, rows.stop])
        own = (edges[low : high + 1] - rows.start).tolist()
        windows.append(_Window(_quick(tracer.originals[name]), picks, own))
    array = Joined(windows, cut.pop()) if cut else windows[0]
    if (array.shape, array.dtype) != (lazy.shape, lazy.dtype):
        raise _Unknown
    array.dask_names = (lazy.name, *tracer.originals)
    return array, grain


def without_graph(lazy: Any) -> tuple[LazyArray, Grain] | None:
    """The Dask array, value for value, and its grain."""
    try:
        return _joined(lazy) if lazy.ndim and lazy.size else None
    except (_Unknown, AttributeError, LookupError, TypeError, ValueError):
        return None
