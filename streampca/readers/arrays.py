"""Arrays that the caller holds: NumPy, Dask, sparse, Zarr and h5py."""

from __future__ import annotations

from math import prod
from os import PathLike
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.decoding import Coding, check_real, decoded, float_type
from streampca.readers.foreign import Backing, with_backing
from streampca.readers.lazy import Array, Box, LazyArray, lengths, map_blocks
from streampca.readers.mapped import Mapped, shared_map
from streampca.readers.origins import is_a
from streampca.readers.request import Request, listing
from streampca.readers.source import ChunkSizes, Field, Source, is_dask
from streampca.readers.stored import bare_dims

DENSE_BLOCK_BYTES = 16 << 20
_CONTAINERS = (("h5py", "Group"), ("zarr", "Group"), ("netCDF4", "Dataset"))


def _is_sparse(data: Any) -> bool:
    return hasattr(data, "nnz")


def _is_ready(array: Any) -> bool:
    dtype = array.dtype
    return type(array) is np.ndarray and dtype.isnative and (dtype.kind in "iu" or dtype.char in "fd")


def _value_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.kind == "O" else float_type(dtype)


def _to_values(block: Any) -> Array:
    """A block of any kind as floats, with NaN where it is masked."""
    dtype = _value_type(block.dtype)
    if _is_sparse(block):
        return np.asarray(block.astype(dtype).todense())
    try:
        return np.asarray(np.ma.filled(block.astype(dtype, copy=False), np.nan))
    except ValueError as error:
        raise InputError(f"the data holds text, not only numbers ({error}): convert or remove it") from None


def _unmasked_integers(block: Any) -> Array:
    if np.ma.is_masked(block):
        raise InputError("the Dask array's blocks are masked integers: convert it with .astype(float) first")
    return np.asarray(block)


class _Converted(LazyArray):
    """An array in memory whose blocks need converting."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, _value_type(array.dtype)

    def read(self, box: Box) -> Array:
        return _to_values(self.array[box])

    def read_into(self, box: Box, out: Array) -> None:
        out[...] = self.read(box)


def _sliceable(array: Any) -> Any:
    """Of SciPy's sparse formats, only the compressed ones slice quickly."""
    slow = hasattr(array, "tocsr") and array.ndim == 2 and array.format not in ("csr", "csc")
    return array.tocsr() if slow else array


