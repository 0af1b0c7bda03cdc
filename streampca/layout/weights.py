"""Weights of features and of samples, as flat vectors in the order of the matrix."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import permutations
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from streampca.errors import InputError
from streampca.layout.align import find_indexers
from streampca.layout.labels import (
    Coordinate,
    feature_labels,
    format_label,
    in_radians,
    labels_along,
    sample_sizes,
)
from streampca.layout.measures import WeightsFile, find_weights, measure_factors, own_measure
from streampca.preprocess.preprocessor import DeferredVector
from streampca.readers.cf import is_axis, is_position, is_rotated_latitude, marked_as_axis, measure_kind
from streampca.readers.measures import UNNAMED_AXES
from streampca.readers.source import Field, Source
from streampca.typing import Array

Vector: TypeAlias = NDArray[np.float64]
# A name, a file, numbers by position or by label, or one of those for each variable.
Weights: TypeAlias = (
    str | os.PathLike[str] | WeightsFile | ArrayLike | xr.DataArray | pd.Series | Mapping[Any, Any] | None
)
Cut: TypeAlias = Mapping[str, tuple[int, Array]]  # as in `Source.cut`

_ROTATED = "rotated_latitude_longitude"
_EVERY_LABEL = "give a weight for every label of the data"
_PAGE = 1 << 16  # weights that are worked on at a time


class _Weights(NamedTuple):
    """The weights ``convert(values)`` at every point of a grid. Nothing of its size exists until `_joined`.

    `values` broadcasts to `shape`, and may be the caller's own array.
    """

    values: Array
    shape: tuple[int, ...]
    convert: Callable[[Vector], Vector] = np.asarray

    @classmethod
    def of(cls, label: Coordinate, sizes: Mapping[str, int], name: str) -> _Weights:
        return cls(as_reals(label.expand_dims(sizes), name), tuple(sizes.values()))


def _pages(*arrays: Array) -> Iterator[Any]:
    """Yield a few of the values at a time, in C order and float64. Several arrays are broadcast together."""
    return np.nditer(
        arrays,
        ["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[np.float64] * len(arrays),
        order="C",
        casting="same_kind",
        buffersize=_PAGE,
    )


def _joined(parts: Sequence[_Weights]) -> Vector:
    """Make the flat vector of these weights, one grid after the other."""
    result, stop = np.empty(sum(prod(part.shape) for part in parts)), 0
    for part in parts:
        for page in _pages(np.broadcast_to(part.values, part.shape)):
            result[stop : (stop := stop + len(page))] = part.convert(page)
    return result


def as_reals(values: Weights, option: str) -> Array:
    """Convert to an array of real numbers, with NaN where values are masked. One that is so is not copied."""
    try:
        array: np.ma.MaskedArray = np.ma.masked_array(values)
        if array.dtype.kind in "biuf" and not np.ma.is_masked(array):
            return np.asarray(array)
        if array.dtype.kind in "biufO":
            return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    except (TypeError, ValueError):
        pass
    raise InputError(f"{option} must be real numbers, but this {type(values).__name__} holds something else")


def _window(given: xr.DataArray, labels: Mapping[str, Coordinate], dims: Sequence[str]) -> dict[str, Array]:
    """Where the data's cells lie along these dimensions of a larger grid, by latitude and longitude."""
    names = [
        name
        for name, label in labels.items()
        if is_position(name, label.attrs)
        and name in given.coords
        and set(label.dims) == set(given[name].dims)
    ]
    names = [name for name in names if set(labels[name].dims) == set(labels[names[-1]].dims) >= set(dims)]
    if len(names) != 2:
        return {}
    axes, shape = labels[names[0]].dims, labels[names[0]].values.shape
    sizes = dict(zip(axes, shape, strict=True))
    wanted = [labels[name].broadcast_flat(sizes) for name in names]
    known = [given[name].transpose(*axes).values.ravel() for name in names]
    ours, theirs = (
        pd.Index(np.float32(first) + 1j * np.float32(second)) for first, second in (wanted, known)
    )
    firsts = np.flatnonzero(~theirs.duplicated())
    if (found := theirs[firsts].get_indexer(ours)).min() < 0:
        return {}
    places = np.unravel_index(firsts[found].reshape(shape), [given.sizes[dim] for dim in axes])
    # `find_indexers` then checks every cell, so one line of them along each axis is enough here.
    lines = (np.moveaxis(place, axis, 0).reshape(shape[axis], -1) for axis, place in enumerate(places))
    return {dim: line[:, line.shape[1] // 2] for dim, line in zip(axes, lines, strict=True) if dim in dims}


def _cut_like_data(
    given: xr.DataArray, sizes: Mapping[str, int], labels: Mapping[str, Coordinate], cut: Cut
) -> xr.DataArray:
    """Cut weights along the dimensions that no index aligns, and take the level that the data is at."""
    unindexed = [dim for dim in map(str, given.dims) if dim not in labels or dim not in given.coords]
    given = given.isel({dim: cut[dim][1] for dim in unindexed if cut.get(dim, (0,))[0] == given.sizes[dim]})
    if larger := [dim for dim in unindexed if given.sizes[dim] > sizes.get(dim, np.inf)]:
        given = given.isel(_window(given, labels, larger))
    for dim in (given.sizes.keys() & labels.keys()) - {*sizes, *unindexed}:
        name, size = str(dim), given.sizes[dim]
        if size > 1 and not labels[name].dims:
            level = {name: Coordinate((name,), labels[name].values.reshape(1), labels[name].attrs)}
            known = {name: Coordinate.of(given[name].variable)}
            given = given.isel(find_indexers({name: 1}, level, {name: size}, known, "weights", _EVERY_LABEL))
    return given


def _aligned(
    given: xr.DataArray | pd.Series,
    sizes: Mapping[str, int],
    labels: Mapping[str, Coordinate],
    option: str,
    cut: Cut,
) -> _Weights:
    """Align labelled weights with a grid. They may lack dimensions, and may cover more than the data."""
    if isinstance(given, pd.Series):
        if len(sizes) != 1:
            raise InputError(f"a Series cannot give {option} along {tuple(sizes)}: pass a DataArray")
        (dim,) = sizes
        weights = Coordinate((dim,), as_reals(given.to_numpy(), option))
        known = {dim: Coordinate((dim,), given.index.to_numpy())}
    else:
        given = _cut_like_data(given, sizes, labels, cut)
        given = given.squeeze([dim for dim, size in given.sizes.items() if size == 1 and dim not in sizes])
        if stray := [dim for dim in given.dims if dim not in sizes]:
            raise InputError(
                f"{option} has the dimension {stray[0]!r}, but may only vary along {tuple(sizes)}: "
                "select or rename it"
            )
        weights = Coordinate(tuple(map(str, given.dims)), as_reals(given.values, option))
        known = labels_along(given.coords, weights.dims)
    known_sizes = dict(zip(weights.dims, weights.values.shape, strict=True))
    indexers = find_indexers(sizes, labels, known_sizes, known, option, _EVERY_LABEL)
    return _Weights.of(weights.take(indexers), sizes, option)


def _cut_by_position(values: Array, sizes: Mapping[str, int], source: Source) -> Array:
    """Cut a bare array that has the shape of the data before `sel`. Any other is returned as it is."""
    cut, kept = source.cut, list(sizes)
    dropped = [dim for dim in cut if not any(dim in field.dims for field in source.fields)]
    before = dict(sizes) | {dim: cut[dim][0] for dim in cut if dim in sizes or dim in dropped}
    if values.shape == (prod(before.values()),) and not dropped:
        values = values.reshape(tuple(before.values()))
    # Where a single level was taken, its axis is known by its length.
    orders = [
        order
        for order in permutations(kept + dropped if dropped and values.ndim == len(before) else ())
        if [dim for dim in order if dim in sizes] == kept
        and all(n in (1, before[dim]) for n, dim in zip(values.shape, order, strict=False))
    ]
    dims = orders[0] if dropped and len(orders) == 1 else kept
    if values.ndim != len(dims):
        return values
    taken = {
        dim: np.ravel(cut[dim][1])
        for dim, n in zip(dims, values.shape, strict=True)
        if dim in cut and n == cut[dim][0]
    }
    values = Coordinate(tuple(dims), values).take(taken).values
    return values.squeeze(tuple(axis for axis, dim in enumerate(dims) if dim in dropped))


def _positional(given: Weights, sizes: Mapping[str, int], option: str) -> _Weights:
    """Broadcast unlabelled weights over a grid."""
    values, shape = as_reals(given, option), tuple(sizes.values())
    if values.shape == (prod(shape),):
        return _Weights(values.reshape(shape), shape)
    # Fewer axes are refused: on a square grid NumPy would lay weights for latitude along longitude.
    if values.ndim and not (
        values.ndim == len(shape) and all(n in (1, size) for n, size in zip(values.shape, shape, strict=True))
    ):
        raise InputError(
            f"{option} has shape {values.shape}, but the data needs {shape}: "
            "give every axis, with length 1 where the weights do not vary"
        )
    return _Weights(values, shape)


def _latitudes(
    field: Field, sizes: Mapping[str, int], labels: Mapping[str, Coordinate]
) -> dict[str, Coordinate]:
    """The coordinates that may be the latitude whose cosine is proportional to a cell's area."""
    mapped = any(label.attrs.get("grid_mapping_name") == _ROTATED for label in labels.values())
    rotated = {
        name: label
        for name, label in labels.items()
        if is_rotated_latitude(name, label.attrs)
        or (mapped and name in sizes and label.attrs.get("axis") == "Y")
    }
    found = {name: label for name, label in labels.items() if is_axis("latitude", name, label.attrs)}
    if mapped and not rotated and all(len(label.dims) > 1 for label in found.values()):
        raise InputError(
            f"{field.name!r} is on a rotated-pole grid, where weights='coslat' needs the rotated latitude: "
            "add that coordinate with standard_name='grid_latitude', or use 'area'"
        )
    marked = {name: label for name, label in found.items() if marked_as_axis("latitude", label.attrs)}
    # The scalar latitude of a reference point says nothing of the cells.
    return rotated or (marked if any(label.dims for label in marked.values()) else found)


def _no_latitude_error(field: Field, source: Source) -> InputError:
    """The error for weights='coslat' without a latitude, with the likeliest cause."""
    start = f"weights='coslat' needs a latitude among the features of {field.name!r}"
    if source.labels is None:
        return InputError(f"{start}, but a bare array has none: pass a DataArray, or an array of weights")
    for name, label in source.labels.variables.items():
        along = [dim for dim in label.dims if dim in source.sample_dims]
        if is_axis("latitude", name, label.attrs) and along and len(along) == label.ndim:
            return InputError(
                f"{start}, but {name!r} labels its samples, along {along[0]!r}: choose another dim=, or give "
                "the cosines as sample_weight"
            )
        if is_axis("latitude", name, label.attrs) and along:
            return InputError(
                f"{start}, but {name!r} varies along {along[0]!r}: fix it at one step, as with "
                f"data.assign_coords({name}=data[{name!r}].isel({along[0]}=0, drop=True)), or pass an array "
                "of weights"
            )
        if is_axis("latitude", name, {}) and not is_axis("latitude", name, label.attrs):
            said = {key: label.attrs[key] for key in ("standard_name", "units") if key in label.attrs}
            return InputError(
                f"{start}, but the attributes of {name!r}, {said}, say that it is none: correct them, or "
                "pass an array of weights"
            )
    if bare := [dim for dim in field.dims if is_axis("latitude", dim, {}) and dim not in source.labels]:
        return InputError(f"{start}, but the dimension {bare[0]!r} has no values: assign its coordinate")
    return InputError(
        f"{start}: add a coordinate named 'lat' or with units='degrees_north', or pass an array of weights"
    )


def _root_cosine(to_degrees: Callable[[Vector], Vector], latitude: Vector) -> Vector:
    return np.asarray(np.sqrt(np.cos(np.deg2rad(to_degrees(latitude).clip(-90, 90)))))


def _coslat(field: Field, source: Source, labels: Mapping[str, Coordinate]) -> _Weights:
    """The square root of the cosine of each feature's latitude."""
    sizes = source.feature_sizes(field)
    if (grid := str(field.attrs.get("GRIB_gridType"))).startswith(("reduced_", "rotated_")):
        raise InputError(
            f"{field.name!r} is on a {grid} grid, whose cells' areas do not go with the cosine of latitude: "
            "give a file of the areas as weights=, or leave the weights out, as the areas are nearly equal"
        )
    if not (found := _latitudes(field, sizes, labels)):
        raise _no_latitude_error(field, source)
    declared = str(field.attrs.get("coordinates", "")).split()
    ranks = {name: (name in sizes, name in declared, len(label.dims)) for name, label in found.items()}
    name, *others = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    latitude = _Weights.of(found[name], sizes, repr(name))
    for other in others:
        pairs = _pages(_Weights.of(found[other], sizes, repr(other)).values, latitude.values)
        if not all(np.array_equal(theirs, ours, equal_nan=True) for theirs, ours in pairs):
            raise InputError(
                f"both {name!r} and {other!r} could be the latitude of {field.name!r}: drop the wrong one"
            )
    to_degrees: Callable[[Vector], Vector] = np.rad2deg if in_radians(found[name].attrs) else np.asarray
    for degrees in map(to_degrees, _pages(latitude.values)):
        if (beyond := np.abs(degrees) > 90.001).any():
            raise InputError(
                f"{name!r} reaches {format_label(degrees[beyond][0])}, which is no latitude: "
                "correct it, or pass an array of weights"
            )
    return latitude._replace(convert=partial(_root_cosine, to_degrees))


def _root(measure: _Weights, what: str) -> _Weights:
    _check([measure], what)
    return measure._replace(convert=np.sqrt)


def _measure(kind: str, field: Field, source: Source) -> _Weights:
    """The square root of each cell's area or volume."""
    sizes, what = source.feature_sizes(field), f"the cell {kind}s"
    measure, *others = (_Weights.of(label, sizes, what) for label in measure_factors(kind, field, source))
    for other in others:
        measure = measure._replace(values=np.multiply(measure.values, other.values, dtype=np.float64))
    return _root(measure, what)


def _equal(ours: _Weights, theirs: _Weights) -> bool:
    return all(
        np.allclose(np.nan_to_num(first), np.nan_to_num(second), rtol=1e-6, atol=0)
        for first, second in _pages(ours.values, theirs.values)
    )


def _known_measures(field: Field, source: Source) -> dict[str, _Weights]:
    """The data's own area and volume, unless they cannot be told from their square roots."""
    known, sizes = {}, source.feature_sizes(field)
    for kind in ("area", "volume"):
        if (label := own_measure(kind, field, source)) is not None:
            measure = _Weights.of(label, sizes, f"the cell {kind}s")
            pages = _pages(measure.values)
            if not all(np.allclose(page, np.sqrt(np.abs(page)), atol=0, equal_nan=True) for page in pages):
                known[kind] = measure
    return known


def _refuse_measure(given: Weights, weights: _Weights, known: Mapping[str, _Weights]) -> None:
    """Refuse cell areas or volumes as weights. Weights multiply the anomalies, so they would count twice."""
    for kind, measure in known.items():
        if _equal(weights, measure):
            raise InputError(
                f"weights is the cell {kind}, and would count twice: use weights={kind!r}, or its square root"
            )
    marked = measure_kind(given.name, given.attrs) if isinstance(given, xr.DataArray) else None
    if marked in ("area", "volume") and marked not in known:
        raise InputError(
            f"weights is marked as a cell {marked}, which would count twice: give its square root with "
            f".drop_attrs(), or add it to the data as a coordinate and use weights={marked!r}"
        )


def _field_weights(spec: Weights, field: Field, source: Source) -> _Weights:
    sizes, file = source.feature_sizes(field), None
    labels = {} if source.labels is None else feature_labels(source.labels, sizes, source.sample_dims)
    if isinstance(spec, str):
        return _coslat(field, source, labels) if spec == "coslat" else _measure(spec, field, source)
    if isinstance(spec, WeightsFile):
        file, (spec, is_measure) = spec.file, spec.load(field)
        spec = spec.values if spec.encoding.get(UNNAMED_AXES) else spec
    option = "weights" if file is None else f"the weights' file {file.name}"
    if source.labels is not None and isinstance(spec, xr.DataArray | pd.Series):
        weights = _aligned(spec, sizes, labels, option, source.cut)
    else:
        values = as_reals(1.0 if spec is None else spec, option)
        weights = _positional(
            _cut_by_position(values, sizes, source) if source.cut else values, sizes, option
        )
    known = _known_measures(field, source)
    if file is None:
        _refuse_measure(spec, weights, known)
        return weights
    # The data's own measures outrank the file's attributes, which a square root keeps.
    for measure in known.values():
        if _equal(weights, measure._replace(values=np.sqrt(np.abs(measure.values)))):
            return weights
        is_measure |= _equal(weights, measure)
    return _root(weights, f"the cell measures in {file.name}") if is_measure else weights


def _check(parts: Sequence[_Weights], option: str) -> None:
    positive = False
    for part in parts:
        for weights in map(part.convert, _pages(part.values)):
            if (faulty := (weights < 0) | np.isinf(weights)).any():
                raise InputError(
                    f"{option} must be finite and not negative, but one is {format_label(weights[faulty][0])}"
                )
            positive = positive or bool((weights > 0).any())
    if not positive:
        raise InputError(f"{option} must have at least one value above zero, but all are zero or missing")


def _per_variable(spec: Mapping[Any, Any], source: Source) -> list[Weights]:
    """Pick each variable's weights out of a mapping or a Dataset."""
    names = [field.name for field in source.fields]
    if len(names) == 1 and names[0] not in spec:
        if isinstance(spec, xr.Dataset) and len(spec) == 1:
            return list(spec.values())
        if len(source.feature_sizes(source.fields[0])) == 1 and not isinstance(spec, xr.Dataset):
            return [pd.Series(spec)]  # the keys are a table's columns
    if absent := [name for name in names if name not in spec]:
        raise InputError(f"weights has no entry for {absent[0]!r}: give one for each of {names}")
    return [spec[name] for name in names]


def _feature_parts(spec: Weights, source: Source) -> list[_Weights]:
    if isinstance(spec, Mapping):
        specs = _per_variable(spec, source)
    elif len(source.fields) > 1 and not isinstance(spec, str | WeightsFile | xr.DataArray | pd.Series):
        values = as_reals(spec, "weights")
        if values.shape == (source.n_features,):
            return [_Weights(values, values.shape)]
        specs = [values] * len(source.fields)
    else:
        specs = [spec] * len(source.fields)
    return [_field_weights(given, field, source) for given, field in zip(specs, source.fields, strict=True)]


def deferred_weights(spec: Weights, source: Source) -> Vector | DeferredVector | None:
    """Check the `feature_weights` now, and build them once they are used, unless they are few."""
    if spec is None:
        return None
    _check(parts := _feature_parts(find_weights(spec), source), "weights")
    return _joined(parts) if source.n_features <= _PAGE else DeferredVector(partial(_joined, parts))


def feature_weights(spec: Weights, source: Source) -> Vector | None:
    """The multiplier of each column. It is NaN where the weights or their coordinates are missing."""
    weights = deferred_weights(spec, source)
    return None if weights is None else np.asarray(weights)


def sample_weights(spec: Weights, source: Source) -> Vector | None:
    """The weight of each row. This may be a view of the caller's array."""
    if spec is None:
        return None
    sizes = sample_sizes(source)
    if source.labels is not None and isinstance(spec, xr.DataArray | pd.Series):
        weights = _aligned(spec, sizes, labels_along(source.labels, sizes), "sample_weight", {})
    else:
        weights = _positional(spec, sizes, "sample_weight")
    if any(np.isnan(page).any() for page in _pages(weights.values)):
        raise InputError("sample_weight has missing values: use 0 for a sample that should not count")
    _check([weights], "sample_weight")
    if weights.values.shape == weights.shape and weights.values.dtype == np.float64:
        return weights.values.ravel()
    return _joined([weights])
