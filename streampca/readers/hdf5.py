"""The variables of a NetCDF4 or plain HDF5 file."""

from __future__ import annotations

import gc
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import h5py
import numpy as np

from streampca.errors import InputError
from streampca.netcdf_lock import netcdf_lock
from streampca.readers import conventions
from streampca.readers.contiguous import Contiguous, c_strides
from streampca.readers.decoding import Coding
from streampca.readers.hdf5_chunks import DeflatedChunks, chunk_index, filters, is_plain
from streampca.readers.lazy import Array, Box, LazyArray, along, swap
from streampca.readers.request import listing
from streampca.readers.storage import File, describe, wrap_io_errors
from streampca.readers.stored import Foreign, Stored, Variables, bare_dims
from streampca.readers.unwritten import FillValue

_BOOKKEEPING = frozenset(
    ("CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4Dimid")
) | {"_Netcdf4Coordinates", "_nc3_strict"}
_RENAMED = "_nc4_non_coord_"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_PROBED_BYTES = 4 << 20  # at a time, of an array that has no chunks
_MOST_LINKS = 16  # HDF5's own limit, which ends a loop of them

_REMOTE_LOCK = threading.RLock()


@contextmanager
def _waiting_on_network() -> Iterator[None]:
    """h5py holds its lock while fsspec's thread fetches bytes. If the garbage collector ran in that
    thread and met any h5py object, it would wait for the same lock for ever."""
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
    """Through a Python handle HDF5 takes no lock, and shares no state with the caller's own handles.

    But it then takes any other file that this one points to for this one: those need `by_name`.
    """
    with file.open() as handle:
        if file.remote:
            if by_name:
                raise InputError(f"{file.name} points to other files: download them and open it from disk")
            handle.read(1)  # fetches the first block, where most metadata lies, outside the lock
        guard = _waiting_on_network() if file.remote else nullcontext()
        with guard, h5py.File(file.path if by_name else handle, "r") as root:
            yield root


def _leaves_file(group: Any, path: str, depth: int = 0) -> bool:
    """Whether a path leads through an external link."""
    node = group.file if path.startswith("/") else group
    for name in filter(None, path.split("/")):
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None or depth > _MOST_LINKS:
            return False
        if isinstance(link, h5py.ExternalLink) or (
            isinstance(link, h5py.SoftLink) and _leaves_file(node, link.path, depth + 1)
        ):
            return True
        node = node.get(name) if "/" in path else None
    return False


def other_files(dataset: Any) -> list[str]:
    """The files that hold a dataset's values for it. HDF5 would read the fill value for one that is lost."""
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


class Attributes(Mapping[str, Any]):
    """Attributes as NetCDF shows them, each read on first use: most never are."""

    def __init__(self, dataset: Any) -> None:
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
        return (name for name in self.names if name not in _BOOKKEEPING)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _ThroughLibrary(LazyArray):
    """Any layout, read by HDF5 itself under its lock.

    Attributes:
        others: the other files that the values come from. With any, this one is opened by name.
    """

    def __init__(self, file: File, name: str, dataset: Any, others: Sequence[File]) -> None:
        self.file, self.name, self.others, self.remote = file, name, others, file.remote
        self.shape, self.dtype = dataset.shape, dataset.dtype.newbyteorder("=")
        self.needs_plugin = not all(map(h5py.h5z.filter_avail, filters(dataset)))

    @property
    def inputs(self) -> Sequence[File]:
        return [self.file, *self.others]

    def read_into(self, box: Box, out: Array) -> None:
        for file in self.inputs if self.remote else self.others:  # opening a local file checks it
            file.check_unchanged()
        with wrap_io_errors(self.file.name):
            if self.needs_plugin and not self.file.remote:
                out[...] = self._through_netcdf(box)
                return
            with _open(self.file, bool(self.others)) as root:
                if out.flags.c_contiguous and out.ndim and out.dtype.kind != "b":
                    root[self.name].read_direct(out, box)
                else:
                    out[...] = root[self.name][box]

    def _through_netcdf(self, box: Box) -> Any:
        """The NetCDF library ships filters, such as zstd, that h5py lacks."""
        import xarray as xr

        group, _, name = self.name.rpartition("/")
        with (
            self.file.open(),
            netcdf_lock(),
            xr.open_dataset(
                self.file.path, engine="netcdf4", group=group or None, decode_cf=False, lock=False
            ) as dataset,
        ):
            return dataset.variables[name.removeprefix(_RENAMED)][box].values


