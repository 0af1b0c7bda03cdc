"""A shortcut that reads the result of `xarray.open_mfdataset` with our own decoders.

xarray decodes NetCDF under one lock, in a task for each chunk. We may bypass it only if the variable is
exactly its files, concatenated and perhaps selected. A Dask array's name is a hash of everything that made
it: each file's path, time and options, and every later step. So this module guesses those steps, repeats
them on empty arrays, and compares the names. If they differ, for whatever reason, xarray does the reading.

The files are not opened again with xarray: that is as slow as decoding them, and not safe in threads.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import psutil
import xarray as xr
from dask.base import tokenize

from streampca.errors import InputError
from streampca.readers.concat import concat_field
from streampca.readers.file_dataset import FileDataset, concat_labels, load_labels, open_group
from streampca.readers.filesystem import File, natural_order, wrap_io_errors
from streampca.readers.lazy import LazyArray, Region, block_keys, replace_at
from streampca.readers.provenance import Provenance
from streampca.readers.source import Field
from streampca.readers.subset import squeeze_field, take_field
from streampca.readers.variables import Group, StoredVariable
from streampca.typing import Array

LEAST_BYTES = 16 << 20  # xarray reads less than this in no time
_TASK_BYTES = 256 << 10  # take as long to decode as Dask and xarray spend on one task
_FEW_FILES = 8
_CACHED_VALUES = 1 << 17
_MOST_SELECTED = 4  # dimensions, whose every order is tried
_OPENED = re.compile(r"open_dataset-(.+)-([0-9a-f]{32})")
Names: TypeAlias = Mapping[File, tuple[str, str]]  # the variable's in each file, and its Dask array's


class _NotVerified(Exception):
    """The variable could not be shown to equal its files."""


def _require(condition: Any) -> None:
    if not condition:
        raise _NotVerified


class _XarrayDecodedArray(LazyArray):
    """Stored numbers, masked and unpacked with xarray's rounding, so that every bit is the same."""

    def __init__(self, stored: StoredVariable, dtype: np.dtype[Any]) -> None:
        self.array, self.shape, self.dtype = stored.raw(), stored.shape, dtype
        fills, scales, offsets = (
            [number for name in names for number in np.ravel(stored.attrs.get(name, ()))]
            for names in (("_FillValue", "missing_value"), ("scale_factor",), ("add_offset",))
        )
        numbers = [*fills, *scales, *offsets]
        # The Dask name says nothing of linked files, and a filter that h5py lacks is quicker through xarray.
        _require(not getattr(self.array, "others", ()) and not getattr(self.array, "needs_plugin", False))
        _require("_Unsigned" not in list(stored.attrs) and len(scales) < 2 and len(offsets) < 2)
        _require(all(isinstance(number, np.integer | np.floating) for number in numbers))
        _require(all(self.shape) and np.can_cast(stored.dtype, dtype) and (dtype.kind == "f" or not numbers))
        self.fills, self.scales, self.offsets = {fill for fill in fills if fill == fill}, scales, offsets

    def read_into(self, region: Region, out: Array) -> None:
        self.array.read_converted(region, out)
        for key in block_keys(out.shape, _CACHED_VALUES):
            values = out[key]
            for fill in self.fills:
                np.copyto(values, np.nan, where=values == fill)
            for scale in self.scales:
                values *= scale
            for offset in self.offsets:
                values += offset


def _names_on_opening(
    variable: xr.Variable, statuses: Mapping[File, os.stat_result], strings: Collection[str]
) -> Names:
    """The Dask names that xarray would give the files now, opened with no option but `chunks`."""
    found = {match[2]: (match[1], match[0]) for match in map(_OPENED.fullmatch, strings) if match}
    dim, length = variable.dims[0], variable.data.chunksize[0]
    spellings: Any = str, Path, os.path.relpath, lambda path: Path(os.path.relpath(path))
    for spell, chunks in product(spellings, ({}, "auto", -1, {dim: length}, {dim: -1}, {dim: "auto"})):
        names = {}
        for file, status in statuses.items():
            token = tokenize(spell(file.path), status.st_mtime, "netcdf4", chunks, drop_variables=None)
            if token not in found:
                break
            names[file] = found[token]
        else:
            return names
    raise _NotVerified


