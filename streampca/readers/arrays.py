"""Unlabelled arrays that the caller holds: NumPy, memory maps, sparse, Dask, Zarr, h5py and netCDF4."""

from __future__ import annotations

import mmap
import weakref
from dataclasses import replace
from math import prod
from os import PathLike
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from streampca.errors import InputError
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.decoding import Coding, apply_coding, check_real, float_type
from streampca.readers.filesystem import wrap_io_errors
from streampca.readers.lazy import (
    LazyArray,
    Region,
    chunk_lengths,
    index_along,
    is_dask,
    is_instance,
    map_blocks,
)
from streampca.readers.provenance import Provenance, with_provenance, wrap_handle
from streampca.readers.scratch import ScratchFile
from streampca.readers.source import ChunkSizes, Field, FieldArray, ReadOptions, Source, format_names
from streampca.readers.sparse import is_sparse
from streampca.readers.sparse_dask import SparseChunks
from streampca.readers.sparse_formats import as_sparse_array, from_parts
from streampca.readers.variables import LibraryArray, StoredVariable, bare_dims, to_field
from streampca.typing import Array

_SPAN_BYTES = 8 << 20
_NEIGHBOURS = 2 << 20  # a fault maps the pages around it too
DENSE_BLOCK_BYTES = 16 << 20
_HANDLES = (("zarr", "Array"), ("h5py", "Dataset"), ("netCDF4", "Variable"))
_CONTAINERS = (("h5py", "Group"), ("zarr", "Group"), ("netCDF4", "Dataset"))


