"""One array file, opened just long enough to find its data and load its labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod

from streampca.errors import InputError
from streampca.readers import conventions
from streampca.readers.contiguous import NpyVariable
from streampca.readers.decoding import Coding, plain_attrs
from streampca.readers.labels import Label, load_labels
from streampca.readers.netcdf3 import netcdf3_variables
from streampca.readers.request import Request
from streampca.readers.source import Field
from streampca.readers.storage import File, blame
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
def _variables(file: File, kind: str, group: str | None) -> Iterator[Mapping[str, Stored]]:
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


def held_variables(file: File, kind: str, request: Request) -> set[str]:
    with blame(file.name), _variables(file, kind, request.group) as variables:
        return {name for name in request.variables or () if name in variables}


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


def _unlinked_labels(variables: Mapping[str, Stored], data: list[str]) -> list[str]:
    """Latitudes, longitudes and times that no attribute points to."""
    return [
        name
        for name, variable in variables.items()
        if variable.named
        and variable.dtype.kind in "fiu"
        and len(variable.dims) < len(variables[data[0]].dims)
        and (
            conventions.is_position(name, variable.attrs)
            or (len(variable.dims) <= 1 and conventions.has_time_units(variable))
        )
    ]


def open_member(file: File, kind: str, request: Request, like: Member | None = None) -> Member:
    """Open a file. After the first, `like` says what to look for, and so what can be left unread."""
    member = Member(file)
    with blame(file.name), _variables(file, kind, request.group) as variables:
        if like is not None:
            request = request._replace(variables=tuple(variable.name for variable in like.fields))
        elif kind in ("npy", "zarr") and request.feature_dims is not None and list(variables) == ["data"]:
            request = request._replace(variables=("data",))
        names = conventions.choose_data(variables, request, file.name, several=False)
        for name in names:
            add_field(member, name, variables[name], request, brief=like is not None)
        if len(names) > 1 and not member.named:  # unnamed axes of different arrays are not one dimension
            member.fields = [
                replace(f, dims=(*f.dims[:1], *(f"{f.name}_{dim}" for dim in f.dims[1:])))
                for f in member.fields
            ]
        if like is None:
            labels = conventions.label_names(variables, names, _unlinked_labels(variables, names))
        else:
            labels = [name for name in _worth_comparing(like) if name in variables]
        member.labels = load_labels(variables, labels, brief=like is not None)
        if kind == "zarr":
            size = sum(prod(f.array.shape) * f.array.dtype.itemsize for f in member.fields)
            member.file = replace(file, size=size, stamp=" ".join(variables[n].stamp() for n in names))
    _check_sizes(member)
    return member


def _worth_comparing(first: Member) -> list[str]:
    """All labels but the corners of cells, which can outweigh the data."""
    corners = {
        bounds
        for name, label in first.labels.items()
        if conventions.is_position(name, label.attrs)
        for bounds in conventions.links(label, ("bounds",))
    }
    return [name for name in first.labels if name not in corners]


def _check_sizes(member: Member) -> None:
    seen: dict[str, tuple[str, int]] = {}
    shapes = [(f.name, f.dims, f.array.shape) for f in member.fields]
    shapes += [(name, label.dims, label.values.shape) for name, label in member.labels.items()]
    for name, dims, shape in shapes:
        for dim, size in zip(dims, shape, strict=True):
            other, expected = seen.setdefault(dim, (name, size))
            if size != expected:
                raise InputError(
                    f"{dim!r} has length {expected} in {other!r} but {size} in {name!r} of "
                    f"{member.file.name}: if the file is being written, wait until it is complete"
                )