def _require_same_files(statuses: Collection[os.stat_result]) -> None:
    """Require that the files on disk are those that xarray has open.

    A Dask name covers only the modification time, which a writer can preserve and another file can share.
    """
    _require(sys.platform != "win32")
    import fcntl

    started = psutil.Process().create_time()  # may be a second early, never late
    _require(
        all(status.st_ctime_ns == status.st_mtime_ns or status.st_ctime < started for status in statuses)
    )
    # Where a folder or a link was swapped, xarray still reads the old file through a handle.
    times, files = (
        {status.st_mtime for status in statuses},
        {(status.st_dev, status.st_ino) for status in statuses},
    )
    for handle in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # closed meanwhile
            status, mode = os.fstat(handle), fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE
            if (status.st_dev, status.st_ino) in files:  # a writer may have edits that are not saved
                _require(mode == os.O_RDONLY)
            elif mode == os.O_RDONLY:  # as xarray's are; a log may well be written in the same tick
                _require(status.st_mtime not in times or not os.path.isfile(handle))


def _file_dataset(file: File, variables: Group, name: str, variable: xr.Variable, first: bool) -> FileDataset:
    _require(name in variables and (stored := variables[name]).dtype.kind in "fiu")
    sizes = dict(zip(stored.dims, stored.shape, strict=True))
    _require(len(sizes) == len(stored.shape))
    chunk_sizes = tuple(map(min, stored.chunks or (1,) * len(sizes), stored.shape))
    field = Field(name, stored.dims, _XarrayDecodedArray(stored, variable.dtype), chunk_sizes)
    dataset = FileDataset(file, [field], contiguous=set() if stored.chunks else {name})
    if variable.data.name.startswith("getitem-"):
        # NetCDF pads a variable to the longest on an unlimited dimension, which a selection would hide.
        for other in variables.values() if stored.may_be_short else ():
            _require(all(n <= sizes.get(dim, n) for dim, n in zip(other.dims, other.shape, strict=True)))
        # Files are most often joined along their first dimension, and then share the others.
        axes = [dim for dim in stored.dims[: None if first else 1] if dim in variables]
        dataset.labels = load_labels(
            variables, [d for d in axes if variables[d].dims == (d,)], all_attrs=False
        )
    return dataset


def _joined(
    datasets: Sequence[FileDataset], names: Names, strings: Collection[str]
) -> tuple[Sequence[FileDataset], str, Any]:
    """Reproduce the concatenation: the files in order, its dimension, and an empty Dask array of its name."""
    dims, empties = datasets[0].fields[0].dims, {}
    for dataset in datasets:
        array = dataset.fields[0].array
        _require(dataset.fields[0].dims == dims)
        chunks, meta = [(size,) for size in array.shape], np.empty((0,) * len(dims), array.dtype)
        empties[dataset.file] = da.Array({}, names[dataset.file][1], chunks, meta=meta)
    keys: Any = lambda dataset: dataset.file.name, lambda dataset: natural_order(dataset.file)
    for (axis, dim), key in product(enumerate(dims), keys):
        if len({replace_at(empty.shape, axis, 0) for empty in empties.values()}) == 1:
            ordered = sorted(datasets, key=key)
            if (
                whole := da.concatenate([empties[dataset.file] for dataset in ordered], axis)
            ).name in strings:
                return ordered, dim, whole
    raise _NotVerified


def _positions(stored: xr.Variable, kept: xr.Variable) -> Array:
    """The positions in `stored` of the labels that a selection has `kept`."""
    known = pd.Index(stored.values)
    _require(known.is_unique and kept.ndim < 2)
    positions: Array = known.get_indexer(pd.Index(np.ravel(kept.values)))
    _require(positions.size and positions[0] >= 0 and (np.diff(positions) > 0).all())
    return positions.reshape(kept.shape)


