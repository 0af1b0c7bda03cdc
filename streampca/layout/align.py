"""Matching one set of labels to another, by name and coordinate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from streampca.errors import InputError
from streampca.layout.labels import Grid, Label, in_radians, renamed, show
from streampca.readers.conventions import differing_units, is_axis, is_identifier, is_level, is_position
from streampca.readers.places import all_distinct, differing_parameter, equal_values
from streampca.readers.source import Source

if TYPE_CHECKING:
    from streampca.layout.features import Layout

Positions: TypeAlias = NDArray[np.intp]

_NO_NAMES = ("data", "__xarray_dataarray_variable__")  # the readers' stand-in, and xarray's
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def _identical(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return a is b or (a.shape == b.shape and bool(equal_values(a, b).all()))


def _inexact(a: NDArray[Any], b: NDArray[Any]) -> bool:
    kinds = {a.dtype.kind, b.dtype.kind}
    return "f" in kinds and kinds <= set("fiu")


def _period(name: str, label: Label) -> float | None:
    if is_axis("longitude", name, label.attrs) or label.attrs.get("standard_name") == "grid_longitude":
        return 2 * np.pi if in_radians(label.attrs) else 360.0
    return None


def _rounding(values: NDArray[Any], period: float | None) -> float:
    """How far storage as float32 may have moved these coordinates."""
    return _ROUNDING * float(np.abs(values[np.isfinite(values)]).max(initial=period or 0))


def _agree(a: NDArray[Any], b: NDArray[Any], period: float | None) -> NDArray[np.bool_]:
    same = np.asarray(pd.isna(a) & pd.isna(b))
    if not (_inexact(a, b) or (period and a.dtype.kind in "iu" and b.dtype.kind in "iu")):
        # A model file holds labels of rare types as text.
        return np.asarray(equal_values(a, b) | equal_values(*_as_texts(a, b)))
    gap = a.astype(np.float64) - b
    if period:
        gap = (gap + period / 2) % period - period / 2
    return np.asarray(same | (np.abs(gap) <= _rounding(a, period)))


def _nearest(wanted: NDArray[Any], known: NDArray[Any], period: float | None, wrap: bool) -> Positions:
    """Look up numbers, forgiving rounding but never a fair part of a grid step."""
    share = 0.25 if np.float32 in (wanted.dtype, known.dtype) else 0.01
    wanted, known = wanted.astype(np.float64), known.astype(np.float64)
    steps = np.diff(np.unique(known[np.isfinite(known)]))
    tolerance = min(_rounding(known, period), share * steps.min(initial=np.inf))
    if wrap and period:
        wanted, known = (wanted + tolerance) % period, (known + tolerance) % period
    order = np.argsort(known)
    ranked = known[order]
    first = np.searchsorted(ranked, wanted - tolerance)
    count = np.searchsorted(ranked, wanted + tolerance, side="right") - first
    found = np.where(count == 1, order[np.minimum(first, len(order) - 1)], np.where(count, -2, -1))
    if len(wanted) == len(known) and np.allclose(wanted, known, rtol=0, atol=tolerance, equal_nan=True):
        return np.arange(len(known))
    return found


def _exact(wanted: NDArray[Any], known: NDArray[Any]) -> Positions:
    index, keys = pd.Index(known, tupleize_cols=False), pd.Index(wanted, tupleize_cols=False)
    if index.equals(keys):
        return np.arange(len(known))
    firsts = np.flatnonzero(~index.duplicated())
    found = index[firsts].get_indexer(keys)
    repeated = index.duplicated(keep=False)[firsts]
    return np.asarray(np.where(found < 0, -1, np.where(repeated[found], -2, firsts[found])))


def _as_texts(*sides: NDArray[Any]) -> list[NDArray[Any]]:
    """Labels of different types, as text. Models of release 0.1.0 hold bytes that are not UTF-8 so too."""
    if all(any(isinstance(value, bytes) for value in side.flat) for side in sides):
        return list(sides)
    texts = (
        [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in side.flat] for side in sides
    )
    return [np.array(text, object).reshape(side.shape) for text, side in zip(texts, sides, strict=True)]


def _lookup(name: str, wanted: Label, known: Label, labels: tuple[Mapping[str, Label], ...]) -> Positions:
    """Where each wanted label is among the known ones: -1 if absent, -2 if it is there twice."""
    a, b = wanted.values, known.values
    if not len(b):
        return np.full(len(a), -1)
    if known.levels and set(wanted.levels) == set(known.levels):
        # Each level is reduced to codes, so that it is forgiven what a plain axis is.
        codes: list[list[Any]] = [[], []]
        for level in known.levels:
            asked, held = (side[level] for side in labels)
            held_codes, distinct = pd.factorize(held.values, use_na_sentinel=False)
            codes[0].append(_lookup(level, asked, Label(held.dims, distinct, held.attrs), labels))
            codes[1].append(held_codes)
        return _exact(*(pd.MultiIndex.from_arrays(side).to_numpy() for side in codes))
    period = _period(name, known) or _period(name, wanted)
    if _inexact(a, b) or (period and {a.dtype.kind, b.dtype.kind} <= set("iu")):
        found = _nearest(a, b, period, wrap=False)
        return _nearest(a, b, period, wrap=True) if period and (found == -1).any() else found
    found = _exact(a, b)
    if (found == -1).any() and {a.dtype.kind, b.dtype.kind} & set("OUST"):
        # A header read from a file is text, where the same columns of a DataFrame may be numbers.
        return _exact(*_as_texts(a, b))
    return found


def locate(
    sizes: Mapping[str, int],
    labels: Mapping[str, Label],
    known_sizes: Mapping[str, int],
    known_labels: Mapping[str, Label],
    owner: str,
    remedy: str,
) -> dict[str, Positions]:
    """For each of `owner`'s dimensions that is ordered otherwise, where the data's points lie on it."""
    moves = {}
    for dim, size in known_sizes.items():
        if dim not in labels or dim not in known_labels:
            if sizes[dim] != size:
                raise InputError(f"{dim!r} has length {sizes[dim]} in the data, {size} in {owner}: {remedy}")
        elif not _identical(labels[dim].values, known_labels[dim].values):
            found = _lookup(dim, labels[dim], known_labels[dim], (labels, known_labels))
            if (found < 0).any():
                first = int(np.argmax(found < 0))
                fault = "not in" if found[first] == -1 else "repeated in"
                raise InputError(
                    f"the data's {dim}={show(labels[dim].values[first])} is {fault} {owner} "
                    f"({np.count_nonzero(found < 0)} of {len(found)} values of {dim!r} differ): {remedy}"
                )
            if not np.array_equal(found, np.arange(size)):
                moves[dim] = found
    indexed = {dim for dim in known_sizes if dim in labels and dim in known_labels}
    for name, known in known_labels.items():
        label = labels.get(name)
        if label is None or name in known_sizes or not known.dims or set(label.dims) != set(known.dims):
            continue
        if not set(known.dims) <= known_sizes.keys():
            continue
        given = label.values.transpose([label.dims.index(dim) for dim in known.dims])
        held = take(known, moves).values
        if _identical(given, held) or not _identifies(name, known, known_labels, indexed):
            continue
        if not (same := _agree(given, held, _period(name, known))).all():
            first = int(np.argmin(same))
            if given.ndim == 1 and all_distinct(held) and (_lookup(name, label, known, ()) >= 0).all():
                dim = known.dims[0]
                remedy = (
                    f"to match by {name!r}, make it the index on both sides, with swap_dims({dim}={name!r})"
                )
            raise InputError(
                f"the coordinate {name!r} is {show(given.flat[first])} in the data where it is "
                f"{show(held.flat[first])} in {owner}: {remedy}"
            )
    return moves


def _identifies(name: str, label: Label, labels: Mapping[str, Label], indexed: set[str]) -> bool:
    """Positions and names must always agree; other coordinates, where they are all that tells a point."""
    if is_position(name, label.attrs) or is_identifier(label.attrs):
        return True
    if len(label.dims) > 1:
        return False
    if label.dims[0] not in indexed:
        return True
    index = labels[label.dims[0]].values
    running = index.dtype.kind in "iuf" and index[0] in (0, 1) and bool((np.diff(index) == 1).all())
    return (running or label.values.dtype.kind in "OSUT") and all_distinct(label.values)


def check_at_rest(known: Mapping[str, Label], given: Mapping[str, Label], source: Source) -> None:
    """Refuse data in which a coordinate of the model's features changes from sample to sample."""
    assert source.labels is not None
    for name in known.keys() - given.keys():
        label, dims = source.labels.variables.get(name), known[name].dims
        if label is None or not dims or not set(dims) < set(label.dims) or not label.size:
            continue
        steps = label.size // known[name].values.size
        if steps > 1 and (
            is_position(name, label.attrs) or is_identifier(label.attrs) or label.dtype.kind in "OSUT"
        ):
            raise InputError(
                f"the coordinate {name!r} varies along {source.sample_dims} in the data, but is fixed in the "
                "model: select the samples that are on the model's grid, or regrid the others"
            )


