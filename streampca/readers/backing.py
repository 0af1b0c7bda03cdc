"""What lies behind other libraries' lazy arrays, such as the files that no output may replace.

Neither xarray nor Dask keeps a public record of them. A test of each kind shows when these looks go stale.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from streampca.locations import is_url, local_path, redact


def original_layers(lazy: Any) -> dict[str, Any]:
    """The layers of a Dask array's graph that hold the arrays which it slices."""
    layers = getattr(lazy.__dask_graph__(), "layers", {})
    return {name: layer for name, layer in layers.items() if name.startswith("original-")}


def wrapped(array: Any) -> Any:
    """What one of xarray's layers of indexing or decoding wraps; None for any other array."""
    is_layer = type(array).__module__.startswith(("xarray.core", "xarray.coding"))
    return getattr(array, "array", None) if is_layer else None


def store_location(store: Any) -> str | None:
    """The path or URL of one of zarr's own stores."""
    kind = type(store).__name__
    if kind == "FsspecStore":
        url: str = store.fs.unstrip_protocol(store.path)
        return url if is_url(url) else local_path(url)
    return str(store.root.absolute()) if kind == "LocalStore" else None


def innermost(array: Any) -> Any:
    """A Zarr array, or another of xarray's backends, from under xarray's layers."""
    while (inner := wrapped(array)) is not None:
        array = inner
    return getattr(array, "_array", array)


def _path(array: Any) -> Any:
    array = innermost(array)
    return (
        store_location(getattr(array, "store", None))
        or getattr(getattr(array, "datastore", None), "_filename", None)  # NetCDF, through xarray
        or getattr(getattr(array, "file", array), "filename", None)  # h5py, or a memory map
    )


def backing_files(array: Any) -> Iterator[str]:
    """For a Dask array, or what an xarray variable wraps."""
    layers = original_layers(array).values() if hasattr(array, "__dask_graph__") else [{"": array}]
    for path in (_path(original) for layer in layers for original in layer.values()):
        if isinstance(path, str | os.PathLike):
            yield redact(str(path)) if "://" in str(path) else os.path.abspath(path)
