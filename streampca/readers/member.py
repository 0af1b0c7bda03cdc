"""The variables of one array file, and the fields that they add to a source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from streampca.errors import InputError
from streampca.readers import conventions
from streampca.readers.contiguous import NpyVariable
from streampca.readers.decoding import plain_attrs
from streampca.readers.labels import Label
from streampca.readers.lazy import LazyArray
from streampca.readers.netcdf3 import netcdf3_variables
from streampca.readers.request import Request
from streampca.readers.source import Field
from streampca.readers.storage import File
from streampca.readers.stored import Listed, Stored, Variables
from streampca.readers.unwritten import FillValue, WrittenOnly


@dataclass
class Member:
    """What one file adds to a source."""

    file: File
    fields: list[Field] = field(default_factory=list)
    labels: dict[str, Label] = field(default_factory=dict)
    contiguous: set[str] = field(default_factory=set)
    named: bool = True
    absent_chunks: int = 0


@contextmanager
def open_variables(file: File, kind: str, group: str | None) -> Iterator[Variables]:
    # The format libraries are slow to import, and a run needs only one.
    if kind == "zarr":
        from streampca.readers.zarr_store import zarr_variables

        yield zarr_variables(file, group)
    elif kind == "hdf5":
        from streampca.readers.hdf5 import hdf5_variables

        with hdf5_variables(file, group) as variables:
            yield variables
    elif kind == "netcdf3":
        yield netcdf3_variables(file, group)
    elif kind == "npy":
        yield Listed({"data": NpyVariable(file)})
    else:
        raise InputError(f"{file.name} is not a NetCDF, HDF5, Zarr or .npy file: replace it or leave it out")


def sample_axis(dims: Sequence[str], request: Request) -> int:
    """The axis along which a variable most likely grows, known before its labels are."""
    asked = [dim for dim in request.dims or () if dim in dims]
    dim = conventions.time_dim(asked or dims, {}) or next(iter(asked), None)
    return 0 if dim is None else dims.index(dim)


def written_values(
    variable: Stored, request: Request, *, through_library: bool = False
) -> tuple[LazyArray, FillValue | None]:
    """The decoded values, with the `absent_chunks` option applied, and the fill value that it is about."""
    coding = variable.coding(request.valid_range)
    array = Stored.values(variable, coding) if through_library else variable.values(coding)
    fill = variable.fill_value(array, coding, sample_axis(variable.dims, request))
    if fill is None or request.absent_chunks == "fill":
        return array, fill
    if request.absent_chunks is None and fill.contested:
        raise fill.refusal()
    return WrittenOnly(array, fill, missing=request.absent_chunks == "missing"), fill


def add_field(
    member: Member,
    name: str,
    variable: Stored,
    request: Request,
    brief: bool = False,
    through_library: bool = False,
) -> None:
    array, fill = written_values(variable, request, through_library=through_library)
    chunks = variable.chunks or (1,) * len(variable.shape)
    chunk_sizes = tuple(max(1, min(pair)) for pair in zip(chunks, variable.shape, strict=True))
    attrs = {"units": variable.attrs.get("units")} if brief else plain_attrs(variable.attrs)
    member.fields.append(Field(name, variable.dims, array, chunk_sizes, attrs, variable.dtype.itemsize <= 2))
    if variable.chunks is None:
        member.contiguous.add(name)
    member.named &= variable.named
    member.absent_chunks += fill.n_absent if fill else 0