def _in_bounded_blocks(array: Any, meta: Any) -> Any:
    """Split sparse blocks into runs of rows that are small even when dense."""
    row_bytes = _value_type(array.dtype).itemsize * prod(array.chunksize[1:])
    step = max(1, DENSE_BLOCK_BYTES // max(1, row_bytes))
    if array.chunksize[0] <= step:
        return array
    rows = tuple(length for block in array.chunks[0] for length in lengths(step, block))
    return array.map_blocks(_sliceable, meta=_sliceable(meta)).rechunk({0: rows}, method="tasks")


def as_values(array: Any, what: str) -> tuple[Any, ChunkSizes]:
    """A NumPy, sparse or Dask array as a field's array, and its grain."""
    ones = (1,) * array.ndim
    if _is_ready(array):
        return array, ones
    if array.dtype.kind != "O":
        check_real(array.dtype, what)
    if is_dask(array):
        if np.isnan(array.shape).any():
            raise InputError(f"{what} has chunks of unknown size: call compute_chunk_sizes() on it first")
        from dask.array.utils import meta_from_array

        if _is_sparse(blocks := meta_from_array(array)):
            array = _in_bounded_blocks(array, blocks)
        # Blocks may be masked whatever the array declares. Integers that are not stay as they are.
        if _is_ready(blocks) and array.dtype.kind != "f":
            return map_blocks(array, _unmasked_integers, array.dtype), array.chunks
        return map_blocks(array, _to_values, _value_type(array.dtype)), array.chunks
    if shared_map(array) is not None:
        return Mapped(array, _value_type(array.dtype)), ones
    if isinstance(array, np.memmap):
        return as_values(np.asarray(array), what)
    return _Converted(_sliceable(array)), ones


def check_bare_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise InputError(
            f"expected samples by features, got a {len(shape)}-D array of shape {shape}. Reshape your data "
            "with array.reshape(-1, 1) if it is one feature, or array.reshape(1, -1) if it is one sample"
        )
    check_features(shape, shape[1:])


def check_features(shape: tuple[int, ...], feature_shape: Any) -> None:
    if 0 in feature_shape:
        raise InputError(f"found data with 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def bare_sample_dims(dims: tuple[str, ...], request: Request) -> tuple[str, ...]:
    if request.feature_dims is not None:  # the model matches a bare array by its shape
        return request.dims if request.dims and set(request.dims) <= set(dims) else dims[:1]
    if request.variables not in (None, ("data",)):
        raise InputError(f"a bare array has no variable {request.variables}: leave out variables=")
    for dim in request.dims or ():
        if dim not in dims:
            raise InputError(f"a bare array has no dimension {dim!r}: set dim= to one of {listing(dims)}")
    return request.dims or dims[:1]


def read_array(data: Any, request: Request) -> Source:
    backings = []
    if type(data) is not np.ndarray:
        if is_a(data, "zarr", "Array") or is_a(data, "h5py", "Dataset") or is_a(data, "netCDF4", "Variable"):
            from streampca.readers.handles import read_handle

            return read_handle(data, request)
        if is_dask(data) or isinstance(data, np.memmap):
            backings.append(Backing(data))
        elif not _is_sparse(data) and not np.ma.isMaskedArray(data):
            data = _to_numpy(data)
    if (
        data.shape[:1] > (0,)
        and data.ndim == 1
        and data.dtype.kind in "OUT"
        and isinstance(data[0], str | PathLike)
    ):
        raise InputError("cannot read an array of text: if it holds paths, pass them as a list")
    check_bare_shape(data.shape)
    dims, (array, chunk_sizes) = bare_dims(data.ndim), as_values(data, "the array")
    field = Field("data", dims, decoded(array, Coding(array.dtype, "the array")), chunk_sizes)
    for backing in backings:
        field = backing.written_only(field, request, as_stored=False)
    source = Source((field,), bare_sample_dims(dims, request), None, "dask" if is_dask(data) else "array")
    return with_backing(source, backings)


def _to_numpy(data: Any) -> Array:
    if hasattr(data, "columns"):  # as an array it would be loaded whole, and lose the names that match it
        raise InputError(
            f"cannot read a {type(data).__module__.partition('.')[0]} {type(data).__name__}: "
            "pass a pandas DataFrame, or the path of its Parquet or CSV files"
        )
    if any(is_a(data, *kind) for kind in _CONTAINERS):
        raise InputError(f"a {type(data).__name__} holds several arrays: pass one of them, or the path")
    if isinstance(data, np.lib.npyio.NpzFile):
        raise InputError(f"an .npz file holds several arrays: pass one of {listing(data)}")
    if type(data).__module__.startswith("netCDF4"):
        raise InputError("cannot read a variable of a netCDF4.MFDataset: pass the list of its files' paths")
    if hasattr(data, "read") and hasattr(data, "seek"):
        raise InputError("cannot read an open file: pass its path or URL")
    if isinstance(data, list | tuple) and data and getattr(data[0], "ndim", 0) > 1:
        raise InputError(
            "a list of arrays may be batches or samples: pass iter(arrays) for batches of samples, "
            "or numpy.stack(arrays) if each is one sample"
        )
    try:
        masked = isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data))
        array: Array = np.ma.array(data) if masked else np.asanyarray(data)
        array = array if np.ma.isMaskedArray(array) else np.asarray(array)
    except ValueError:
        raise InputError("the rows differ in length: give every sample the same features") from None
    if array.dtype.kind == "O" and not array.ndim:
        raise InputError(
            f"cannot read a {type(data).__name__}: pass a path, an array, a table or xarray data"
        )
    return array
