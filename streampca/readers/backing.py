"""What lies behind other libraries' lazy arrays: files that no output may replace, and plain Zarr arrays.

Neither xarray nor Dask keeps a public record of them. A test of each kind shows when these looks go stale.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from streampca.locations import is_url, local_path, redact

_PLAIN_READS = ("open_dataset-", "xarray-", "from-zarr-")  # Dask arrays whose chunks are slices, unchanged
_PLAIN_WRAPPERS = ("ImplicitToExplicitIndexingAdapter", "MemoryCachedArray", "CopyOnWriteArray")


def _originals(lazy: Any) -> list[Any]:
    layers = getattr(lazy.__dask_graph__(), "layers", {})
    return [
        array for name, layer in layers.items() if name.startswith("original-") for array in layer.values()
    ]


def store_location(store: Any) -> str | None:
    """The path or URL of one of zarr's own stores."""
    kind = type(store).__name__
    if kind == "FsspecStore":
        url: str = store.fs.unstrip_protocol(store.path)
        return url if is_url(url) else local_path(url)
    return str(store.root.absolute()) if kind == "LocalStore" else None


def _path(array: Any) -> Any:
    while type(array).__module__.startswith("xarray.core") and hasattr(array, "array"):
        array = array.array
    return (
        store_location(getattr(getattr(array, "_array", array), "store", None))
        or getattr(getattr(array, "datastore", None), "_filename", None)  # NetCDF, through xarray
        or getattr(getattr(array, "file", array), "filename", None)  # h5py, or a memory map
    )


def backing_files(array: Any) -> Iterator[str]:
    """For a Dask array, or what an xarray variable wraps."""
    for path in map(_path, _originals(array) if hasattr(array, "__dask_graph__") else [array]):
        if isinstance(path, str | os.PathLike):
            yield redact(str(path)) if "://" in str(path) else os.path.abspath(path)


def plain_zarr(lazy: Any) -> Any:
    """The Zarr array that a Dask array is, value for value. None at any step that might change them."""
    layers = getattr(lazy.__dask_graph__(), "layers", ())
    if not lazy.name.startswith(_PLAIN_READS) or set(layers) != {lazy.name, f"original-{lazy.name}"}:
        return None
    (array,), whole = _originals(lazy), (slice(None),) * lazy.ndim
    while (kind := type(array).__name__) in _PLAIN_WRAPPERS or (
        kind == "LazilyIndexedArray"
        and all(type(key) is slice for key in array.key.tuple)
        and array.key.tuple == whole
    ):
        array = array.array
    array = getattr(array, "_array", array) if kind == "ZarrArrayWrapper" else array
    is_zarr = "zarr" in sys.modules and type(array) is sys.modules["zarr"].Array
    return array if is_zarr and (array.shape, array.dtype) == (lazy.shape, lazy.dtype) else None
