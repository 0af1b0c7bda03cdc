"""Zarr and h5py arrays that the caller opened."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from streampca.readers.arrays import bare_sample_dims, check_bare_shape, is_a
from streampca.readers.lazy import LazyArray, Sliced
from streampca.readers.member import Member, add_field
from streampca.readers.request import Request
from streampca.readers.source import Source
from streampca.readers.storage import File, describe
from streampca.readers.stored import Stored, bare_dims


class _H5pyVariable(Stored):
    def __init__(self, dataset: Any) -> None:
        from streampca.readers.hdf5 import Attributes

        self.dataset, self.what, self.attrs = dataset, f"the HDF5 dataset {dataset.name}", Attributes(dataset)
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks
        self.dims = bare_dims(dataset.ndim)
        on_disk = dataset.file.driver in ("sec2", "windows") and os.path.exists(dataset.file.filename)
        self.path = os.path.abspath(dataset.file.filename) if on_disk else None

    def raw(self) -> LazyArray:
        from streampca.readers.hdf5 import raw_array

        # A file open for writing may hold changes that are not on disk yet.
        if self.path is None or self.dataset.file.mode != "r" or not self.dataset.name:
            return Sliced(self.dataset)
        return raw_array(describe(self.path, None, self.path), self.dataset)


def read_handle(data: Any, request: Request) -> Source:
    check_bare_shape(data.shape)
    variable: Stored
    if is_a(data, "zarr", "Array"):
        from streampca.readers.zarr_store import from_array

        variable = from_array(data)
        path = variable.folder.name if variable.folder else None
    else:
        variable = _H5pyVariable(data)
        path = variable.path
    member = Member(File(path or "", variable.what))
    add_field(member, "data", variable, request)
    dims = bare_dims(data.ndim)
    return Source(
        (replace(member.fields[0], dims=dims),),
        bare_sample_dims(dims, request),
        None,
        "array",
        paths=(path,) if path else (),
        options=request.options,
        notes={"absent_chunks": member.absent_chunks} if member.absent_chunks else {},
        gap_hint=member.gap_hint,
    )
