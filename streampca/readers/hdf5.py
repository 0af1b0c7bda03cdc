"""The variables of a NetCDF4 or plain HDF5 file."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from streampca.errors import InputError
from streampca.readers.contiguous import Contiguous, c_strides
from streampca.readers.hdf5_chunks import DeflatedChunks, filters, is_plain
from streampca.readers.lazy import Array, Box, LazyArray
from streampca.readers.request import listing
from streampca.readers.storage import File, blame
from streampca.readers.stored import Stored, bare_dims

_BOOKKEEPING = frozenset(
    ("CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "_Netcdf4Dimid")
) | {"_Netcdf4Coordinates", "_nc3_strict"}
_RENAMED = "_nc4_non_coord_"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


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
    # Through a Python handle HDF5 takes no lock, and shares no state with the caller's own handles.
    with file.open() as handle:
        if file.remote:
            handle.read(1)  # fetches the first block, where most metadata lies, outside the lock
        guard = _waiting_on_network() if file.remote else nullcontext()
        with guard, h5py.File(file.path if by_name else handle, "r") as root:
            yield root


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
    """Any layout, read by HDF5 itself under its lock."""

    def __init__(self, file: File, dataset: Any) -> None:
        self.file, self.name = file, dataset.name
        self.shape, self.dtype = dataset.shape, dataset.dtype.newbyteorder("=")
        self.is_virtual = dataset.is_virtual
        if self.is_virtual and file.remote:
            raise InputError(f"{file.name} points to other files: download them and open it from disk")
        for source in dataset.virtual_sources() if self.is_virtual else ():
            # HDF5 would read the fill value in its place.
            beside = os.path.join(os.path.dirname(file.path), source.file_name)
            if not os.path.exists(beside) and not os.path.exists(source.file_name):
                raise InputError(f"{file.name} points to {source.file_name}, which is absent: restore it")
        self.needs_plugin = not all(map(h5py.h5z.filter_avail, filters(dataset)))

    def read_into(self, box: Box, out: Array) -> None:
        with blame(self.file.name):
            if self.needs_plugin and not self.file.remote:
                out[...] = self._through_netcdf(box)
                return
            with _open(self.file, self.is_virtual) as root:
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
            xr.open_dataset(
                self.file.path, engine="netcdf4", group=group or None, decode_cf=False
            ) as dataset,
        ):
            return dataset.variables[name.removeprefix(_RENAMED)][box].values


def raw_array(file: File, dataset: Any) -> LazyArray:
    """The quickest reader that knows the dataset's layout."""
    if is_plain(dataset):
        if dataset.chunks is None and (offset := dataset.id.get_offset()) and dataset.id.get_storage_size():
            strides = c_strides(dataset.shape, dataset.dtype.itemsize)
            return Contiguous(file, offset, dataset.shape, dataset.dtype, strides)
        if DeflatedChunks.suits(dataset):
            return DeflatedChunks(file, dataset)
    return _ThroughLibrary(file, dataset)


class _Variable(Stored):
    def __init__(self, file: File, name: str, dataset: Any, scales: _Variables) -> None:
        self.file, self.name, self.dataset, self.scales = file, name, dataset, scales
        self.what = f"{name!r} in {file.name}"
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
            return tuple(self.scales.name_of(refs[-1]) if len(refs) else bare for refs, bare in links)
        if self.is_scale and "_Netcdf4Coordinates" in self.attrs.names:
            return tuple(self.scales.numbered(number) for number in self.attrs["_Netcdf4Coordinates"])
        if "DIMENSION_LABELS" in self.attrs.names:
            return tuple(axis.label or bare for axis, bare in zip(self.dataset.dims, dims, strict=True))
        return dims

    def load(self) -> Array:
        if self.dtype.kind == "O":
            return np.asarray(self.dataset.asstr(errors="replace")[()], object)
        try:
            return np.asarray(self.dataset[()], self.dtype.newbyteorder("="))
        except OSError:
            return super().load()

    def raw(self) -> LazyArray:
        return raw_array(self.file, self.dataset)


class _Variables(Mapping[str, Stored]):
    """The variables of a group, each opened on first use."""

    def __init__(self, file: File, root: Any, group: Any) -> None:
        self.file, self.root, self.group = file, root, group
        self.links = {link.removeprefix(_RENAMED): link for link in sorted(group, key=len)}
        self.opened: dict[str, _Variable | None] = {}
        self.is_netcdf = "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs or self._has_dimids()

    def _has_dimids(self) -> bool:
        return any("_Netcdf4Dimid" in getattr(self.group.get(link), "attrs", ()) for link in self.group)

    def has_groups(self) -> bool:
        kinds = (h5py.h5g.get_objinfo(self.group.id, link.encode(), follow_link=False) for link in self.group)
        return any(info.type == h5py.h5g.GROUP for info in kinds)

    def name_of(self, reference: Any) -> str:
        path: bytes = h5py.h5r.get_name(reference, self.root.id)
        return path.decode().rpartition("/")[2]

    def numbered(self, number: int) -> str:
        scales = (name for name, item in self.group.items() if "CLASS" in item.attrs)
        return next(
            (s for s in scales if self.group[s].attrs.get("_Netcdf4Dimid") == number), f"dim_{number}"
        )

    def _variable(self, name: str) -> _Variable | None:
        if name not in self.opened:
            group = self.group
            item = group.get(self.links[name]) if name in self.links else None
            while item is None and group.name != "/":  # a group sees its parents' coordinates
                group = group.parent
                item = group.get(name)
            variable = _Variable(self.file, name, item, self) if isinstance(item, h5py.Dataset) else None
            if variable and variable.is_scale and str(variable.attrs["NAME"]).startswith(_BARE_DIMENSION):
                variable = None
            self.opened[name] = variable
        return self.opened[name]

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
def hdf5_variables(file: File, group: str | None) -> Iterator[Mapping[str, Stored]]:
    with _open(file) as root:
        node = root.get(group) if group else root
        variables = _Variables(file, root, node) if isinstance(node, h5py.Group) else None
        if variables is None or (
            variables.has_groups() and all(v.dims in ((), (n,)) for n, v in variables.items())
        ):
            problem = f"no group {group!r}" if variables is None else "its data in groups"
            raise InputError(f"{file.name} has {problem}: set group= to one of {listing(_group_names(root))}")
        yield variables
        variables.opened.clear()  # each refers back: h5py closes files slowly while dead objects linger