class _Variable(Stored):
    def __init__(self, path: str, dataset: Any, scales: _Variables, linked: bool) -> None:
        self.file, self.path, self.dataset, self.scales = scales.file, path, dataset, scales
        self.name, self.linked = path.rpartition("/")[2].removeprefix(_RENAMED), linked
        self.what = f"{self.name!r} in {self.file.name}"
        self.shape, self.dtype, self.chunks = dataset.shape or (), dataset.dtype, dataset.chunks
        self.attrs: Attributes = Attributes(dataset)
        self.is_scale = "CLASS" in self.attrs.names and "NAME" in self.attrs.names
        self.named = self.is_scale or bool({"DIMENSION_LIST", "DIMENSION_LABELS"} & {*self.attrs.names})
        self.netcdf = self.named and scales.is_netcdf
        self.dims = self._dims()

    def _dims(self) -> tuple[str, ...]:
        if self.is_scale and len(self.shape) == 1:
            return (self.name,)
        dims = bare_dims(len(self.shape))
        if "DIMENSION_LIST" in self.attrs.names:
            links = zip(self.dataset.attrs["DIMENSION_LIST"], dims, strict=True)
            return tuple(self._name_of(refs[-1]) if len(refs) else bare for refs, bare in links)
        if self.is_scale and "_Netcdf4Coordinates" in self.attrs.names:
            return tuple(self.scales.numbered(number) for number in self.attrs["_Netcdf4Coordinates"])
        if "DIMENSION_LABELS" in self.attrs.names:
            return tuple(axis.label or bare for axis, bare in zip(self.dataset.dims, dims, strict=True))
        return dims

    @property
    def may_lag(self) -> bool:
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
        """The library, except for the few layouts that are read quicker outside its lock."""
        file, dataset = self.file, self.dataset
        if self.linked:
            paths = dict.fromkeys([os.path.abspath(dataset.file.filename), *other_files(dataset)])
            return _ThroughLibrary(file, self.path, dataset, [describe(path, None, path) for path in paths])
        if is_plain(dataset):
            if (
                dataset.chunks is None
                and dataset.id.get_storage_size()
                and (offset := dataset.id.get_offset())
            ):
                strides = c_strides(dataset.shape, dataset.dtype.itemsize)
                return Contiguous(file, offset, dataset.shape, dataset.dtype, strides)
            if (chunks := DeflatedChunks.of(file, dataset)) is not None:
                return chunks
        return _ThroughLibrary(file, self.path, dataset, ())

    def raw(self) -> LazyArray:
        return self._reader

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        return _fill_value(self, values, coding, sample_axis)


