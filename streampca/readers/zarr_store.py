"""The variables of a Zarr store, from each array's own metadata."""

from __future__ import annotations

import base64
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore

from streampca.errors import InputError
from streampca.locations import is_url, local_path, redact
from streampca.readers.decoding import CODING_ATTRS, Coding, declares_missing
from streampca.readers.lazy import Array, LazyArray, thread_map
from streampca.readers.request import listing
from streampca.readers.serial_fs import for_threads
from streampca.readers.storage import File, changed, wrap_io_errors
from streampca.readers.stored import Foreign, Listed, Stored, Variables, bare_dims
from streampca.readers.unwritten import FillValue
from streampca.readers.zarr_chunks import ZarrChunks, decoded_fill
from streampca.readers.zarr_files import ArrayFiles


def open_store(file: File) -> Any:
    if not file.remote:
        return LocalStore(file.path, read_only=True)
    # By default zarr also takes some other errors to mean that a key is absent.
    mapper = file.fs.get_mapper(file.path)
    return FsspecStore.from_mapper(mapper, read_only=True, allowed_exceptions=(FileNotFoundError,))


class ZarrVariable(Stored):
    """`folder` holds the array's chunks; it is None for a store that only zarr can read."""

    def __init__(self, array: Any, folder: File | None, what: str) -> None:
        self.array, self.folder, self.what = array, folder, what
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        attrs = dict(array.attrs)
        names: Any = attrs.pop("_ARRAY_DIMENSIONS", None) or getattr(array.metadata, "dimension_names", None)
        self.named = bool(names) and all(names)
        self.dims = tuple(names) if self.named else bare_dims(array.ndim)
        if isinstance(fill := attrs.get("_FillValue"), str) and self.dtype.kind == "f" and fill.endswith("="):
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0]  # as xarray writes it
        elif self.named and array.metadata.zarr_format == 2 and array.fill_value is not None:
            attrs.setdefault("_FillValue", array.fill_value)  # version 2 has one field for both
        self.attrs = attrs

    @cached_property
    def files(self) -> ArrayFiles | None:
        return None if self.folder is None else ArrayFiles(self.array, self.folder)

    def raw(self) -> LazyArray:
        return Foreign(self.array, self.what)

    def load(self) -> Array:
        values = np.asarray(self.array[...])
        return values.astype(object) if values.dtype.kind == "T" else values

    def stamp(self) -> str:
        return self.files.stamp if self.files else ""

    def values(self, coding: Coding) -> LazyArray:
        if self.files is None or not self.shape:
            return super().values(coding)
        return ZarrChunks(self.array, self.files, coding)

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        if np.isnan(value := decoded_fill(self.array, coding)) or not self.array.size or not self.shape:
            return None
        fill = FillValue(values, self.what, float(value), coding.step, self.array.chunks, sample_axis)
        if self.files is None:
            lacks = self.array.nchunks_initialized < self.array.nchunks
            return replace(fill, contested=lacks and declares_missing(self.attrs))
        layout = ZarrChunks(self.array, self.files, coding)
        absent = layout.absent()
        for axis, (cell, chunk) in enumerate(zip(layout.chunks, fill.chunks, strict=True)):
            absent = absent.repeat(cell // chunk, axis).take(range(-(-self.shape[axis] // chunk)), axis)
        return replace(fill, absent=absent, contested=bool(absent.any()) and declares_missing(self.attrs))


def _folder_of(array: Any) -> File | None:
    """Where the files of an array that the caller opened lie, if its store tells."""
    store = array.store
    if isinstance(store, LocalStore):
        root = local_path(str(store.root))
    elif isinstance(store, FsspecStore):
        root = store.fs.unstrip_protocol(store.path)
    else:
        return None
    if not is_url(root):
        return File(os.path.normpath(f"{local_path(root)}/{array.path}"), local_path(root), is_folder=True)
    # zarr's own instance belongs to its event loop.
    fs = getattr(store.fs, "sync_fs", None) or type(store.fs)(
        *store.fs.storage_args, **{**store.fs.storage_options, "asynchronous": False}
    )
    path = "/".join(filter(None, (store.path.rstrip("/"), array.path)))
    return File(path, redact(root), for_threads(fs), is_folder=True)


def from_array(array: Any) -> ZarrVariable:
    """A Zarr array that the caller opened. Raises if its store no longer holds it as it was."""
    array = zarr.Array(array) if isinstance(array, zarr.AsyncArray) else array
    folder = _folder_of(array)
    where = folder.name if folder else "the Zarr store"
    variable = ZarrVariable(array, folder, f"{array.path!r} in {where}" if array.path else where)
    with wrap_io_errors(where):
        try:
            now = zarr.open_array(
                array.store, path=array.path, mode="r", zarr_format=array.metadata.zarr_format
            )
        except FileNotFoundError:
            raise changed(where) from None
        if _meaning(now) != _meaning(array) or np.less(now.shape, array.shape).any():
            raise changed(where)
    return variable


def _meaning(array: Any) -> str:
    """What gives an array's bytes their values."""
    coding = [array.attrs.get(name) for name in CODING_ATTRS]
    return repr((array.ndim, array.dtype, array.chunks, array.shards, float(array.fill_value or 0), coding))


class _Variables(Variables):
    """The arrays of a group. Listing them is slow, so one that is asked for by name is opened alone."""

    def __init__(self, file: File, group: Any) -> None:
        self.file, self.group = file, group
        self.opened: dict[str, Stored | None] = {}
        self.listed = False

    @property
    def attrs(self) -> Mapping[str, Any]:
        return dict(self.group.attrs)

    def _add(self, name: str, node: Any) -> None:
        self.opened[name] = None
        if isinstance(node, zarr.Array):
            folder = replace(self.file, path=self.file.child(node.path))
            self.opened[name] = ZarrVariable(node, folder, f"{name!r} in {self.file.name}")

    def __getitem__(self, name: str) -> Stored:
        if name not in self.opened and not self.listed:
            self._add(name, self.group.get(name))
        if (variable := self.opened.get(name)) is None:
            raise KeyError(name)
        return variable

    def __iter__(self) -> Iterator[str]:
        if not self.listed:
            if not self.file.listable:
                # A web server lists nothing. Consolidated metadata gives the names, and only those.
                known = zarr.open_group(self.group.store, path=self.group.path, mode="r")
                thread_map(self.get, known.array_keys(), True)
            else:
                for name, node in self.group.members():
                    self._add(name, node)
            self.listed = True
            if not any(self.opened.values()) and self.opened:
                raise InputError(
                    f"{self.file.name} has its data in groups: set group= to one of {listing(self.opened)}"
                )
        return (name for name in sorted(self.opened) if self.opened[name])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def zarr_variables(file: File, group: str | None) -> Variables:
    store = open_store(file)
    node = zarr.open(store, mode="r", use_consolidated=False)
    if group and group.strip("/"):
        # A nested group may carry consolidated metadata of its own.
        groups = node if isinstance(node, zarr.Group) else None
        if groups is None or not isinstance(groups.get(group.strip("/")), zarr.Group):
            names = listing(sorted(groups.group_keys()) if groups is not None else ())
            raise InputError(f"{file.name} has no group {group!r}: set group= to one of {names}")
        node = zarr.open_group(store, path=group.strip("/"), mode="r", use_consolidated=False)
    if isinstance(node, zarr.Array):
        return Listed({"data": ZarrVariable(node, file, file.name)})
    return _Variables(file, node)
