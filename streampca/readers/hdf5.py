"""NetCDF4 and plain HDF5 files.

h5py reads the metadata. It reads under one process-wide lock, so the common layouts are read here instead:
contiguous arrays, and chunks that are at most shuffled and deflated. Any other is left to the library.
"""

from __future__ import annotations

import gc
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

import deflate
import h5py
import numpy as np
import xarray as xr
from h5py.h5z import FILTER_DEFLATE, FILTER_SHUFFLE

from streampca.errors import InputError
from streampca.netcdf_lock import netcdf_lock
from streampca.readers import cf
from streampca.readers.contiguous import ContiguousArray, c_strides
from streampca.readers.decoding import Coding
from streampca.readers.filesystem import Fetch, File, describe, wrap_io_errors
from streampca.readers.lazy import (
    ChunkOverlap,
    LazyArray,
    Region,
    chunk_overlaps,
    index_along,
    new_buffer,
    replace_at,
)
from streampca.readers.source import format_names
from streampca.readers.unwritten import FillValue
from streampca.readers.variables import CellGroup, Group, LibraryArray, StoredVariable, bare_dims
from streampca.typing import Array

_PIPELINES = ((), (FILTER_DEFLATE,), (FILTER_SHUFFLE,), (FILTER_SHUFFLE, FILTER_DEFLATE))
_CACHED_VALUES = 1 << 18  # in smaller blocks, threads spend their time handing over the GIL
_SMALLEST_CHUNK = 8 << 10  # below this, HDF5's loop over chunks beats Python's
_INTERNAL_ATTRS = frozenset(
    ("CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4Dimid")
) | {"_Netcdf4Coordinates", "_nc3_strict"}
_RENAMED = "_nc4_non_coord_"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_PROBED_BYTES = 4 << 20  # at a time, of an array that has no chunks
_MOST_LINKS = 16  # HDF5's own limit, which ends a loop of them
_10X_DATASETS = ("barcodes", "indptr", "shape")
_REMOTE_LOCK = threading.RLock()


def _has_plain_layout(dataset: h5py.Dataset) -> bool:
    """Whether the stored bytes are NumPy's own, at offsets from the start of this file."""
    return bool(
        dataset.dtype.kind in "fiu"
        and dataset.dtype.itemsize <= 8
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        and not dataset.file.userblock_size
    )


def _filters(dataset: h5py.Dataset) -> tuple[int, ...]:
    plist = dataset.id.get_create_plist()
    return tuple(plist.get_filter(i)[0] for i in range(plist.get_nfilters()))


def _interleave(planes: Array, out: Array) -> None:
    """Combine byte planes into integers, in pairs. Shifts and ors are vectorised, and byte copies are not."""
    if len(planes) == 1:
        out[...] = planes[0]
    while len(planes) > 1:
        low, high = planes[::2], planes[1::2]
        wider = np.dtype(f"<u{2 * low.itemsize}")
        planes = out[None] if len(low) == 1 else new_buffer(low.shape, wider, temporary=True)
        planes[...] = high
        planes <<= 8 * low.itemsize
        planes |= low


def _unshuffle(data: Any, out: Array, first: int = 0) -> None:
    """Interleave the byte planes of `data`, from its value `first`, into the contiguous array `out`."""
    planes = np.frombuffer(data, np.uint8).reshape(out.itemsize, -1)[:, first : first + out.size]
    words = out.reshape(-1).view(f"<u{out.itemsize}")
    for start in range(0, out.size, _CACHED_VALUES):
        _interleave(planes[:, start : start + _CACHED_VALUES], words[start : start + _CACHED_VALUES])


