"""Sources as lazy xarray datasets, by which they are known again."""

from __future__ import annotations

from math import prod
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

from streampca.readers.lazy import Array, Box, LazyArray, as_lazy, lengths
from streampca.readers.origins import Origins, origins_of
from streampca.readers.source import Field, Source, is_dask
from streampca.readers.xarray_coding import DECODED

_CHUNK_BYTES = 32 << 20


class _Published(LazyArray):
    """A field under a Dask array, by which that array is known again."""

    def __init__(self, source: Source, field: Field) -> None:
        self.origin: tuple[Source, Field] | None = source, field
        self.array = as_lazy(field.array)
        self.shape, self.dtype, self.remote = self.array.shape, self.array.dtype, self.array.remote

    def read(self, box: Box) -> Array:
        return self.array.read(box)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"origin": None}  # workers need no labels


_PUBLISHED: WeakValueDictionary[str, _Published] = WeakValueDictionary()


def _chunks(field: Field, sample_dims: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    """Whole grains, gathered along the features first and then along the samples."""
    shape = field.array.shape
    cuts = [
        lengths(chunk_sizes, size) or (0,) for chunk_sizes, size in zip(field.chunk_sizes, shape, strict=True)
    ]
    for axis in sorted(range(len(shape)), key=lambda axis: (field.dims[axis] in sample_dims, -axis)):
        count = _CHUNK_BYTES // max(1, prod(map(max, cuts)) * field.array.dtype.itemsize)
        if count > 1:
            cuts[axis] = tuple(sum(cuts[axis][i : i + count]) for i in range(0, len(cuts[axis]), count))
    return tuple(cuts)


def to_dataset(source: Source) -> xr.Dataset:
    import dask.array as da

    variables = {}
    for field in source.fields:
        array = field.array
        if not is_dask(array):
            published = _Published(source, field)
            meta = np.empty((0,) * published.ndim, published.dtype)
            chunks, name = _chunks(field, source.sample_dims), f"open-{field.name}-{uuid4().hex}"
            array = da.from_array(published, chunks, name=name, fancy=False, meta=meta)
            _PUBLISHED[array.name] = published
        encoding = {"source": source.paths[0], DECODED: source.paths} if source.paths else {}
        variables[field.name] = xr.Variable(field.dims, array, field.attrs, encoding)
    return xr.Dataset(variables, None if source.labels is None else source.labels.coords)


def origin_of(name: str) -> tuple[Source, Field] | None:
    published = _PUBLISHED.get(name)
    return None if published is None else published.origin


def sources_behind(origins: Origins) -> list[Source]:
    """Those that `open` published, and that an array is computed from."""
    arrays = origins.own_arrays.values()
    return [array.origin[0] for array in arrays if isinstance(array, _Published) and array.origin]


def comes_from_open(array: Any) -> bool:
    """Whether a field's array is computed from `open`, whose Dask arrays take a new name each time."""
    return is_dask(array) and bool(sources_behind(origins_of(array)))
