"""The variables of one array file, and the fields that they add to a source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from streampca.errors import InputError
from streampca.readers.contiguous import NpyVariable
from streampca.readers.decoding import Coding, plain_attrs
from streampca.readers.labels import Label
from streampca.readers.netcdf3 import netcdf3_variables
from streampca.readers.request import Request
from streampca.readers.source import Field
from streampca.readers.storage import File
from streampca.readers.stored import Stored


@dataclass
class Member:
    """What one file adds to a source."""

    file: File
    fields: list[Field] = field(default_factory=list)
    labels: dict[str, Label] = field(default_factory=dict)
    contiguous: set[str] = field(default_factory=set)
    named: bool = True
    absent_chunks: int = 0
    gap_hint: str = ""


@contextmanager
def open_variables(file: File, kind: str, group: str | None) -> Iterator[Mapping[str, Stored]]:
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
        yield {"data": NpyVariable(file)}
    else:
        raise InputError(f"{file.name} is not a NetCDF, HDF5, Zarr or .npy file: replace it or leave it out")


def _gap_hint(name: str, coding: Coding) -> str:
    if coding.low is None and coding.high is None:
        zero_fill = (
            f"The fill value of {name!r} is 0, so its zeros count as missing: if they are data, change it."
        )
        return zero_fill if 0 in coding.fills else ""
    low, high = (
        open_end if bound is None else bound * coding.scale + coding.offset
        for bound, open_end in ((coding.low, -float("inf")), (coding.high, float("inf")))
    )
    return (
        f"Values of {name!r} outside its valid_range, {low:g} to {high:g}, count as missing: "
        "open the data with valid_range=False to keep them."
    )


def add_field(member: Member, name: str, variable: Stored, request: Request, brief: bool = False) -> None:
    coding = variable.coding(request.valid_range)
    array, absent = variable.values(coding, request.absent_chunks)
    chunks = variable.chunks or (1,) * len(variable.shape)
    grain = tuple(max(1, min(pair)) for pair in zip(chunks, variable.shape, strict=True))
    attrs = {"units": variable.attrs.get("units")} if brief else plain_attrs(variable.attrs)
    member.fields.append(Field(name, variable.dims, array, grain, attrs, variable.dtype.itemsize <= 2))
    if variable.chunks is None:
        member.contiguous.add(name)
    member.named &= variable.named
    member.absent_chunks += absent
    member.gap_hint = member.gap_hint or _gap_hint(name, coding)
