"""Complex data as real data: a last dimension of length 2 holds each value's real and imaginary parts.

That is how complex numbers lie in memory, so it costs no copy. Files hold complex results in the same way.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers.lazy import LazyArray, Region, as_lazy, is_dask
from streampca.readers.source import Field, Source
from streampca.typing import Array

PART, PARTS = "part", ["real", "imag"]


def is_complex(data: Any) -> bool:
    """Whether this is a NumPy, Dask or xarray array of complex numbers."""
    is_array = isinstance(data, np.ndarray | xr.DataArray) or is_dask(data)
    return is_array and not isinstance(data, xr.Dataset) and data.dtype.kind == "c"


def _view(values: Any) -> Any:
    if np.ma.isMaskedArray(values):
        values = values.filled(np.nan)
    return values[..., None].view(values.real.dtype)


def split_parts(data: Any) -> Any:
    """Give complex arrays the dimension of their parts. Anything else is returned as it is."""
    if isinstance(data, xr.Dataset):
        return data.assign({name: split_parts(array) for name, array in data.items() if is_complex(array)})
    if not is_complex(data):
        return data
    if not isinstance(data, xr.DataArray):
        return _view(data)
    if PART in data.dims or PART in data.coords:
        raise InputError(f"complex data cannot have a coordinate named {PART!r}: rename it")
    if data.chunks is None and "source" in data.encoding:  # it may be a file that is yet to be read
        data = data.chunk("auto")
    parts = xr.DataArray(_view(data.data), data.coords, (*data.dims, PART), data.name, data.attrs)
    return parts.assign_coords({PART: PARTS})


def join_parts(data: Any) -> Any:
    """Undo `split_parts`, lazily if the data is lazy."""
    if isinstance(data, xr.Dataset):
        return xr.Dataset({name: join_parts(array) for name, array in data.items()}, attrs=data.attrs)
    if isinstance(data, xr.DataArray):
        return data.isel({PART: 0}, drop=True).copy(data=join_parts(data.transpose(..., PART).data))
    return data[..., 0] + 1j * data[..., 1]


def has_parts(source: Source) -> bool:
    """Whether labelled variables hold the parts of complex numbers. All of them must, or none."""
    label = None if source.labels is None else source.labels.variables.get(PART)
    if label is None or label.values.tolist() != PARTS:
        return False
    found = [field.name for field in source.fields if PART in field.dims]
    if found and not all(field.dims[-1] == PART for field in source.fields):
        raise InputError(
            f"{found[0]!r} is complex, so every variable must be, with {PART!r} as its last dimension: "
            "convert the others, or choose with `variables`"
        )
    return bool(found)


def _missing_together(parts: Array) -> Array:
    missing = np.isnan(parts)
    lone = missing[..., 0] != missing[..., 1]
    return np.where(lone[..., None], np.nan, parts) if lone.any() else parts


class _PairedArray(LazyArray):
    """Parts that are both NaN where either is. Assigning NaN to a complex array leaves one of them zero."""

    def __init__(self, array: LazyArray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.remote, self.in_memory = array.remote, array.in_memory

    def read(self, region: Region) -> Array:
        return _missing_together(self.array.read((*region[:-1], slice(0, 2))))[..., region[-1]]


def _paired(field: Field) -> Field:
    array: Any = field.array
    if is_dask(array):
        array = array.rechunk({-1: 2}).map_blocks(_missing_together, dtype=array.dtype)
        return replace(field, array=array, chunk_sizes=array.chunks)
    return replace(field, array=_PairedArray(as_lazy(array)), chunk_sizes=(*field.chunk_sizes[:-1], 2))


def in_pairs(source: Source) -> Source:
    """Return a source of parts in which the two of each value share a chunk, and are missing together."""
    return replace(source, fields=tuple(map(_paired, source.fields)))