class H5pyVariable(Stored):
    """A dataset that the caller opened."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.what, self.attrs = dataset, f"the HDF5 dataset {dataset.name}", Attributes(dataset)
        self.shape, self.dtype, self.chunks = dataset.shape or (), dataset.dtype, dataset.chunks
        self.dims = bare_dims(dataset.ndim)
        self.netcdf = "DIMENSION_LIST" in dataset.attrs and is_netcdf(dataset.file, dataset.parent)

    def raw(self) -> LazyArray:
        return Foreign(self.dataset, self.what, portable=False)

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        return _fill_value(self, values, coding, sample_axis)


def _fill_value(
    variable: _Variable | H5pyVariable, values: LazyArray, coding: Coding, sample_axis: int
) -> FillValue | None:
    """Unlike Zarr, HDF5 stores every chunk that is written. So most arrays show that they are whole."""
    dataset = variable.dataset
    if not dataset.size or not dataset.shape:
        return None
    value = coding.decoded(np.array([dataset.fillvalue], dataset.dtype.newbyteorder("=")))[0]
    if np.isnan(value):
        return None
    rows = max(1, _PROBED_BYTES * len(dataset) // dataset.nbytes)
    chunks = dataset.chunks or (min(rows, len(dataset)), *dataset.shape[1:])
    fill = FillValue(values, variable.what, float(value), coding.step, chunks, sample_axis)
    n_chunks = prod(-(-size // chunk) for size, chunk in zip(dataset.shape, chunks, strict=True))
    if dataset.chunks and dataset.id.get_num_chunks() < n_chunks:
        return fill if (index := chunk_index(dataset)) is None else replace(fill, absent=index[..., 1] == 0)
    # A virtual array shows the fill value wherever it maps no source.
    if dataset.is_virtual:
        return fill
    # NetCDF has a fill value of its own, unless the writer has promised to write everything.
    return fill if not variable.netcdf and _ends_unwritten(dataset, chunks, sample_axis) else None


def _ends_unwritten(dataset: Any, chunks: tuple[int, ...], axis: int) -> bool:
    """Whether the last sample is all fill, as a writer leaves it that made room for more than it wrote."""
    if chunks[axis] == 1 and dataset.chunks:  # its chunks would be absent
        return False
    corner = tuple(slice((size - 1) // n * n, None) for size, n in zip(dataset.shape, chunks, strict=True))
    try:
        boxes = (swap(corner, axis, slice(-1, None)), along(axis, -1))  # the first is quick to rule out
        return all((dataset[box] == dataset.fillvalue).all() for box in boxes)
    except OSError:  # a filter that h5py lacks, or damage that reading will report
        return False


def is_netcdf(root: Any, group: Any) -> bool:
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    return any("_Netcdf4Dimid" in getattr(group.get(link), "attrs", ()) for link in group)


class _Variables(Variables):
    """The variables of a group, each opened on first use."""

    def __init__(self, file: File, root: Any, path: str, closing: ExitStack) -> None:
        self.file, self.root, self.path, self.closing = file, root, path, closing
        self.group = self._item(path)[0]
        self.opened: dict[str, _Variable | None] = {}

    @cached_property
    def links(self) -> dict[str, str]:
        return {link.removeprefix(_RENAMED): link for link in sorted(self.group, key=len)}

    @cached_property
    def _by_name(self) -> Any:
        return self.closing.enter_context(_open(self.file, by_name=True))

    def _item(self, path: str) -> tuple[Any, bool]:
        """What lies at a path, if anything, and whether that involves other files."""
        if not _leaves_file(self.root, path):
            item = self.root.get(path)
            if not isinstance(item, h5py.Dataset) or not (item.is_virtual or item.external):
                return item, False
        return self._by_name.get(path), True

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {name: value for name, value in Attributes(self.group).items() if name != "_NCProperties"}

    @cached_property
    def is_netcdf(self) -> bool:
        return is_netcdf(self.root, self.group)

    def has_groups(self) -> bool:
        kinds = (h5py.h5g.get_objinfo(self.group.id, link.encode(), follow_link=False) for link in self.group)
        return any(info.type == h5py.h5g.GROUP for info in kinds)

    def numbered(self, number: int) -> str:
        scales = (name for name, item in self.group.items() if "CLASS" in item.attrs)
        return next(
            (s for s in scales if self.group[s].attrs.get("_Netcdf4Dimid") == number), f"dim_{number}"
        )

    def _variable(self, name: str) -> _Variable | None:
        if name not in self.opened:
            # A group sees its parents' coordinates, but not their data.
            variable = self._at(posixpath.join(self.path, self.links[name])) if name in self.links else None
            parent = self.path
            while variable is None and name not in self.links and parent != "/":
                parent = posixpath.dirname(parent)
                found = self._at(posixpath.join(parent, name))
                variable = found if found and self._describes_ours(found) else None
            self.opened[name] = variable
        return self.opened[name]

    def _at(self, path: str) -> _Variable | None:
        item, linked = self._item(path)
        if not isinstance(item, h5py.Dataset):
            return None
        variable = _Variable(path, item, self, linked)
        bare = variable.is_scale and str(variable.attrs["NAME"]).startswith(_BARE_DIMENSION)
        return None if bare else variable

    def _describes_ours(self, inherited: _Variable) -> bool:
        own = list(self)
        known = {name: each for name, each in self.opened.items() if each} | {inherited.name: inherited}
        return inherited.name in conventions.label_names(known, own)

    def __getitem__(self, name: str) -> Stored:
        if (variable := self._variable(name)) is None:
            raise KeyError(name)
        return variable

    def __iter__(self) -> Iterator[str]:
        return (name for name in sorted(self.links) if self._variable(name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _group_names(root: Any) -> list[str]:
    names: list[str] = []
    root.visit(names.append)
    return [name for name in names if isinstance(root[name], h5py.Group)]


@contextmanager
def hdf5_variables(file: File, group: str | None) -> Iterator[Variables]:
    with _open(file) as root, ExitStack() as closing:
        variables = _Variables(file, root, "/" + (group or "").strip("/"), closing)
        found = isinstance(variables.group, h5py.Group)
        if not found or (variables.has_groups() and all(v.dims in ((), (n,)) for n, v in variables.items())):
            problem = "its data in groups" if found else f"no group {group!r}"
            raise InputError(f"{file.name} has {problem}: set group= to one of {listing(_group_names(root))}")
        yield variables
        variables.opened.clear()  # each refers back: h5py closes files slowly while dead objects linger