def _shared_map(array: Any) -> mmap.mmap | None:
    """The memory map behind an array, if its pages can be released. Copy-on-write pages cannot."""
    if not isinstance(array, np.memmap) or array.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
        return None
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class MemoryMappedArray(LazyArray):
    """A memory map whose pages are released after use, so that they do not count as our memory."""

    in_memory = True

    def __init__(self, array: Array, dtype: np.dtype[Any]) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype

    def _release_pages(self, view: Array) -> None:
        if (pages := _shared_map(self.array)) is not None:  # a pickled copy has none
            origin = byte_bounds(np.frombuffer(pages, np.uint8))[0]
            low, high = (address - origin for address in byte_bounds(view))
            low = max(0, low - _NEIGHBOURS) // mmap.PAGESIZE * mmap.PAGESIZE
            pages.madvise(mmap.MADV_DONTNEED, low, high - low)

    def read(self, region: Region) -> Array:
        view = self.array[region]
        if view.dtype != self.dtype or not (view.size and view.flags.c_contiguous and view.flags.aligned):
            return super().read(region)
        owner = np.frombuffer(view.data.toreadonly(), self.dtype)  # every view of it keeps it alive
        weakref.finalize(owner, self._release_pages, view)
        return owner.reshape(view.shape)

    def read_into(self, region: Region, out: Array) -> None:
        view = self.array[region]
        axis = int(np.argmax(np.abs(view.strides) * (np.array(view.shape) > 1)))
        step = max(1, _SPAN_BYTES // max(1, abs(view.strides[axis])))
        for start in range(0, view.shape[axis], step):
            key = index_along(axis, slice(start, start + step))
            out[key] = view[key]
            self._release_pages(view[key])


def _is_ready(array: Any) -> bool:
    """Whether an array can be a field's array with no conversion."""
    dtype = array.dtype
    return type(array) is np.ndarray and dtype.isnative and (dtype.kind in "iu" or dtype.char in "fd")


def _value_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.kind == "O" else float_type(dtype)


def _to_values(block: Any) -> Array:
    """A block of any kind as floats, with NaN where it is masked."""
    dtype = _value_type(block.dtype)
    if is_sparse(block):
        return np.asarray(block.astype(dtype).todense())
    try:
        return np.asarray(np.ma.filled(block.astype(dtype, copy=False), np.nan))
    except ValueError as error:
        raise InputError(f"the data holds text, not only numbers ({error}): convert or remove it") from None


def _unmasked_integers(block: Any) -> Array:
    if np.ma.is_masked(block):
        raise InputError("the Dask array's blocks are masked integers: convert it with .astype(float) first")
    return np.asarray(block)


class _ConvertedArray(LazyArray):
    """A sparse, masked or other array in memory, converted to floats one block at a time."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, _value_type(array.dtype)

    def read(self, region: Region) -> Array:
        return _to_values(self.array[region])


def _sliceable(array: Any) -> Any:
    """Convert a sparse matrix to CSR unless it is CSR or CSC, the only formats that slice quickly."""
    slow = hasattr(array, "tocsr") and array.ndim == 2 and array.format not in ("csr", "csc")
    return array.tocsr() if slow else array


def _in_bounded_blocks(array: Any, meta: Any) -> Any:
    """Split the sparse blocks of a Dask array by rows, so that each is small even when dense."""
    row_bytes = _value_type(array.dtype).itemsize * prod(array.chunksize[1:])
    step = max(1, DENSE_BLOCK_BYTES // max(1, row_bytes))
    if array.chunksize[0] <= step:
        return array
    rows = tuple(length for block in array.chunks[0] for length in chunk_lengths(step, block))
    return array.map_blocks(_sliceable, meta=_sliceable(meta)).rechunk({0: rows}, method="tasks")


def as_values(array: Any, what: str) -> tuple[FieldArray, ChunkSizes]:
    """A NumPy, sparse or Dask array as a field's array, and its chunk sizes."""
    ones = (1,) * array.ndim
    if _is_ready(array):
        return array, ones
    if array.dtype.kind != "O":
        check_real(array.dtype, what)
    if is_dask(array):
        if np.isnan(array.shape).any():
            raise InputError(f"{what} has chunks of unknown size: call compute_chunk_sizes() on it first")
        from dask.array.utils import meta_from_array

        if is_sparse(blocks := meta_from_array(array)):
            array = _in_bounded_blocks(array, blocks)
        # Blocks may be masked whatever the array declares. Integers that are not stay as they are.
        if _is_ready(blocks) and array.dtype.kind != "f":
            return map_blocks(array, _unmasked_integers, array.dtype), array.chunks
        return map_blocks(array, _to_values, _value_type(array.dtype)), array.chunks
    if _shared_map(array) is not None:
        return MemoryMappedArray(array, _value_type(array.dtype)), ones
    if isinstance(array, np.memmap):
        return as_values(np.asarray(array), what)
    if is_sparse(array) and array.ndim == 2 and not getattr(array, "fill_value", 0):
        matrix = as_sparse_array(array, what)
        return matrix, ones if matrix.in_memory else (1, array.shape[1])
    return _ConvertedArray(array), ones


def with_sparse_chunks(field: Field, data: Any, coding: Coding) -> Field:
    """Let the field of a Dask matrix keep its sparse chunks, unless decoding would change their values."""
    if not is_dask(data) or data.ndim != 2 or coding.masks or coding.packed:
        return field
    from dask.array.utils import meta_from_array

    if not is_sparse(blocks := meta_from_array(data)) or getattr(blocks, "fill_value", None):
        return field
    return replace(field, sparse_chunks=SparseChunks(field.array, data, coding.what))


def check_bare_shape(shape: tuple[int, ...]) -> None:
    """Raise unless an unlabelled array has a sample axis and at least one feature."""
    if len(shape) < 2:
        raise InputError(
            f"expected samples by features, got a {len(shape)}-D array of shape {shape}. Reshape your data "
            "with array.reshape(-1, 1) if it is one feature, or array.reshape(1, -1) if it is one sample"
        )
    if 0 in shape[1:]:
        raise InputError(f"found data with 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def sample_dims_of(dims: tuple[str, ...], options: ReadOptions) -> tuple[str, ...]:
    if options.feature_dims is not None:  # the model matches a bare array by its shape
        return options.dims if options.dims and set(options.dims) <= set(dims) else dims[:1]
    if options.variables not in (None, ("data",)):
        raise InputError(f"a bare array has no variable {options.variables}: leave out variables=")
    for dim in options.dims or ():
        if dim not in dims:
            raise InputError(
                f"a bare array has no dimension {dim!r}: set dim= to one of {format_names(dims)}"
            )
    return options.dims or dims[:1]


def read_array(data: Any, options: ReadOptions) -> Source:
    """An unlabelled array, or anything that NumPy can convert to one, as a source."""
    provenances = []
    if type(data) is not np.ndarray:
        if any(is_instance(data, *kind) for kind in _HANDLES):
            return _read_handle(data, options)
        if any(is_instance(data, "anndata.abc", name) for name in ("CSRDataset", "CSCDataset")):
            return _read_sparse_dataset(data, options)
        if is_dask(data) or isinstance(data, np.memmap):
            provenances.append(Provenance(data))
        elif not is_sparse(data) and not np.ma.isMaskedArray(data):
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
    coding = Coding(array.dtype, "the array")
    field = with_sparse_chunks(Field("data", dims, apply_coding(array, coding), chunk_sizes), data, coding)
    for provenance in provenances:
        field = provenance.check_unwritten(field, options, as_stored=False)
    source = Source((field,), sample_dims_of(dims, options), None, "dask" if is_dask(data) else "array")
    return with_provenance(source, provenances)


def _to_numpy(data: Any) -> Array:
    """Convert an array-like to NumPy, with a specific error for each thing that is often mistaken for one."""
    if hasattr(data, "columns"):  # as an array it would be loaded whole, and lose the names that match it
        raise InputError(
            f"cannot read a {type(data).__module__.partition('.')[0]} {type(data).__name__}: "
            "pass a table of pandas, pyarrow, Polars or Dask, or the path of its Parquet or CSV files"
        )
    if any(is_instance(data, *kind) for kind in _CONTAINERS):
        raise InputError(f"a {type(data).__name__} holds several arrays: pass one of them, or the path")
    if isinstance(data, np.lib.npyio.NpzFile):
        raise InputError(f"an .npz file holds several arrays: pass one of {format_names(data)}")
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


class _Netcdf4RawArray(LibraryArray):
    """The stored numbers of a netCDF4 variable, whatever masking and scaling the caller has set."""

    def read(self, region: Region) -> Array:
        variable = self.array
        with netcdf_lock():
            mask, scale = variable.mask, variable.scale
            variable.set_auto_maskandscale(False)
            try:
                return super().read(region)
            finally:
                variable.set_auto_mask(mask)
                variable.set_auto_scale(scale)


class _Netcdf4Variable(StoredVariable):
    """A netCDF4 variable that the caller opened."""

    netcdf = True

    def __init__(self, variable: Any) -> None:
        with netcdf_lock():
            self.what = f"the NetCDF variable {variable.name!r}"
            self.shape, self.dims, self.dtype = variable.shape, variable.dimensions, np.dtype(variable.dtype)
            self.attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
            self.chunks = tuple(chunks) if isinstance(chunks := variable.chunking(), list) else None
            self.array = _Netcdf4RawArray(variable, self.what, portable=False)

    def raw(self) -> LazyArray:
        return self.array


def _read_sparse_dataset(matrix: Any, options: ReadOptions) -> Source:
    """A sparse matrix that anndata has opened in a file. It is read through the same handles."""
    with wrap_io_errors("the backed sparse matrix, whose file may be closed,"):
        handles = [matrix.group[name] for name in ("data", "indices", "indptr")]
        parts = [wrap_handle(handle).raw() for handle in handles]
        check_bare_shape(matrix.shape)
        array = from_parts(matrix.format, parts, matrix.shape, "the backed matrix", ScratchFile())
        provenance = Provenance(handles)
    field = Field("data", bare_dims(2), array, (1, array.shape[1]))
    return with_provenance(Source((field,), sample_dims_of(field.dims, options), None, "array"), [provenance])


def _read_handle(handle: Any, options: ReadOptions) -> Source:
    """A Zarr, h5py or netCDF4 array that the caller opened. It is read through its own library."""
    with wrap_io_errors(f"the {type(handle).__module__.partition('.')[0]} array, whose file may be closed,"):
        is_netcdf4 = is_instance(handle, "netCDF4", "Variable")
        variable = _Netcdf4Variable(handle) if is_netcdf4 else wrap_handle(handle)
        provenance = Provenance(handle)
        check_bare_shape(variable.shape)
        variable.dims = dims = bare_dims(len(variable.shape))
        field, n_absent = to_field("data", variable, options)
    notes = {"absent_chunks": n_absent} if n_absent else {}
    source = Source((field,), sample_dims_of(dims, options), None, "array", (), options.non_default, notes)
    return with_provenance(source, [provenance])
