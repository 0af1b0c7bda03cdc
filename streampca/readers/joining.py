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
from streampca.readers.alike import check_alike
from streampca.readers.archive import open_member
from streampca.readers.arrays import check_bare_shape
from streampca.readers.lazy import Joined, Stacked, lengths, swap, thread_map
from streampca.readers.member import Member
from streampca.readers.repeats import drop_repeats
from streampca.readers.request import Request
from streampca.readers.source import Field, Part, Source
from streampca.readers.storage import File
from streampca.readers.times import FROM_EACH_FILE, SampleTime, sample_time


def read_arrays(files: Sequence[File], kinds: Sequence[str], request: Request) -> Source:
    first = open_member(files[0], kinds[0], request)
    rest = zip(files[1:], kinds[1:], strict=True)
    members = [first, *thread_map(lambda pair: open_member(*pair, request, first), rest, files[0].remote)]
    if not first.named:
        check_bare_shape(first.fields[0].array.shape)
    if len(members) > 1:
        _share_time_bounds(members)
        _add_missing_dim(members, request)
    dims = conventions.sample_dims(
        {f.name: f.dims for f in first.fields}, request, first.labels, first.labels
    )
    if len(members) == 1:
        dim = _time_or_first(first, dims)
        coords = {name: labels.decode(label) for name, label in first.labels.items()}
    else:
        dim = _joining_dim(members, dims, request)
        spread = _spread_forecast_times(members, dim)
        check_alike(members, dim, dims)
        coords = _joined_labels(members, dim, spread)
    time = _time_along(coords, dim)
    if time is not None and len(members) > 1:
        members, coords, time = _in_time_order(members, coords, time, dim)

    edges = [0, *accumulate(_length(member, dim) for member in members)]
    spans = [
        (edges[i], edges[i + 1]) if dims[:1] == (dim,) else (0, _length(first, *dims[:1]))
        for i in range(len(members))
    ]
    absent = sum(member.absent_chunks for member in members)
    source = Source(
        tuple(joined_field(members, number, dim, first) for number in range(len(first.fields))),
        dims,
        xr.Dataset(coords=coords) if first.named or coords or len(first.fields) > 1 else None,
        "path",
        paths=tuple(member.file.name for member in members),
        options=request.options,
        notes={"absent_chunks": absent} if absent else {},
        parts=tuple(
            Part(m.file.name, m.file.size, m.file.stamp, *s, m.file.ctime)
            for m, s in zip(members, spans, strict=True)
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
            replace(f, dims=(dim, *f.dims), array=Stacked(f.array), chunk_sizes=(1, *f.chunk_sizes))
            for f in member.fields
        ]
        for name in along & member.labels.keys():
            label = member.labels[name]
            member.labels[name] = label._replace(dims=(dim, *label.dims), values=label.values[np.newaxis])


def _share_time_bounds(members: Sequence[Member]) -> None:
    """Give time bounds one name in all the files. In a file with none, each stamp is both of its bounds."""
    for name, label in list(members[0].labels.items()):
        if not conventions.is_time(name, label) or any(name not in member.labels for member in members):
            continue
        own = [member.labels[name].attrs.get("bounds") for member in members]
        held = [(key, m.labels[key]) for key, m in zip(own, members, strict=True) if key in m.labels]
        if not held:
            continue
        shared, dims = held[0][0], held[0][1].dims
        label.attrs["bounds"] = shared
        for key, member in zip(own, members, strict=True):
            stamps = member.labels[name]
            if key is None:
                clock = {k: v for k, v in stamps.attrs.items() if k in ("units", "calendar")}
                member.labels[shared] = labels.Label(dims, np.stack([stamps.values] * 2, -1), clock)
            elif key in member.labels and member.labels[key].dims[:-1] == dims[:-1]:
                member.labels[shared] = member.labels.pop(key)._replace(dims=dims)


def _spread_forecast_times(members: Sequence[Member], dim: str) -> list[str]:
    """Repeat each file's own start, lead or valid time for each of its steps. Returns those labels' names."""
    spread = []
    for name, label in list(members[0].labels.items()):
        timing = conventions.is_start(name, label.attrs) or conventions.is_lead(name, label)
        if not (timing or name in ("time", "valid_time")) or dim in label.dims or name in label.dims:
            continue
        pieces = [member.labels[name] for member in members if name in member.labels]
        if len(pieces) < len(members) or any(piece.dims != label.dims for piece in pieces):
            continue
        if not all(labels.same(label, piece) for piece in pieces[1:]):
            for member, piece in zip(members, pieces, strict=True):
                values = np.repeat(piece.values[np.newaxis], _length(member, dim), 0)
                member.labels[name] = labels.Label((dim, *piece.dims), values, piece.attrs)
            spread.append(name)
    return spread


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


def _joined_labels(members: Sequence[Member], dim: str, spread: Sequence[str]) -> dict[str, xr.Variable]:
    coords = {}
    files = [member.file.name for member in members]
    for name, label in members[0].labels.items():
        pieces = [member.labels[name] for member in members if name in member.labels]
        if dim in label.dims:
            if len(pieces) == len(members) and all(piece.dims == label.dims for piece in pieces):
                coords[name] = labels.join(name, pieces, dim, files)
                if name in spread:
                    coords[name].encoding[FROM_EACH_FILE] = True
        elif label.dims or all(labels.same(label, piece) for piece in pieces[1:]):
            coords[name] = labels.decode(label)
    return coords


def _time_along(coords: dict[str, xr.Variable], dim: str | None) -> SampleTime | None:
    """The time of each step, where it has one of its own."""
    size = next((label.sizes[dim] for label in coords.values() if dim in label.dims), None)
    time = None if dim is None or size is None else sample_time(coords, {dim: size}, strict=True)
    return time if time is not None and time.stamps.dims == (dim,) else None


def _in_time_order(
    members: list[Member], coords: dict[str, xr.Variable], time: SampleTime, dim: str
) -> tuple[list[Member], dict[str, xr.Variable], SampleTime | None]:
    edges = [0, *accumulate(_length(member, dim) for member in members)]
    values = time.valid.values
    filled = [i for i in range(len(members)) if edges[i] < edges[i + 1]]
    order = sorted(filled, key=lambda i: values[edges[i]])
    if order == filled:
        return members, coords, time
    index = np.concatenate([np.arange(edges[i], edges[i + 1]) for i in order])
    order += sorted(set(range(len(members))) - set(filled))
    coords = {name: v.isel({dim: index}, missing_dims="ignore") for name, v in coords.items()}
    return [members[i] for i in order], coords, _time_along(coords, dim)


def joined_field(members: Sequence[Member], number: int, dim: str, first: Member) -> Field:
    model = first.fields[number]
    if len(members) == 1:
        return model
    axis = model.dims.index(dim)
    pieces = [member.fields[number] for member in members]
    array = Joined([piece.array for piece in pieces], axis)
    chunk_sizes = model.chunk_sizes
    if model.name in first.contiguous:  # a strip of columns would touch every file
        chunk_sizes = tuple(max(1, size) if other > axis else 1 for other, size in enumerate(array.shape))
    steps = [piece.chunk_sizes[axis] for piece in pieces]
    if set(steps) == {1}:
        return replace(model, array=array, chunk_sizes=swap(chunk_sizes, axis, 1))
    cuts = tuple(n for p, step in zip(pieces, steps, strict=True) for n in lengths(step, p.array.shape[axis]))
    return replace(model, array=array, chunk_sizes=swap(chunk_sizes, axis, cuts or 1))
