"""Aligning new data with a model's features, or with weights, by dimension name and coordinate value.

Labels that went through float32, longitudes that differ by a full turn and numbers that were read as text
count as equal. Any other difference is refused, with an example of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.errors import InputError
from streampca.layout.labels import Coordinate, Grid, format_label, in_radians, renamed
from streampca.readers.cf import (
    all_distinct,
    differing_parameter,
    differing_units,
    equal_values,
    is_axis,
    is_identifier,
    is_level,
    is_position,
    only_drifts,
)
from streampca.readers.source import Source
from streampca.typing import Array

Positions: TypeAlias = NDArray[np.intp]

_DEFAULT_NAMES = ("data", "__xarray_dataarray_variable__")  # of an unnamed variable: ours, and xarray's
_ABSENT, _REPEATED = -1, -2  # in place of the position of a label
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def _identical(a: Array, b: Array) -> bool:
    return a is b or (a.shape == b.shape and bool(equal_values(a, b).all()))


def _compared_as_floats(a: Array, b: Array, period: float | None) -> bool:
    """Whether both are numbers that may differ by rounding, or by a period."""
    kinds = {a.dtype.kind, b.dtype.kind}
    return kinds <= set("fiu") and ("f" in kinds or period is not None)


def label_period(name: str, label: Coordinate) -> float | None:
    """A full turn, if the coordinate is a longitude."""
    if is_axis("longitude", name, label.attrs) or label.attrs.get("standard_name") == "grid_longitude":
        return 2 * np.pi if in_radians(label.attrs) else 360.0
    return None


def label_rounding(values: Array, period: float | None) -> float:
    """How far storage as float32 may have moved these coordinates."""
    return _ROUNDING * float(np.abs(values[np.isfinite(values)]).max(initial=period or 0))


def _agree(a: Array, b: Array, period: float | None) -> NDArray[np.bool_]:
    """Compare two arrays of labels, element by element."""
    if not _compared_as_floats(a, b, period):
        # A model file holds labels of rare types as text.
        return np.asarray(equal_values(a, b) | equal_values(*_as_texts(a, b)))
    gap = a.astype(np.float64) - b
    if period:
        gap = (gap + period / 2) % period - period / 2
    return np.asarray((pd.isna(a) & pd.isna(b)) | (np.abs(gap) <= label_rounding(a, period)))


def _lookup_nearest(wanted: Array, known: Array, period: float | None, wrap: bool) -> Positions:
    """Look up numbers to within their rounding, but never by more than a small part of a grid step."""
    share = 0.25 if np.float32 in (wanted.dtype, known.dtype) else 0.01
    wanted, known = wanted.astype(np.float64), known.astype(np.float64)
    steps = np.diff(np.unique(known[np.isfinite(known)]))
    tolerance = min(label_rounding(known, period), share * steps.min(initial=np.inf))
    if wrap and period:
        wanted, known = (wanted + tolerance) % period, (known + tolerance) % period
    if len(wanted) == len(known) and np.allclose(wanted, known, rtol=0, atol=tolerance, equal_nan=True):
        return np.arange(len(known))
    order = np.argsort(known)
    ranked = known[order]
    first = np.searchsorted(ranked, wanted - tolerance)
    count = np.searchsorted(ranked, wanted + tolerance, side="right") - first
    return np.where(count == 1, order[np.minimum(first, len(order) - 1)], np.where(count, _REPEATED, _ABSENT))


def _lookup_exact(wanted: Array, known: Array) -> Positions:
    """Look up labels of any type by equality."""
    index, keys = pd.Index(known, tupleize_cols=False), pd.Index(wanted, tupleize_cols=False)
    if index.equals(keys):
        return np.arange(len(known))
    firsts = np.flatnonzero(~index.duplicated())
    found = index[firsts].get_indexer(keys)
    repeated = index.duplicated(keep=False)[firsts]
    return np.asarray(np.where(found < 0, _ABSENT, np.where(repeated[found], _REPEATED, firsts[found])))


def _as_texts(*sides: Array) -> list[Array]:
    """Convert labels of different types to text, as release 0.1.0 stored even bytes that are not UTF-8."""
    if all(any(isinstance(value, bytes) for value in side.flat) for side in sides):
        return list(sides)
    texts = (
        [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in side.flat] for side in sides
    )
    return [np.array(text, object).reshape(side.shape) for text, side in zip(texts, sides, strict=True)]


def lookup(
    name: str, wanted: Coordinate, known: Coordinate, labels: tuple[Mapping[str, Coordinate], ...]
) -> Positions:
    """The position of each wanted label among the known ones, or `_ABSENT` or `_REPEATED`.

    `labels` are all the coordinates of the two sides, which hold the levels of a MultiIndex.
    """
    a, b = wanted.values, known.values
    if not len(b):
        return np.full(len(a), _ABSENT)
    if known.levels and set(wanted.levels) == set(known.levels):
        # Each level is looked up by itself, so that it has the same tolerance as a plain axis.
        codes: list[list[Array]] = [[], []]
        for level in known.levels:
            asked, held = (side[level] for side in labels)
            held_codes, distinct = pd.factorize(held.values, use_na_sentinel=False)
            codes[0].append(lookup(level, asked, Coordinate(held.dims, distinct, held.attrs), labels))
            codes[1].append(held_codes)
        return _lookup_exact(*(pd.MultiIndex.from_arrays(side).to_numpy() for side in codes))
    period = label_period(name, known) or label_period(name, wanted)
    if _compared_as_floats(a, b, period):
        found = _lookup_nearest(a, b, period, wrap=False)
        return _lookup_nearest(a, b, period, wrap=True) if period and (found == _ABSENT).any() else found
    found = _lookup_exact(a, b)
    if (found == _ABSENT).any() and {a.dtype.kind, b.dtype.kind} & set("OUST"):
        # A header read from a file is text, where the same columns of a DataFrame may be numbers.
        return _lookup_exact(*_as_texts(a, b))
    return found


def find_indexers(
    sizes: Mapping[str, int],
    labels: Mapping[str, Coordinate],
    known_sizes: Mapping[str, int],
    known_labels: Mapping[str, Coordinate],
    owner: str,
    remedy: str,
) -> dict[str, Positions]:
    """For each known dimension that the data has in another order, the position of each of its points.

    `owner` names the known side in messages, and `remedy` says what to do about a mismatch.
    """
    indexers = {}
    for dim, size in known_sizes.items():
        if dim not in labels or dim not in known_labels:
            if sizes[dim] != size:
                raise InputError(f"{dim!r} has length {sizes[dim]} in the data, {size} in {owner}: {remedy}")
        elif not _identical(labels[dim].values, known_labels[dim].values):
            found = lookup(dim, labels[dim], known_labels[dim], (labels, known_labels))
            if (found < 0).any():
                first = int(np.argmax(found < 0))
                fault = "not in" if found[first] == _ABSENT else "repeated in"
                raise InputError(
                    f"the data's {dim}={format_label(labels[dim].values[first])} is {fault} {owner} "
                    f"({np.count_nonzero(found < 0)} of {len(found)} values of {dim!r} differ): {remedy}"
                )
            if not np.array_equal(found, np.arange(size)):
                indexers[dim] = found
    _check_other_coordinates(labels, known_sizes, known_labels, indexers, owner, remedy)
    return indexers


def _check_other_coordinates(
    labels: Mapping[str, Coordinate],
    known_sizes: Mapping[str, int],
    known_labels: Mapping[str, Coordinate],
    indexers: Mapping[str, Positions],
    owner: str,
    remedy: str,
) -> None:
    """Once the dimensions are aligned, the other coordinates that identify points must agree too."""
    indexed = {dim for dim in known_sizes if dim in labels and dim in known_labels}
    for name, known in known_labels.items():
        label = labels.get(name)
        if label is None or name in known_sizes or not known.dims or set(label.dims) != set(known.dims):
            continue
        if not set(known.dims) <= known_sizes.keys():
            continue
        given = label.values.transpose([label.dims.index(dim) for dim in known.dims])
        held = known.take(indexers).values
        if _identical(given, held) or not _identifies(name, known, known_labels, indexed):
            continue
        if only_drifts(name, held, given):
            continue
        if not (same := _agree(given, held, label_period(name, known))).all():
            first = int(np.argmin(same))
            if given.ndim == 1 and all_distinct(held) and (lookup(name, label, known, ()) >= 0).all():
                dim = known.dims[0]
                remedy = (
                    f"to match by {name!r}, make it the index on both sides, with swap_dims({dim}={name!r})"
                )
            raise InputError(
                f"the coordinate {name!r} is {format_label(given.flat[first])} in the data where it is "
                f"{format_label(held.flat[first])} in {owner}: {remedy}"
            )


def _identifies(name: str, label: Coordinate, labels: Mapping[str, Coordinate], indexed: set[str]) -> bool:
    """Whether a coordinate identifies points. Positions and names do; others, if the index does not."""
    if is_position(name, label.attrs) or is_identifier(label.attrs):
        return True
    if len(label.dims) > 1:
        return False
    if label.dims[0] not in indexed:
        return True
    index = labels[label.dims[0]].values
    is_counter = index.dtype.kind in "iuf" and index[0] in (0, 1) and bool((np.diff(index) == 1).all())
    return (is_counter or label.values.dtype.kind in "OSUT") and all_distinct(label.values)


def check_fixed_coordinates(
    known: Mapping[str, Coordinate], given: Mapping[str, Coordinate], source: Source
) -> None:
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


def _check_metadata(
    ours: Grid, known: Mapping[str, Coordinate], theirs: Grid, given: Mapping[str, Coordinate]
) -> None:
    """Refuse a variable in other units, or in another map projection, than the model's."""
    if units := differing_units(ours.attrs, theirs.attrs):
        raise InputError(
            f"{theirs.name!r} has units {units[1]!r}, but the model was fitted in {units[0]!r}: "
            "convert the data and set its 'units' attribute"
        )
    old, new = known.get(ours.attrs.get("grid_mapping", "")), given.get(theirs.attrs.get("grid_mapping", ""))
    if old and new and (key := differing_parameter(old.attrs, new.attrs)):
        raise InputError(
            f"the grid mapping has {key}={format_label(new.attrs[key])} in the data, and "
            f"{format_label(old.attrs[key])} in the model: regrid the data to the model's projection"
        )