def _check_mapping(model: Layout, ours: Grid, data: Layout, theirs: Grid) -> None:
    known, given = (
        side.labels.get(grid.attrs.get("grid_mapping", "")) for side, grid in ((model, ours), (data, theirs))
    )
    if known and given and (key := differing_parameter(known.attrs, given.attrs)):
        raise InputError(
            f"the grid mapping has {key}={show(given.attrs[key])} in the data, and {show(known.attrs[key])} "
            "in the model: regrid the data to the model's projection"
        )


def take(label: Label, moves: Mapping[str, Positions]) -> Label:
    values = label.values
    for axis, dim in enumerate(label.dims):
        if dim in moves:
            values = values.take(moves[dim], axis)
    return Label(label.dims, values)


def _check_units(model: Grid, data: Grid) -> None:
    if units := differing_units(model.attrs, data.attrs):
        raise InputError(
            f"{data.name!r} has units {units[1]!r}, but the model was fitted in {units[0]!r}: "
            "convert the data and set its 'units' attribute"
        )


def identity(variables: Sequence[str], labels: Mapping[Any, Any]) -> dict[str, str]:
    """What tells apart quantities that share a grid: a lone variable's name, and any single level."""
    marks = {
        str(name): f"{name}={float(label.values):.6g}"
        for name, label in labels.items()
        if not label.dims and is_level(name, label.attrs) and label.values.dtype.kind in "fiu"
    }
    if len(variables) == 1 and variables[0] not in _NO_NAMES:
        marks[""] = repr(variables[0])
    return marks


