"""Array files into one source: on one grid, and in order of time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers import conventions, labels
from streampca.readers.archive import open_member
from streampca.readers.arrays import check_bare_shape
from streampca.readers.lazy import Joined, Stacked, each, lengths, swap
from streampca.readers.member import Member
from streampca.readers.repeats import drop_repeats
from streampca.readers.request import Request
from streampca.readers.source import Field, Part, Source
from streampca.readers.storage import File


def read_arrays(files: Sequence[File], kinds: Sequence[str], request: Request) -> Source:
    first = open_member(files[0], kinds[0], request)
    rest = zip(files[1:], kinds[1:], strict=True)
    members = [first, *each(lambda pair: open_member(*pair, request, first), rest, files[0].remote)]
    if not first.named:
        check_bare_shape(first.fields[0].array.shape)
    if len(members) > 1:
        _add_missing_dim(members, request)
    dims = conventions.sample_dims(
        {f.name: f.dims for f in first.fields}, request, first.labels, first.labels
    )
    if len(members) == 1:
        dim = _time_or_first(first, dims)
        coords = {name: labels.decode(label) for name, label in first.labels.items()}
    else:
        dim = _joining_dim(members, dims, request)
        for member in members[1:]:
            _check_alike(first, member, dim)
        coords = _joined_labels(members, dim)
    time = _time_label(coords, dim)
    if time is not None and len(members) > 1:
        members, coords = _in_time_order(members, coords, time, dim)

    edges = [0, *accumulate(_length(member, dim) for member in members)]
    spans = [
        (edges[i], edges[i + 1]) if dims[:1] == (dim,) else (0, _length(first, *dims[:1]))
        for i in range(len(members))
    ]
    absent = sum(member.absent_chunks for member in members)
    source = Source(
        tuple(_joined_field(members, number, dim, first) for number in range(len(first.fields))),
        dims,
        xr.Dataset(coords=coords) if first.named or coords or len(first.fields) > 1 else None,
        "path",
        paths=tuple(member.file.name for member in members),
        options=request.options,
        notes={"absent_chunks": absent} if absent else {},
        parts=tuple(
            Part(m.file.name, m.file.size, m.file.stamp, *s) for m, s in zip(members, spans, strict=True)
        ),
    )
    return source if time is None else drop_repeats(source, time, dim, edges, request.duplicates)


def _length(member: Member, dim: str | None = None) -> int:
    return 1 if dim is None else member.fields[0].sizes[dim]


def _time_or_first(member: Member, dims: Sequence[str]) -> Any:
    return conventions.time_dim(dims, member.labels, member.labels) or next(iter(dims), None)


def _add_missing_dim(members: Sequence[Member], request: Request) -> None:
    """Where each file is one time step or one ensemble member without its dimension, add that."""
    first = members[0]
    present = first.fields[0].dims
    scalars = [name for name, label in first.labels.items() if not label.dims]
    new = [dim for dim in request.dims or () if dim not in present]
    if request.feature_dims is not None:
        new = [dim for dim in new if dim in scalars or set(present) <= set(request.feature_dims)]
    elif new and len(new) == len(request.dims or ()) and new[0] not in scalars and _has_time(first):
        return  # more likely a misspelt name than a wish to make time a feature
    if not request.dims and not _has_time(first):
        new = [name for name in scalars if conventions.is_time(name, first.labels[name])]
        new.sort(key=lambda name: name != "time")
    if not new:
        return
    dim = new[0]
    along = {dim, *conventions.links(first.labels[dim], ("bounds",))} if dim in scalars else set()
    for member in members:
        member.fields = [
            replace(f, dims=(dim, *f.dims), array=Stacked(f.array), grain=(1, *f.grain))
            for f in member.fields
        ]
        for name in along & member.labels.keys():
            label = member.labels[name]
            member.labels[name] = label._replace(dims=(dim, *label.dims), values=label.values[np.newaxis])


def _has_time(member: Member) -> bool:
    return conventions.time_dim(member.fields[0].dims, member.labels, member.labels) is not None


def _joining_dim(members: Sequence[Member], dims: Sequence[str], request: Request) -> str:
    first, second = members[:2]
    shared = first.labels.keys() & second.labels.keys()
    differing = [d for d in dims if d in shared and not labels.same(first.labels[d], second.labels[d])]
    unlabelled = [dim for dim in dims if dim not in shared and _length(first, dim) == 1]
    dim: str | None = _time_or_first(first, differing or unlabelled or dims)
    attrs = first.labels[dim].attrs if dim in first.labels else {}
    if dim is None or (not request.dims and conventions.is_position(dim, attrs)):
        raise InputError(
            f"{first.file.name} has no time axis to join the files along: "
            "set dim= to an existing dimension, or to a new name to make each file one sample"
        )
    return dim


def _check_alike(first: Member, other: Member, dim: str) -> None:
    def refuse(what: str, way_out: str = "put the files on one grid first") -> InputError:
        return InputError(f"{what} differs between {first.file.name} and {other.file.name}: {way_out}")

    for ours, theirs in zip(first.fields, other.fields, strict=True):
        if ours.dims != theirs.dims or ours.sizes | {dim: 0} != theirs.sizes | {dim: 0}:
            raise refuse(f"the grid of {ours.name!r} ({ours.sizes} against {theirs.sizes})")
        if units := conventions.differing_units(ours.attrs, theirs.attrs):
            raise refuse(f"the unit of {ours.name!r} ({units[0]} against {units[1]})", "convert them to one")
    for name, label in first.labels.items():
        found = other.labels.get(name)
        if found is None and label.dims == (name,):
            raise refuse(f"the presence of the coordinate {name!r}", "add it where it is absent")
        if found is not None and label.dims and dim not in label.dims and not labels.same(label, found):
            raise refuse(f"the coordinate {name!r}")


def _joined_labels(members: Sequence[Member], dim: str) -> dict[str, xr.Variable]:
    coords = {}
    files = [member.file.name for member in members]
    for name, label in members[0].labels.items():
        pieces = [member.labels[name] for member in members if name in member.labels]
        if dim in label.dims:
            if len(pieces) == len(members) and all(piece.dims == label.dims for piece in pieces):
                coords[name] = labels.join(name, pieces, dim, files)
        elif label.dims or all(labels.same(label, piece) for piece in pieces[1:]):
            coords[name] = labels.decode(label)
    return coords


def _time_label(coords: dict[str, xr.Variable], dim: str | None) -> str | None:
    """The label that tells the time of each step: real dates before counters, the axis's own first."""
    times = [name for name, v in coords.items() if v.dims == (dim,) and conventions.is_time(name, v)]
    times = [
        name for name in times if coords[name].dtype.kind in "fiu" or conventions.tells_dates(coords[name])
    ]

    def rank(name: str) -> tuple[bool, ...]:
        is_valid_time = coords[name].attrs.get("standard_name") == "time"
        return not conventions.tells_dates(coords[name]), name != dim, not is_valid_time

    return min(times, key=rank, default=None)


