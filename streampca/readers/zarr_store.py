"""The variables of a Zarr store, from each array's own metadata."""

from __future__ import annotations

import base64
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore

from streampca.errors import InputError
from streampca.locations import is_url
from streampca.readers.backing import store_location
from streampca.readers.decoding import Coding, Decoded
from streampca.readers.lazy import Array, LazyArray, Sliced, each
from streampca.readers.request import AbsentChunks, listing
from streampca.readers.storage import File, describe
from streampca.readers.stored import Stored, bare_dims
from streampca.readers.zarr_chunks import ZarrChunks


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

    def raw(self) -> LazyArray:
        return Sliced(self.array)

    def load(self) -> Array:
        values = np.asarray(self.array[...])
        return values.astype(object) if values.dtype.kind == "T" else values

    def stamp(self) -> str:
        assert self.folder is not None
        key = ".zarray" if self.array.metadata.zarr_format == 2 else "zarr.json"
        return describe(f"{self.folder.path}/{key}", self.folder.fs, self.what).stamp

    def values(self, coding: Coding, absent_chunks: str | None) -> tuple[LazyArray, int]:
        fill = np.array([self.array.fill_value or 0], self.dtype.newbyteorder("="))
        value = coding.decoded(fill)[0]
        if self.folder is None or not self.shape:
            if absent_chunks == "missing" and not np.isnan(value):
                raise InputError(f"absent_chunks='missing' needs the path or URL of {self.what}: pass that")
            return Decoded(self.raw(), coding), 0
        chunks = ZarrChunks(self.array, self.folder, coding, value)
        if np.isnan(value) or not (absent := chunks.count_absent()):
            return chunks, 0
        if absent_chunks is None and {"_FillValue", "missing_value"} & self.attrs.keys():
            raise AbsentChunks(
                f"{absent} chunk(s) of {self.what} are absent and would read as {value:g}, which is not its "
                "missing value: set absent_chunks='fill' to take that number, or absent_chunks='missing'"
            )
        if absent_chunks == "missing":
            chunks = ZarrChunks(self.array, self.folder, replace(coding, gaps=True), np.nan)
        return chunks, absent


def from_array(array: Any) -> ZarrVariable:
    """A Zarr array that the caller opened."""
    folder = None
    if (root := store_location(array.store)) and not is_url(root):
        path = os.path.normpath(f"{root}/{array.path}")
        folder = File(path, path, is_folder=True)
    return ZarrVariable(array, folder, folder.name if folder else "the Zarr array")


def as_stored(array: Any) -> LazyArray | None:
    """The quick reader of a local array's values, which decodes nothing and so gives what zarr would."""
    variable = from_array(array)
    if variable.folder is None or not array.size:
        return None
    coding = Coding(array.dtype.newbyteorder("="))
    return ZarrChunks(array, variable.folder, coding, array.fill_value or 0)


class _Variables(Mapping[str, Stored]):
    """The arrays of a group. Listing them is slow, so one that is asked for by name is opened alone."""

    def __init__(self, file: File, group: Any) -> None:
        self.file, self.group = file, group
        self.opened: dict[str, Stored | None] = {}
        self.listed = False

    def _add(self, name: str, node: Any) -> None:
        self.opened[name] = None
        if isinstance(node, zarr.Array):
            folder = replace(self.file, path=f"{self.file.path}/{node.path}")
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
                each(self.get, known.array_keys(), True)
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


def zarr_variables(file: File, group: str | None) -> Mapping[str, Stored]:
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
        return {"data": ZarrVariable(node, file, file.name)}
    return _Variables(file, node)
