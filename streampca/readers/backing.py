"""The files behind other libraries' lazy arrays, which no output may replace.

Neither xarray nor Dask keeps a public record of them. A test of each kind shows when these looks go stale.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from streampca.locations import is_url, local_path, redact


def _path(array: Any) -> Any:
    while type(array).__module__.startswith("xarray.core") and hasattr(array, "array"):
        array = array.array
    zarr_store: Any = getattr(getattr(array, "_array", array), "store", None)
    if hasattr(zarr_store, "fs"):
        url = zarr_store.fs.unstrip_protocol(zarr_store.path)
        return url if is_url(url) else local_path(url)
    return (
        getattr(zarr_store, "root", None)
        or getattr(getattr(array, "datastore", None), "_filename", None)  # NetCDF, through xarray
        or getattr(getattr(array, "file", array), "filename", None)  # h5py, or a memory map
    )


def backing_files(array: Any) -> Iterator[str]:
    """For a Dask array, or what an xarray variable wraps."""
    arrays = [array]
    if hasattr(array, "__dask_graph__"):
        layers = getattr(array.__dask_graph__(), "layers", {})
        arrays = [a for name, layer in layers.items() if name.startswith("original-") for a in layer.values()]
    for path in map(_path, arrays):
        if isinstance(path, str | os.PathLike):
            yield redact(str(path)) if "://" in str(path) else os.path.abspath(path)
