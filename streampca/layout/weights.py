"""Weights of features and of samples, as flat vectors in the order of the matrix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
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
from streampca.preprocess.preprocessor import DeferredVector
from streampca.readers.cf import is_axis, is_rotated_latitude, marked_as_axis
from streampca.readers.source import Field, Source
from streampca.typing import Array

Vector: TypeAlias = NDArray[np.float64]
# "coslat", "area", numbers by position or by label, or one of those for each variable.
Weights: TypeAlias = str | ArrayLike | xr.DataArray | pd.Series | Mapping[Any, Any] | None

_MEASURES = ("cell_area", "ocean_volume")
_ROTATED = "rotated_latitude_longitude"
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
        return cls(_as_reals(label.expand_dims(sizes), name), tuple(sizes.values()))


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


def _as_reals(values: Weights, option: str) -> Array:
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


def _aligned(
    given: xr.DataArray | pd.Series, sizes: Mapping[str, int], labels: Mapping[str, Coordinate], option: str
) -> _Weights:
    """Align labelled weights with a grid. They may lack dimensions, and may cover more than the data."""
    if isinstance(given, pd.Series):
        if len(sizes) != 1:
            raise InputError(f"a Series cannot give {option} along {tuple(sizes)}: pass a DataArray")
        (dim,) = sizes
        weights = Coordinate((dim,), _as_reals(given.to_numpy(), option))
        known = {dim: Coordinate((dim,), given.index.to_numpy())}
    else:
        given = given.squeeze([dim for dim, size in given.sizes.items() if size == 1 and dim not in sizes])
        if stray := [dim for dim in given.dims if dim not in sizes]:
            raise InputError(
                f"{option} has the dimension {stray[0]!r}, but may only vary along {tuple(sizes)}: "
                "select or rename it"
            )
        weights = Coordinate(tuple(map(str, given.dims)), _as_reals(given.values, option))
        known = labels_along(given.coords, weights.dims)
    known_sizes = dict(zip(weights.dims, weights.values.shape, strict=True))
    indexers = find_indexers(
        sizes, labels, known_sizes, known, option, "give a weight for every label of the data"
    )
    return _Weights.of(weights.take(indexers), sizes, option)


def _positional(given: Weights, sizes: Mapping[str, int], option: str) -> _Weights:
    """Broadcast unlabelled weights over a grid."""
    values, shape = _as_reals(given, option), tuple(sizes.values())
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


def _declared_measure(field: Field) -> str | None:
    declared = re.search(r"area:\s*(\S+)", str(field.attrs.get("cell_measures", "")))
    return declared[1] if declared else None


def _cell_measure(
    field: Field, sizes: Mapping[str, int], labels: Mapping[str, Coordinate]
) -> _Weights | None:
    """Each feature's cell area, if exactly one coordinate gives it."""
    names = [name for name, label in labels.items() if label.attrs.get("standard_name") == "cell_area"]
    if (declared := _declared_measure(field)) is not None and declared in labels:
        names = [declared]
    return _Weights.of(labels[names[0]], sizes, repr(names[0])) if len(names) == 1 else None


def _area(field: Field, sizes: Mapping[str, int], labels: Mapping[str, Coordinate]) -> _Weights:
    if (area := _cell_measure(field, sizes, labels)) is None:
        raise InputError(
            f"weights='area' needs the cell measure {_declared_measure(field) or 'cell_area'!r} of "
            f"{field.name!r}: add it as a coordinate with standard_name='cell_area', or use 'coslat'"
        )
    _check([area], "the cell areas")
    return area._replace(convert=np.sqrt)


def _refuse_measure(given: Weights, weights: _Weights, area: _Weights | None) -> None:
    """Refuse cell areas as weights. Weights multiply the anomalies, so the areas would count twice."""
    hint = ""
    if area is not None and not all(
        np.allclose(page, np.sqrt(np.abs(page)), atol=0, equal_nan=True) for page in _pages(area.values)
    ):
        is_measure = all(
            np.allclose(np.nan_to_num(ours), np.nan_to_num(theirs), rtol=1e-6, atol=0)
            for ours, theirs in _pages(weights.values, area.values)
        )
    else:
        is_measure = isinstance(given, xr.DataArray) and given.attrs.get("standard_name") in _MEASURES
        hint = " with .drop_attrs()"
    if is_measure:
        raise InputError(
            f"weights is a cell measure, and would count twice: use weights='area', or its square root{hint}"
        )


def _field_weights(spec: Weights, field: Field, source: Source) -> _Weights:
    sizes = source.feature_sizes(field)
    labels = {} if source.labels is None else feature_labels(source.labels, sizes, source.sample_dims)
    if isinstance(spec, str):
        if spec not in ("coslat", "area"):
            raise InputError(f"weights={spec!r} is unknown: use 'coslat', 'area' or an array")
        return _coslat(field, source, labels) if spec == "coslat" else _area(field, sizes, labels)
    if source.labels is not None and isinstance(spec, xr.DataArray | pd.Series):
        weights = _aligned(spec, sizes, labels, "weights")
    else:
        weights = _positional(1.0 if spec is None else spec, sizes, "weights")
    _refuse_measure(spec, weights, _cell_measure(field, sizes, labels))
    return weights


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
    elif len(source.fields) > 1 and not isinstance(spec, str | xr.DataArray | pd.Series):
        values = _as_reals(spec, "weights")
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
    _check(parts := _feature_parts(spec, source), "weights")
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
        weights = _aligned(spec, sizes, labels_along(source.labels, sizes), "sample_weight")
    else:
        weights = _positional(spec, sizes, "sample_weight")
    if any(np.isnan(page).any() for page in _pages(weights.values)):
        raise InputError("sample_weight has missing values: use 0 for a sample that should not count")
    _check([weights], "sample_weight")
    if weights.values.shape == weights.shape and weights.values.dtype == np.float64:
        return weights.values.ravel()
    return _joined([weights])
