"""A `LazyArray` as an xarray variable, with no Dask graph."""

from __future__ import annotations

from typing import Any

import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # xarray's guide to backends prescribes this module

from streampca.readers.lazy import LazyArray


class _BackendArray(BackendArray):
    def __init__(self, array: LazyArray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self.array.__getitem__)


def lazy_variable(dims: tuple[str, ...], array: LazyArray, *metadata: Any) -> xr.Variable:
    """An xarray variable that reads its values when they are used. `metadata` is its attrs and encoding."""
    return xr.Variable(dims, indexing.LazilyIndexedArray(_BackendArray(array)), *metadata)