def identity(variables: Sequence[str], labels: Mapping[Any, Coordinate | xr.Variable]) -> dict[str, str]:
    """Describe what tells apart quantities on one grid: a single variable's name, and any scalar level."""
    descriptions = {
        str(name): f"{name}={float(label.values):.6g}"
        for name, label in labels.items()
        if not label.dims and is_level(name, label.attrs) and label.values.dtype.kind in "fiu"
    }
    if len(variables) == 1 and variables[0] not in _DEFAULT_NAMES:
        descriptions[""] = repr(variables[0])
    return descriptions


def check_identity(known: Mapping[str, str], given: Mapping[str, str], remedy: str) -> None:
    """Refuse data whose `identity` contradicts the model's."""
    for key, description in given.items():
        if known.get(key, description) != description:
            raise InputError(f"this is {description}, but the model was fitted on {known[key]}: {remedy}")


def match_grid(
    ours: Grid,
    known_labels: Mapping[str, Coordinate],
    theirs: Grid,
    labels: Mapping[str, Coordinate],
    *,
    table: bool,
) -> Positions | None:
    """For each feature of one variable of the data, the model's feature; None if they are in the same order.

    `table` says that the features are a table's columns, so that the name of their axis does not matter.
    """
    _check_metadata(ours, known_labels, theirs, labels)
    known, sizes = ours.sizes, theirs.sizes
    if table and len(known) == len(sizes) == 1 and ours.dims != theirs.dims:
        (dim,), (other,) = known, sizes
        sizes, labels = {dim: sizes[other]}, renamed(labels, {other: dim})
    for dim in known.keys() - sizes.keys():
        if known[dim] == 1:  # the data may have it as a scalar, or not at all
            sizes[dim] = 1
            if dim in labels:
                labels = {**labels, dim: Coordinate((dim,), labels[dim].values.reshape(1), labels[dim].attrs)}
    if sizes.keys() != known.keys():
        raise InputError(
            f"{theirs.name!r} has the feature dimensions {theirs.dims}, but the model has {ours.dims}: "
            "rename or select to match"
        )
    remedy = "give the features that the model was fitted on, regridding if need be"
    for dim, size in known.items():
        _check_axis(dim, size, known_labels, sizes[dim], labels, remedy)
    indexers = find_indexers(sizes, labels, known, known_labels, "the model", remedy)
    for dim, found in indexers.items():
        if (counts := np.bincount(found)).max() > 1:
            twice = format_label(known_labels[dim].values[counts.argmax()])
            raise InputError(f"the data has {dim}={twice} more than once: {remedy}")
    if not indexers and tuple(sizes) == ours.dims:
        return None
    return (
        Coordinate(ours.dims, np.arange(prod(ours.shape)).reshape(ours.shape))
        .take(indexers)
        .broadcast_flat(sizes)
    )


