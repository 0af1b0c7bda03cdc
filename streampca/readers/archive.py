"""One array file, opened just long enough to find its data and load its labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from streampca.errors import InputError
from streampca.readers import conventions
from streampca.readers.labels import load_labels
from streampca.readers.member import Member, add_field, open_variables
from streampca.readers.request import Request
from streampca.readers.storage import File, wrap_io_errors
from streampca.readers.stored import Stored


def held_variables(file: File, kind: str, request: Request) -> set[str]:
    with wrap_io_errors(file.name), open_variables(file, kind, request.group) as variables:
        return {name for name in request.variables or () if name in variables}


def open_member(file: File, kind: str, request: Request, like: Member | None = None) -> Member:
    """Open a file. After the first, `like` says what to look for, and so what can be left unread."""
    member = Member(file)
    with wrap_io_errors(file.name), open_variables(file, kind, request.group) as variables:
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
            member.labels = load_labels(variables, conventions.label_names(variables, names), brief=False)
        else:
            _load_like(like, member, variables)
        if kind == "zarr":
            size = sum(prod(f.array.shape) * f.array.dtype.itemsize for f in member.fields)
            member.file = replace(file, size=size, stamp=" ".join(variables[n].stamp() for n in names))
    _check_sizes(member)
    return member


def _load_like(first: Member, member: Member, variables: Mapping[str, Stored]) -> None:
    """Load the labels that the first file has, and give the time axis the name that it has there."""
    stored = {name: name for name in _worth_comparing(first) if name in variables}
    dims = _renamed_time(first, member.fields[0].dims, variables)
    for theirs, ours in dims.items():
        if theirs in variables and (ours not in variables or variables[ours].dims != (theirs,)):
            stored[ours] = theirs
    for name, own in list(stored.items()):
        if name in first.labels and conventions.is_time(name, first.labels[name]):
            bounds = conventions.links(variables[own], ("bounds",))
            stored |= {each: each for each in bounds if each in variables}
    loaded = load_labels(variables, list(dict.fromkeys(stored.values())), brief=True)
    member.labels = {name: loaded[own] for name, own in stored.items()}
    if dims:
        member.fields = [replace(f, dims=tuple(dims.get(d, d) for d in f.dims)) for f in member.fields]
        for name, label in member.labels.items():
            member.labels[name] = label._replace(dims=tuple(dims.get(d, d) for d in label.dims))


def _renamed_time(first: Member, dims: tuple[str, ...], variables: Mapping[str, Stored]) -> dict[str, str]:
    """This file's name for the time axis and the first's, if they differ, as "time" and "valid_time" do."""
    known = first.fields[0].dims
    differing = [pair for pair in zip(dims, known, strict=False) if pair[0] != pair[1]]
    if len(dims) != len(known) or len(differing) != 1:
        return {}
    for dim, labels in zip(differing[0], (variables, first.labels), strict=True):
        # The start of a forecast cannot stand in for another file's valid time.
        forecast = "valid_time" not in labels and any(conventions.is_lead(*pair) for pair in labels.items())
        if forecast or not conventions.is_time(dim, labels.get(dim)):
            return {}
    return dict(differing)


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