def _indexers(positions: Array) -> Iterator[Any]:
    """The indexers that select these positions. Each gives a different Dask name."""
    if not positions.ndim:
        yield int(positions)
        return
    first, last, steps = int(positions[0]), int(positions[-1]), set(np.diff(positions).tolist()) or {1}
    for step in steps if len(steps) == 1 else ():
        yield from (slice(first, stop, step) for stop in {last + 1, last + step})
    yield positions


def _leads_to(name: str, empty: xr.Variable, wanted: Mapping[str, Array], strings: Collection[str]) -> bool:
    """Whether selecting `wanted`, in one call or several, gives an array of this name."""
    if not wanted:
        return bool(empty.data.name == name)
    for dims in (dims for count in range(len(wanted), 0, -1) for dims in combinations(wanted, count)):
        rest = {dim: positions for dim, positions in wanted.items() if dim not in dims}
        for indexers in product(*(_indexers(wanted[dim]) for dim in dims)):
            selected = empty.isel(dict(zip(dims, indexers, strict=True)))
            if selected.data.name in strings and _leads_to(name, selected, rest, strings):
                return True
    return False


def _selected(field: Field, dim: str, positions: Array) -> Field:
    field = take_field(field, {dim: positions.ravel()})
    return field if positions.ndim else squeeze_field(field, dim)


def _verified_field(
    variable: xr.Variable, coords: Mapping[Any, xr.Variable], provenance: Provenance
) -> Field:
    """The variable as a field that reads its files directly. Raises `_NotVerified` if in doubt."""
    array, files, strings = variable.data, provenance.netcdf_files, provenance.references.strings
    work = array.nbytes + array.npartitions * _TASK_BYTES
    _require(work >= LEAST_BYTES and array.size and array.ndim)
    # Every file must be opened, however few of them a selection has left.
    _require(0 < len(files) <= _FEW_FILES + work / _TASK_BYTES and not any(file.remote for file in files))
    _require(array.name.startswith(("open_dataset-", "concatenate-", "getitem-")))
    statuses = {file: os.stat(file.path) for file in files}
    names = _names_on_opening(variable, statuses, strings)
    _require_same_files(statuses.values())

    opened: list[FileDataset] = []
    for file in files:
        with wrap_io_errors(file.name), open_group(file, None) as variables:
            opened.append(_file_dataset(file, variables, names[file][0], variable, first=not opened))
    datasets, concat_dim, whole = _joined(opened, names, strings)
    field, wanted = concat_field(datasets, 0, concat_dim, datasets[0]), {}
    for dim, size in field.sizes.items() if whole.name != array.name else ():
        if variable.sizes.get(dim) != size:
            pieces = [dataset.labels.get(dim) for dataset in (datasets if dim == concat_dim else opened[:1])]
            known = [piece for piece in pieces if piece is not None]
            _require(dim in coords and len(known) == len(pieces))
            stored = concat_labels(dim, known, dim, [""] * len(known))
            _require(len(stored) == size)
            wanted[dim] = _positions(stored, coords[dim])
    _require(len(wanted) <= _MOST_SELECTED)
    _require(_leads_to(array.name, xr.Variable(field.dims, whole), wanted, strings))
    for dim, positions in wanted.items():
        field = _selected(field, dim, positions)
    _require(field.array.shape == variable.shape)
    return field


def read_from_files(
    variable: xr.Variable, coords: Mapping[Any, xr.Variable], provenance: Provenance
) -> Field | None:
    """The values that xarray would give, read by our decoders; None unless that is verified."""
    # Whatever is wrong with a file or its labels, the reading through xarray will report.
    with suppress(_NotVerified, InputError, OSError, TypeError, ValueError):
        return _verified_field(variable, coords, provenance)
    return None