def _check_axis(
    dim: str,
    size: int,
    known: Mapping[str, Coordinate],
    given: int,
    labels: Mapping[str, Coordinate],
    remedy: str,
) -> None:
    """Refuse a dimension that has another length, or that has lost the coordinates that label it."""
    if given != size:
        example = ""
        if dim in known and dim in labels:
            # What is missing comes last and so is shown, since extra points can be cut away.
            for fault, sides in ("extra", (labels, known)), ("missing", (known, labels)):
                absent = sides[0][dim].values[lookup(dim, sides[0][dim], sides[1][dim], sides) == _ABSENT]
                if len(absent):
                    example = f" ({format_label(absent[0])} is {fault})"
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


def check_shapes(known: list[tuple[int, ...]], shapes: list[tuple[int, ...]]) -> None:
    """Compare the shapes of the model's and the data's variables, for when one side has no labels."""
    if shapes == known:
        return
    count, n_features = sum(map(prod, shapes)), sum(map(prod, known))
    if count != n_features:
        raise InputError(f"X has {count} features, but PCA is expecting {n_features} features as input")
    if [(count,)] not in (shapes, known):
        given, expected = (" and ".join(map(str, side)) for side in (shapes, known))
        raise InputError(f"each sample of X has shape {given}, but PCA is expecting {expected} or ({count},)")
