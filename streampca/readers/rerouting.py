"""xarray's lazy arrays over NetCDF4 and Zarr, with the stored numbers fetched by this package's readers.

Only the innermost array is swapped, so xarray's decoding and whatever the caller has done since stay as they
are. xarray keeps these layers private: any that is not known here is left alone.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property
from math import prod
from typing import Any

import psutil
from xarray.backends import BackendArray

from streampca.errors import InputError
from streampca.readers.backing import original_layers, wrapped
from streampca.readers.lazy import Array, LazyArray
from streampca.readers.storage import describe

_MOST_SURPLUS = 4  # times the values asked for. Past this, NetCDF's cache of decoded chunks pays


def _held_inodes() -> Iterator[tuple[int, int]]:
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(descriptor))
            yield status.st_dev, status.st_ino


def _still_at_its_path(store: Any) -> bool:
    """xarray goes on reading a file that it holds open after another has taken its name."""
    manager, status = store._manager, os.stat(store._filename)
    keys = list(manager._cache)
    if manager._key not in keys:
        return True
    if status.st_ctime > psutil.Process().create_time() - 2 and any(
        key[1] == manager._args and key != manager._key for key in keys
    ):
        return False  # either of them may hold the newer file
    return (status.st_dev, status.st_ino) in _held_inodes()


def _netcdf_reader(backend: Any) -> tuple[LazyArray, tuple[int, ...]] | None:
    from streampca.readers.hdf5 import hdf5_variables

    store = backend.datastore
    if store._mode != "r" or store.is_remote or not store.format.startswith("NETCDF4"):
        return None
    file = describe(store._filename, None, store._filename)
    with store.lock:  # both may use one HDF5 library
        if not _still_at_its_path(store):
            return None
        with hdf5_variables(file, store._group) as variables:
            raw = variables[backend.variable_name].raw()
    return (raw, raw.chunks) if hasattr(raw, "chunks") else None


def _zarr_reader(backend: Any) -> tuple[LazyArray, tuple[int, ...]] | None:
    from streampca.readers.zarr_store import as_stored

    raw = as_stored(backend.get_array())
    return None if raw is None else (raw, (1,) * raw.ndim)  # zarr too decodes whole chunks each time


_READERS = {"NetCDF4ArrayWrapper": _netcdf_reader, "ZarrArrayWrapper": _zarr_reader}


def _box(key: Any, shape: tuple[int, ...]) -> list[range] | None:
    """None unless the key takes one run of each axis."""
    if type(key).__name__ != "BasicIndexer":
        return None
    picks = (range(size)[item] for item, size in zip(key.tuple, shape, strict=True))
    runs = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
    return runs if all(run and run.step == 1 for run in runs) else None


class _Rerouted(BackendArray):
    def __init__(self, backend: Any) -> None:
        self.backend, self.shape, self.dtype = backend, backend.shape, backend.dtype
        self.first_asked: dict[tuple[int, ...], list[range]] = {}

    @cached_property
    def _direct(self) -> tuple[LazyArray, tuple[int, ...]] | None:
        with suppress(Exception):  # xarray may yet read it, or else will say what is wrong
            found = _READERS[type(self.backend).__name__](self.backend)
            if found and (found[0].shape, found[0].dtype) == (self.shape, self.dtype):
                return found
        return None

    def _needs_cache(self, box: list[range], chunks: tuple[int, ...]) -> bool:
        """Whether the box is a small part of its chunks, of which another part has been asked for."""
        spans = [(run[0] // chunk, run[-1] // chunk) for run, chunk in zip(box, chunks, strict=True)]
        decoded = prod(chunks) * prod(last - first + 1 for first, last in spans)
        if decoded <= _MOST_SURPLUS * prod(map(len, box)):
            return False
        return self.first_asked.setdefault(tuple(first for first, _ in spans), box) != box

    def __getitem__(self, key: Any) -> Array:
        if (box := _box(key, self.shape)) and self._direct and not self._needs_cache(box, self._direct[1]):
            try:
                return self._direct[0][key.tuple]
            except InputError:
                # xarray may still hold a NetCDF file that has changed. zarr would read fill values.
                if not hasattr(self.backend, "datastore"):
                    raise
        values: Array = self.backend[key]
        return values


def rerouted(array: Any) -> Any:
    """A copy of what an xarray variable wraps, or the same object where nothing is to be gained."""
    if type(array).__name__ in _READERS:
        return _Rerouted(array) if array.shape and array.dtype.kind in "fiu" else array
    if (inner := wrapped(array)) is None or (swapped := rerouted(inner)) is inner:
        return array
    array = copy(array)
    array.array = swapped
    return array


def rerouted_graph(lazy: Any) -> Any:
    """The same for a Dask array."""
    from dask.highlevelgraph import HighLevelGraph

    layers = {
        name: {key: swapped}
        for name, layer in original_layers(lazy).items()
        for key, array in layer.items()
        if len(layer) == 1 and (swapped := rerouted(array)) is not array
    }
    if not layers:
        return lazy
    graph = lazy.__dask_graph__()
    lazy = copy(lazy)
    lazy.dask = HighLevelGraph({**graph.layers, **layers}, graph.dependencies)
    return lazy