def _in_time_order(
    members: list[Member], coords: dict[str, xr.Variable], time: str, dim: str
) -> tuple[list[Member], dict[str, xr.Variable]]:
    edges = [0, *accumulate(_length(member, dim) for member in members)]
    values = coords[time].values
    filled = [i for i in range(len(members)) if edges[i] < edges[i + 1]]
    order = sorted(filled, key=lambda i: values[edges[i]])
    if order == filled:
        return members, coords
    index = np.concatenate([np.arange(edges[i], edges[i + 1]) for i in order])
    order += sorted(set(range(len(members))) - set(filled))
    coords = {name: v.isel({dim: index}, missing_dims="ignore") for name, v in coords.items()}
    return [members[i] for i in order], coords


def _joined_field(members: Sequence[Member], number: int, dim: str, first: Member) -> Field:
    model = first.fields[number]
    if len(members) == 1:
        return model
    axis = model.dims.index(dim)
    pieces = [member.fields[number] for member in members]
    array = Joined([piece.array for piece in pieces], axis)
    grain = model.grain
    if model.name in first.contiguous:  # a strip of columns would touch every file
        grain = tuple(max(1, size) if other > axis else 1 for other, size in enumerate(array.shape))
    steps = [piece.grain[axis] for piece in pieces]
    if set(steps) == {1}:
        return replace(model, array=array, grain=swap(grain, axis, 1))
    cuts = tuple(n for p, step in zip(pieces, steps, strict=True) for n in lengths(step, p.array.shape[axis]))
    return replace(model, array=array, grain=swap(grain, axis, cuts or 1))