def _chunk_index(dataset: h5py.Dataset) -> Array | None:
    """For each chunk its offset, its size (0 if unwritten) and its mask of skipped filters; or None."""
    # HDF5 gives wrong places where an axis other than the first may grow without limit.
    if dataset.chunks is None or None in dataset.maxshape[1:]:
        return None
    grid = [-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    index, rows = np.zeros((*grid, 3), np.int64), list[tuple[int, ...]]()
    dataset.id.chunk_iter(lambda c: rows.append((*c.chunk_offset, c.byte_offset, c.size, c.filter_mask)))
    table = np.array(rows, np.int64).reshape(-1, dataset.ndim + 3)
    table = table[(table[:, :-3] < dataset.shape).all(axis=1)]
    index[tuple((table[:, :-3] // dataset.chunks).T)] = table[:, -3:]
    return index


class Hdf5ChunkArray(LazyArray):
    """Chunks that are at most shuffled and deflated, located by HDF5 and decoded outside its lock."""

    def __init__(self, file: File, dataset: h5py.Dataset, index: Array) -> None:
        self.file, self.remote, self.filters, self.index = file, file.remote, _filters(dataset), index
        self.shape, self.chunks, self.stored = dataset.shape, dataset.chunks, dataset.dtype
        self.dtype, self.fill = self.stored.newbyteorder("="), dataset.fillvalue

    @classmethod
    def of(cls, file: File, dataset: h5py.Dataset) -> Hdf5ChunkArray | None:
        """The reader for a dataset, or None if its layout is better left to the library."""
        if dataset.chunks is None or _filters(dataset) not in _PIPELINES:
            return None
        size = prod(dataset.chunks) * dataset.dtype.itemsize
        many_small = size < _SMALLEST_CHUNK and prod(dataset.shape) > 8 * prod(dataset.chunks)
        if many_small or (index := _chunk_index(dataset)) is None:
            return None
        # A file may leave the chunks at its edges unfiltered, and says so nowhere that h5py shows.
        ragged = [axis for axis, n in enumerate(dataset.chunks) if dataset.shape[axis] % n]
        if _filters(dataset) and any((index[..., 1].take(-1, axis) == size).any() for axis in ragged):
            return None
        return cls(file, dataset, index)

    def read_into(self, region: Region, out: Array) -> None:
        def read_chunk(fetch: Fetch, overlap: ChunkOverlap) -> None:
            position, inside, target = overlap
            offset, size, skipped = self.index[position].tolist()
            if size:
                self._decode(fetch(offset, size), skipped, inside, out[target])
            else:
                out[target] = self.fill

        self.file.read_ranges(read_chunk, chunk_overlaps(region, self.chunks))

    def _decode(self, data: Any, skipped: int, inside: Region, out: Array) -> None:
        applied = [code for bit, code in enumerate(self.filters) if not skipped >> bit & 1]
        if FILTER_DEFLATE in applied:
            data = deflate.zlib_decompress(data, prod(self.chunks) * self.stored.itemsize)
        if FILTER_SHUFFLE not in applied:
            out[...] = np.frombuffer(data, self.stored).reshape(self.chunks)[inside]
        elif out.shape == self.chunks and out.flags.c_contiguous and self.stored.isnative:
            _unshuffle(data, out)
        else:
            chunk = new_buffer(self.chunks, self.stored, temporary=True)
            # Only the values from the region's first to its last are needed.
            corners = [[span.start, span.stop - 1] for span in inside]
            first, last = np.ravel_multi_index(corners, self.chunks).tolist()
            _unshuffle(data, chunk.reshape(-1)[first : last + 1], first)
            out[...] = chunk[inside]


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Switch off the garbage collector while h5py reads a remote file.

    h5py holds its lock while fsspec's thread fetches bytes. If the collector ran in that thread and met any
    h5py object, it would wait for the same lock for ever.
    """
    with _REMOTE_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextmanager
def _open(file: File, by_name: bool = False) -> Iterator[Any]:
    """Open a file with h5py, by default through a Python file object.

    That way HDF5 takes no file lock, and shares no state with the caller's own handles. But it then resolves
    links to other files to this one, so files that have such links must be opened `by_name`.
    """
    with file.open() as handle:
        if file.remote:
            if by_name:
                raise InputError(f"{file.name} points to other files: download them and open it from disk")
            handle.read(1)  # fetches the first block, where most metadata lies, outside the lock
        guard = _without_garbage_collection() if file.remote else nullcontext()
        with guard, h5py.File(file.path if by_name else handle, "r") as root:
            yield root


def _is_external(group: h5py.Group, path: str, depth: int = 0) -> bool:
    """Whether a path leads through an external link."""
    node = group.file if path.startswith("/") else group
    for name in filter(None, path.split("/")):
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None or depth > _MOST_LINKS:
            return False
        if isinstance(link, h5py.ExternalLink) or (
            isinstance(link, h5py.SoftLink) and _is_external(node, link.path, depth + 1)
        ):
            return True
        node = node.get(name) if "/" in path else None
    return False


def other_files(dataset: h5py.Dataset) -> list[str]:
    """The external and virtual source files of a dataset.

    Raises if a virtual source is absent, for which HDF5 would silently give the fill value.
    """
    own = os.path.abspath(dataset.file.filename)
    paths = [os.path.abspath(name) for name, _, _ in dataset.external or ()]
    sources = dataset.virtual_sources() if dataset.is_virtual else ()
    for name, inner in dict.fromkeys((source.file_name, source.dset_name) for source in sources):
        places = [own] if name == "." else [os.path.join(os.path.dirname(own), name), name]
        if (path := next(filter(os.path.exists, places), None)) is None:
            raise InputError(f"{own} points to {name}, which is absent: restore it")
        with nullcontext(dataset.file) if name == "." else h5py.File(path, "r") as root:
            if inner not in root:
                raise InputError(f"{own} points to {inner!r} in {path}, which is absent: restore it")
            paths += [os.path.abspath(root[inner].file.filename), *other_files(root[inner])]
    return list(dict.fromkeys(paths))


class Hdf5Attributes(Mapping[str, Any]):
    """Attributes as NetCDF shows them. Each is read on first use, as most are never needed."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.stored = dataset.attrs
        self.known: dict[str, Any] = {}

    @cached_property
    def names(self) -> list[str]:
        return list(self.stored)

    def __getitem__(self, name: str) -> Any:
        if name not in self.known:
            if name not in self.names:
                raise KeyError(name)
            value = self.stored[name]
            if isinstance(value, h5py.Empty):
                value = ""
            if isinstance(value, np.ndarray) and value.size == 1:
                value = value.flat[0]
            self.known[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        return self.known[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name not in _INTERNAL_ATTRS)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Hdf5LibraryArray(LazyArray):
    """A dataset of any layout, read by HDF5 itself. `others` are the files that it links to."""

    def __init__(self, file: File, name: str, dataset: h5py.Dataset, others: Sequence[File]) -> None:
        self.file, self.name, self.others, self.remote = file, name, others, file.remote
        self.shape, self.dtype = dataset.shape, dataset.dtype.newbyteorder("=")
        self.needs_plugin = not all(map(h5py.h5z.filter_avail, _filters(dataset)))

    @property
    def inputs(self) -> Sequence[File]:
        return [self.file, *self.others]

    def read_into(self, region: Region, out: Array) -> None:
        for file in self.inputs if self.remote else self.others:  # opening a local file checks it
            file.check_unchanged()
        with wrap_io_errors(self.file.name):
            if self.needs_plugin and not self.file.remote:
                out[...] = self._through_netcdf(region)
                return
            with _open(self.file, bool(self.others)) as root:
                if out.flags.c_contiguous and out.ndim and out.dtype.kind != "b":
                    root[self.name].read_direct(out, region)
                else:
                    out[...] = root[self.name][region]

    def _through_netcdf(self, region: Region) -> Any:
        """Read with the NetCDF library, which has filters that h5py lacks, such as zstd."""
        group, _, name = self.name.rpartition("/")
        with (
            self.file.open(),
            netcdf_lock(),
            xr.open_dataset(
                self.file.path, engine="netcdf4", group=group or None, decode_cf=False, lock=False
            ) as dataset,
        ):
            return dataset.variables[name.removeprefix(_RENAMED)][region].values


class _Hdf5Variable(StoredVariable):
    """An h5py dataset, whether the caller opened it or we did."""

    def __init__(self, dataset: h5py.Dataset, what: str) -> None:
        self.dataset, self.what = dataset, what
        self.attrs: Hdf5Attributes = Hdf5Attributes(dataset)
        self.shape, self.dtype, self.chunks = dataset.shape or (), dataset.dtype, dataset.chunks

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        # Unlike Zarr, HDF5 stores every chunk that is written, so most arrays can be seen to be complete.
        dataset = self.dataset
        if not dataset.size or not dataset.shape:
            return None
        value = coding.decoded(np.array([dataset.fillvalue], dataset.dtype.newbyteorder("=")))[0]
        if np.isnan(value):
            return None
        rows = max(1, _PROBED_BYTES * len(dataset) // dataset.nbytes)
        chunks = dataset.chunks or (min(rows, len(dataset)), *dataset.shape[1:])
        fill = FillValue(values, self.what, float(value), coding.step, chunks, sample_axis)
        n_chunks = prod(-(-size // chunk) for size, chunk in zip(dataset.shape, chunks, strict=True))
        if dataset.chunks and dataset.id.get_num_chunks() < n_chunks:
            return (
                fill if (index := _chunk_index(dataset)) is None else replace(fill, absent=index[..., 1] == 0)
            )
        # A virtual array shows the fill value wherever it maps no source.
        if dataset.is_virtual:
            return fill
        # NetCDF has a fill value of its own, unless the writer has promised to write everything.
        return fill if not self.netcdf and _ends_unwritten(dataset, chunks, sample_axis) else None


class _FileVariable(_Hdf5Variable):
    """A variable of a file that we opened. `linked` says that its values lie in other files."""

    def __init__(self, path: str, dataset: h5py.Dataset, group: _Hdf5Group, linked: bool) -> None:
        self.file, self.path, self.group, self.linked = group.file, path, group, linked
        self.name = path.rpartition("/")[2].removeprefix(_RENAMED)
        super().__init__(dataset, f"{self.name!r} in {self.file.name}")
        self.is_scale = "CLASS" in self.attrs.names and "NAME" in self.attrs.names
        self.named = self.is_scale or bool({"DIMENSION_LIST", "DIMENSION_LABELS"} & {*self.attrs.names})
        self.netcdf = self.named and group.is_netcdf
        self.dims = self._dims()

    def _dims(self) -> tuple[str, ...]:
        if self.is_scale and len(self.shape) == 1:
            return (self.name,)
        dims = bare_dims(len(self.shape))
        if "DIMENSION_LIST" in self.attrs.names:
            links = zip(self.dataset.attrs["DIMENSION_LIST"], dims, strict=True)
            return tuple(self._name_of(refs[-1]) if len(refs) else bare for refs, bare in links)
        if self.is_scale and "_Netcdf4Coordinates" in self.attrs.names:
            return tuple(self.group.dimension_name(number) for number in self.attrs["_Netcdf4Coordinates"])
        if "DIMENSION_LABELS" in self.attrs.names:
            return tuple(axis.label or bare for axis, bare in zip(self.dataset.dims, dims, strict=True))
        return dims

    @property
    def may_be_short(self) -> bool:
        return None in self.dataset.maxshape

    def _name_of(self, reference: Any) -> str:
        path: bytes = h5py.h5r.get_name(reference, self.dataset.id)
        return path.decode().rpartition("/")[2]

    def load(self) -> Array:
        if self.linked:
            other_files(self.dataset)
        if self.dtype.kind == "O":
            return np.asarray(self.dataset.asstr(errors="replace")[()], object)
        try:
            return np.asarray(self.dataset[()], self.dtype.newbyteorder("="))
        except OSError:
            return super().load()

    @cached_property
    def _reader(self) -> LazyArray:
        """Our own reader if the layout is one that it knows, or else the library."""
        file, dataset = self.file, self.dataset
        if self.linked:
            paths = dict.fromkeys([os.path.abspath(dataset.file.filename), *other_files(dataset)])
            return _Hdf5LibraryArray(file, self.path, dataset, [describe(path, None, path) for path in paths])
        if _has_plain_layout(dataset):
            if (
                dataset.chunks is None
                and dataset.id.get_storage_size()
                and (offset := dataset.id.get_offset())
            ):
                strides = c_strides(dataset.shape, dataset.dtype.itemsize)
                return ContiguousArray(file, offset, dataset.shape, dataset.dtype, strides)
            if (chunks := Hdf5ChunkArray.of(file, dataset)) is not None:
                return chunks
        return _Hdf5LibraryArray(file, self.path, dataset, ())

    def raw(self) -> LazyArray:
        return self._reader


class H5pyVariable(_Hdf5Variable):
    """A dataset that the caller opened."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        super().__init__(dataset, f"the HDF5 dataset {dataset.name}")
        self.dims = bare_dims(dataset.ndim)
        self.netcdf = "DIMENSION_LIST" in dataset.attrs and is_netcdf(dataset.file, dataset.parent)

    def raw(self) -> LazyArray:
        return LibraryArray(self.dataset, self.what, portable=False)


def _ends_unwritten(dataset: h5py.Dataset, chunks: tuple[int, ...], axis: int) -> bool:
    """Whether the last sample is all fill values, as when a writer made more room than it used."""
    if chunks[axis] == 1 and dataset.chunks:  # its chunks would be absent
        return False
    corner = tuple(slice((size - 1) // n * n, None) for size, n in zip(dataset.shape, chunks, strict=True))
    try:
        # The first region is quick to rule out.
        regions = replace_at(corner, axis, slice(-1, None)), index_along(axis, -1)
        return all((dataset[region] == dataset.fillvalue).all() for region in regions)
    except OSError:  # a filter that h5py lacks, or damage that reading will report
        return False


def is_netcdf(root: h5py.File, group: h5py.Group) -> bool:
    """Whether the NetCDF library wrote a file."""
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    return any("_Netcdf4Dimid" in getattr(group.get(link), "attrs", ()) for link in group)


class _Hdf5Group(Group):
    """The variables of a group, each opened on first use."""

    def __init__(self, file: File, root: h5py.File, path: str, closing: ExitStack) -> None:
        self.file, self.root, self.path, self.closing = file, root, path, closing
        self.group = self._item(path)[0]
        self.opened: dict[str, _FileVariable | None] = {}

    @cached_property
    def links(self) -> dict[str, str]:
        return {link.removeprefix(_RENAMED): link for link in sorted(self.group, key=len)}

    @cached_property
    def _by_name(self) -> Any:
        return self.closing.enter_context(_open(self.file, by_name=True))

    def _item(self, path: str) -> tuple[Any, bool]:
        """The h5py object at a path, or None, and whether it involves other files."""
        if not _is_external(self.root, path):
            item = self.root.get(path)
            if not isinstance(item, h5py.Dataset) or not (item.is_virtual or item.external):
                return item, False
        return self._by_name.get(path), True

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {name: value for name, value in Hdf5Attributes(self.group).items() if name != "_NCProperties"}

    @cached_property
    def is_netcdf(self) -> bool:
        return is_netcdf(self.root, self.group)

    def has_groups(self) -> bool:
        kinds = (h5py.h5g.get_objinfo(self.group.id, link.encode(), follow_link=False) for link in self.group)
        return any(info.type == h5py.h5g.GROUP for info in kinds)

    def find_cells(self, has_groups: bool) -> CellGroup | None:
        """The single-cell data in this group. 10x puts it in a group within, one for each genome."""
        group = self.group
        # anndata marks its files only since 0.8. Its tables were groups before that, and records at first.
        if ("encoding-type" in group.attrs and self.attrs["encoding-type"] == "anndata") or (
            {"X", "obs", "var"} <= self.links.keys()
            and ("_index" in group["obs"].attrs or getattr(group["obs"], "dtype", np.dtype(int)).names)
        ):
            return CellGroup(group, partial(self._cell_variable, self.path))
        path = posixpath.join(self.path, *group) if has_groups and len(self.links) == 1 else self.path
        node = group if path == self.path else self.root[path]
        if all(name in node for name in _10X_DATASETS):
            return CellGroup(node, partial(self._cell_variable, path), is_anndata=False)
        return None

    def _cell_variable(self, group: str, path: str) -> StoredVariable:
        if (variable := self._at(posixpath.join(group, path))) is None:
            raise KeyError(path)
        return variable

    def dimension_name(self, number: int) -> str:
        """The name of the dimension that has this NetCDF ID."""
        scales = (name for name, item in self.group.items() if "CLASS" in item.attrs)
        return next(
            (s for s in scales if self.group[s].attrs.get("_Netcdf4Dimid") == number), f"dim_{number}"
        )

    def _variable(self, name: str) -> _FileVariable | None:
        if name not in self.opened:
            # A group sees its parents' coordinates, but not their data.
            variable = self._at(posixpath.join(self.path, self.links[name])) if name in self.links else None
            parent = self.path
            while variable is None and name not in self.links and parent != "/":
                parent = posixpath.dirname(parent)
                found = self._at(posixpath.join(parent, name))
                variable = found if found and self._is_label_here(found) else None
            self.opened[name] = variable
        return self.opened[name]

    def _at(self, path: str) -> _FileVariable | None:
        item, linked = self._item(path)
        if not isinstance(item, h5py.Dataset):
            return None
        variable = _FileVariable(path, item, self, linked)
        bare = variable.is_scale and str(variable.attrs["NAME"]).startswith(_BARE_DIMENSION)
        return None if bare else variable

    def _is_label_here(self, inherited: _FileVariable) -> bool:
        """Whether a variable of a parent group is a label of this group's variables."""
        own = list(self)
        known = {name: variable for name, variable in self.opened.items() if variable} | {
            inherited.name: inherited
        }
        return inherited.name in cf.label_names(known, own)

    def __getitem__(self, name: str) -> StoredVariable:
        if (variable := self._variable(name)) is None:
            raise KeyError(name)
        return variable

    def __iter__(self) -> Iterator[str]:
        return (name for name in sorted(self.links) if self._variable(name))


def _group_names(root: h5py.File) -> list[str]:
    names: list[str] = []
    root.visit(names.append)
    return [name for name in names if isinstance(root[name], h5py.Group)]


@contextmanager
def open_hdf5(file: File, group: str | None) -> Iterator[Group]:
    """Open a group of a NetCDF4 or HDF5 file."""
    with _open(file) as root, ExitStack() as closing:
        variables = _Hdf5Group(file, root, "/" + (group or "").strip("/"), closing)
        found = isinstance(variables.group, h5py.Group)
        nested = found and variables.has_groups()
        variables.cells = variables.find_cells(nested) if found else None
        if not found or (
            nested and not variables.cells and all(v.dims in ((), (n,)) for n, v in variables.items())
        ):
            problem = "its data in groups" if found else f"no group {group!r}"
            raise InputError(
                f"{file.name} has {problem}: set group= to one of {format_names(_group_names(root))}"
            )
        yield variables
        variables.cells = None
        variables.opened.clear()  # each refers back: h5py closes files slowly while dead objects linger