def check_identity(known: Mapping[str, str], given: Mapping[str, str], remedy: str) -> None:
    for key, mark in given.items():
        if known.get(key, mark) != mark:
            raise InputError(f"this is {mark}, but the model was fitted on {known[key]}: {remedy}")


def _match_grid(model: Layout, ours: Grid, data: Layout, theirs: Grid) -> Positions | None:
    _check_units(ours, theirs)
    _check_mapping(model, ours, data, theirs)
    known, sizes, labels = ours.sizes, theirs.sizes, data.labels
    if len(known) == len(sizes) == 1 and ours.dims != theirs.dims:
        (dim,), (other,) = known, sizes
        # What a table calls its axis of columns is no part of their names.
        if "dataframe" in (model.kind, data.kind) or model.feature_names() is not None:
            sizes, labels = {dim: sizes[other]}, renamed(labels, {other: dim})
    for dim in known.keys() - sizes.keys():
        if known[dim] == 1:
            sizes[dim] = 1
            if dim in labels:
                labels = {**labels, dim: Label((dim,), labels[dim].values.reshape(1), labels[dim].attrs)}
    if sizes.keys() != known.keys():
        raise InputError(
            f"{theirs.name!r} has the feature dimensions {theirs.dims}, but the model has {ours.dims}: "
            "rename or select to match"
        )
    remedy = "give the features that the model was fitted on, regridding if need be"
    for dim, size in known.items():
        _check_axis(dim, size, model.labels, sizes[dim], labels, remedy)
    moves = locate(sizes, labels, known, model.labels, "the model", remedy)
    for dim, found in moves.items():
        if (counts := np.bincount(found)).max() > 1:
            twice = show(model.labels[dim].values[counts.argmax()])
            raise InputError(f"the data has {dim}={twice} more than once: {remedy}")
    if not moves and tuple(sizes) == ours.dims:
        return None
    return take(Label(ours.dims, np.arange(prod(ours.shape)).reshape(ours.shape)), moves).spread(sizes)


def _check_axis(
    dim: str, size: int, known: Mapping[str, Label], given: int, labels: Mapping[str, Label], remedy: str
) -> None:
    if given != size:
        example = ""
        if dim in known and dim in labels:
            sides = (known, labels) if given < size else (labels, known)
            absent = sides[0][dim].values[_lookup(dim, sides[0][dim], sides[1][dim], sides) == -1]
            if len(absent):
                example = f" ({show(absent[0])} is {'missing' if given < size else 'extra'})"
        raise InputError(f"{dim!r} has length {given} in the data, {size} in the model{example}: {remedy}")
    naming = [
        name
        for name, label in known.items()
        if dim in label.dims and (name == dim or is_position(name, label.attrs))
    ]
    if size > 1 and naming and not any(name in labels for name in naming):
        raise InputError(
            f"the data lacks the model's coordinate {naming[0]!r}: assign it, or pass a bare array "
            "to match by position"
        )


def check_shapes(model: Layout, shapes: list[tuple[int, ...]]) -> None:
    """Where one side has no labels, shape is all there is to compare."""
    known = [grid.shape for grid in model.grids]
    if shapes == known:
        return
    count = sum(map(prod, shapes))
    if count != model.n_features:
        raise InputError(f"X has {count} features, but PCA is expecting {model.n_features} features as input")
    if [(count,)] not in (shapes, known):
        given, expected = (" and ".join(map(str, side)) for side in (shapes, known))
        raise InputError(f"each sample of X has shape {given}, but PCA is expecting {expected} or ({count},)")


def match_layouts(model: Layout, data: Layout) -> Positions | None:
    if not (model.labelled and data.labelled):
        check_shapes(model, [grid.shape for grid in data.grids])
        return None
    if len(model.grids) == len(data.grids) == 1:
        return _match_grid(model, model.grids[0], data, data.grids[0])
    if set(model.variables) != set(data.variables):
        raise InputError(
            f"the data has the variables {list(data.variables)}, but the model has {list(model.variables)}: "
            "rename or select to match"
        )
    places = [model.variables.index(name) for name in data.variables]
    found = [
        _match_grid(model, model.grids[place], data, grid)
        for place, grid in zip(places, data.grids, strict=True)
    ]
    if model.variables == data.variables and all(part is None for part in found):
        return None
    segments = [model.segments[place] for place in places]
    return np.concatenate(
        [
            np.arange(segment.start, segment.stop) if part is None else segment.start + part
            for segment, part in zip(segments, found, strict=True)
        ]
    )
