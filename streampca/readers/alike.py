"""Checking that files which are to be joined hold one quantity on one grid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers import conventions, places
from streampca.readers.labels import Label, same
from streampca.readers.lazy import Array
from streampca.readers.member import Member


def _refusal(
    what: str, first: Member, other: Member, way_out: str = "put the files on one grid first"
) -> InputError:
    return InputError(f"{what} differs between {first.file.name} and {other.file.name}: {way_out}")


def check_alike(members: Sequence[Member], dim: str, samples: Sequence[str]) -> None:
    """`dim` is the one of the sample dimensions along which the files are joined."""
    first = members[0]
    in_time = conventions.time_dim([dim], first.labels, first.labels) is not None
    for other in members[1:]:
        _check_fields(first, other, dim)
    for name, label in first.labels.items():
        if label.dims == (name,) and (lacking := [each for each in members if name not in each.labels]):
            raise _refusal(
                f"the presence of the coordinate {name!r}", first, lacking[0], "add it where it is absent"
            )
        holders = [member for member in members if name in member.labels]
        if dim in label.dims:
            if any(set(label.dims) <= set(field.dims) for field in first.fields):
                _check_repeated(name, holders, samples)
        elif places.is_grid_mapping(label.attrs):
            for other in holders[1:]:
                if key := places.differing_parameter(label.attrs, other.labels[name].attrs):
                    raise _refusal(f"{key!r} of the grid mapping {name!r}", first, other)
        elif label.dims or (in_time and conventions.is_level(name, label.attrs)):
            for other in holders[1:]:
                if same(label, other.labels[name]):
                    continue
                if label.dims:
                    raise _refusal(f"the coordinate {name!r}", first, other)
                raise _refusal(f"the level {name!r}", first, other, "pass the files of one level")


def _check_fields(first: Member, other: Member, dim: str) -> None:
    for ours, theirs in zip(first.fields, other.fields, strict=True):
        if ours.dims != theirs.dims:
            what = f"the grid of {ours.name!r} (the dimensions {ours.dims} against {theirs.dims})"
            raise _refusal(what, first, other, "give them the same names and order")
        if ours.sizes | {dim: 0} != theirs.sizes | {dim: 0}:
            raise _refusal(f"the grid of {ours.name!r} ({ours.sizes} against {theirs.sizes})", first, other)
        if units := conventions.differing_units(ours.attrs, theirs.attrs):
            what = f"the unit of {ours.name!r} ({units[0]} against {units[1]})"
            raise _refusal(what, first, other, "convert them to one")


def _within_a_cell(ours: Array, theirs: Array) -> bool:
    """Whether two grids are less than a tenth of a cell apart, as the steps of one WRF run can be."""
    if ours.ndim < 2 or min(ours.shape) < 2 or ours.shape != theirs.shape or ours.dtype.kind != "f":
        return False
    cell = max(np.median(np.abs(np.diff(ours, axis=axis))) for axis in range(ours.ndim))
    return bool(np.abs(ours - theirs).max() <= cell / 10)


def _check_repeated(name: str, members: Sequence[Member], samples: Sequence[str]) -> None:
    """Compare a label that is repeated for each step, unless it moves within a file, as a buoy's does."""
    attrs, steps = members[0].labels[name].attrs, []
    if set(members[0].labels[name].dims) <= set(samples):
        return
    for member in members:
        label = xr.Variable(*member.labels[name][:2], attrs)
        if places.may_identify(name, label, samples):
            if (step := places.unrepeated(name, label, samples)) is None:
                return
            steps.append((member, Label(tuple(map(str, step.dims)), step.values, attrs)))
    for member, each in steps[1:]:
        if not (same(steps[0][1], each) or _within_a_cell(steps[0][1].values, each.values)):
            way_out = "put the files on one grid first; or, if the features move, join them with xarray"
            raise _refusal(f"the coordinate {name!r}", steps[0][0], member, way_out)
