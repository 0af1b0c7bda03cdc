"""Zarr, h5py and netCDF4 arrays that the caller opened. Each is read through itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.netcdf_lock import netcdf_lock
from streampca.readers.arrays import bare_sample_dims, check_bare_shape
from streampca.readers.foreign import Backing, with_backing
from streampca.readers.lazy import Array, Box, LazyArray
from streampca.readers.member import Member, add_field
from streampca.readers.origins import is_a
from streampca.readers.request import Request
from streampca.readers.source import Source
from streampca.readers.storage import File, wrap_io_errors
from streampca.readers.stored import Foreign, Stored, bare_dims


class _StoredNumbers(Foreign):
    """A netCDF4 variable, whichever of its own conversions the caller has switched on."""

    def read(self, box: Box) -> Array:
        variable = self.array
        with netcdf_lock():
            mask, scale = variable.mask, variable.scale
            variable.set_auto_maskandscale(False)
            try:
                return super().read(box)
            finally:
                variable.set_auto_mask(mask)
                variable.set_auto_scale(scale)


class _NetcdfVariable(Stored):
    netcdf = True

    def __init__(self, variable: Any) -> None:
        with netcdf_lock():
            self.what = f"the NetCDF variable {variable.name!r}"
            self.shape, self.dims, self.dtype = variable.shape, variable.dimensions, np.dtype(variable.dtype)
            self.attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
            self.chunks = tuple(chunks) if isinstance(chunks := variable.chunking(), list) else None
            self.array = _StoredNumbers(variable, self.what, portable=False)

    def raw(self) -> LazyArray:
        return self.array


def _variable(data: Any) -> Stored:
    if is_a(data, "zarr", "Array"):
        from streampca.readers.zarr_store import from_array

        return from_array(data)
    if is_a(data, "h5py", "Dataset"):
        from streampca.readers.hdf5 import H5pyVariable

        return H5pyVariable(data)
    return _NetcdfVariable(data)


def read_handle(data: Any, request: Request) -> Source:
    member = Member(File("", ""))
    with wrap_io_errors(f"the {type(data).__module__.partition('.')[0]} array, whose file may be closed,"):
        variable, backing = _variable(data), Backing(data)
        check_bare_shape(variable.shape)
        variable.dims = dims = bare_dims(len(variable.shape))
        add_field(member, "data", variable, request, through_library=True)
    source = Source(
        tuple(member.fields),
        bare_sample_dims(dims, request),
        None,
        "array",
        options=request.options,
        notes={"absent_chunks": member.absent_chunks} if member.absent_chunks else {},
    )
    return with_backing(source, [backing])
