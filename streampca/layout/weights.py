"""Weights of features and of samples, as flat vectors in the order of the matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any, TypeAlias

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
from streampca.readers.cf import is_axis, is_rotated_latitude, marked_as_axis
from streampca.readers.source import Field, Source

Vector: TypeAlias = NDArray[np.float64]
# "coslat", "area", numbers by position or by label, or one of those for each variable.
Weights: TypeAlias = str | ArrayLike | xr.DataArray | pd.Series | Mapping[Any, Any] | None

_MEASURES = ("cell_area", "ocean_volume")
_ROTATED = "rotated_latitude_longitude"


def _as_floats(values: Weights, option: str) -> Vector:
    """Convert to a new float64 array, with NaN where values are masked."""
    try:
        array: np.ma.MaskedArray = np.ma.asarray(values)
        if array.dtype.kind in "biufO":
            return np.array(np.ma.filled(array.astype(np.float64), np.nan))
    except (TypeError, ValueError):
        pass
    raise InputError(f"{option} must be real numbers, but this {type(values).__name__} holds something else")


def _aligned(
    given: xr.DataArray | pd.Series, sizes: Mapping[str, int], labels: Mapping[str, Coordinate], option: str
) -> Vector:
    """Align labelled weights with a grid. They may lack dimensions, and may cover more than the data."""
    if isinstance(given, pd.Series):
        if len(sizes) != 1:
            raise InputError(f"a Series cannot give {option} along {tuple(sizes)}: pass a DataArray")
        (dim,) = sizes
        weights = Coordinate((dim,), _as_floats(given.to_numpy(), option))
        known = {dim: Coordinate((dim,), given.index.to_numpy())}
    else:
        given = given.squeeze([dim for dim, size in given.sizes.items() if size == 1 and dim not in sizes])
        if stray := [dim for dim in given.dims if dim not in sizes]:
            raise InputError(
                f"{option} has the dimension {stray[0]!r}, but may only vary along {tuple(sizes)}: "
                "select or rename it"
            )
        weights = Coordinate(tuple(map(str, given.dims)), _as_floats(given.values, option))
        known = labels_along(given.coords, weights.dims)
    known_sizes = dict(zip(weights.dims, weights.values.shape, strict=True))
    indexers = find_indexers(
        sizes, labels, known_sizes, known, option, "give a weight for every label of the data"
    )
    return weights.take(indexers).broadcast_flat(sizes)


def _positional(given: Weights, sizes: Mapping[str, int], option: str) -> Vector:
    """Broadcast unlabelled weights over a grid."""
    values, shape = _as_floats(given, option), tuple(sizes.values())
    if values.shape == (prod(shape),):
        return values
    # Fewer axes are refused: on a square grid NumPy would lay weights for latitude along longitude.
    if values.ndim and not (
        values.ndim == len(shape) and all(n in (1, size) for n, size in zip(values.shape, shape, strict=True))
    ):
        raise InputError(
            f"{option} has shape {values.shape}, but the data needs {shape}: "
            "give every axis, with length 1 where the weights do not vary"
        )
    return np.broadcast_to(values, shape).flatten()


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


def _coslat(field: Field, source: Source, labels: Mapping[str, Coordinate]) -> Vector:
    """The square root of the cosine of each feature's latitude."""
    sizes = source.feature_sizes(field)
    if not (found := _latitudes(field, sizes, labels)):
        raise _no_latitude_error(field, source)
    declared = str(field.attrs.get("coordinates", "")).split()
    ranks = {name: (name in sizes, name in declared, len(label.dims)) for name, label in found.items()}
    name, *others = (name for name, rank in ranks.items() if rank == max(ranks.values()))
    latitude = _as_floats(found[name].broadcast_flat(sizes), repr(name))
    for other in others:
        if not np.array_equal(found[other].broadcast_flat(sizes), latitude, equal_nan=True):
            raise InputError(
                f"both {name!r} and {other!r} could be the latitude of {field.name!r}: drop the wrong one"
            )
    degrees = np.rad2deg(latitude) if in_radians(found[name].attrs) else latitude
    if (beyond := np.abs(degrees) > 90.001).any():
        raise InputError(
            f"{name!r} reaches {format_label(degrees[beyond][0])}, which is no latitude: "
            "correct it, or pass an array of weights"
        )
    return np.asarray(np.sqrt(np.cos(np.deg2rad(degrees.clip(-90, 90)))))


def _declared_measure(field: Field) -> str | None:
    declared = re.search(r"area:\s*(\S+)", str(field.attrs.get("cell_measures", "")))
    return declared[1] if declared else None


def _cell_measure(field: Field, sizes: Mapping[str, int], labels: Mapping[str, Coordinate]) -> Vector | None:
    """Each feature's cell area, if exactly one coordinate gives it."""
    names = [name for name, label in labels.items() if label.attrs.get("standard_name") == "cell_area"]
    if (declared := _declared_measure(field)) is not None and declared in labels:
        names = [declared]
    return _as_floats(labels[names[0]].broadcast_flat(sizes), repr(names[0])) if len(names) == 1 else None


def _area(field: Field, sizes: Mapping[str, int], labels: Mapping[str, Coordinate]) -> Vector:
    if (area := _cell_measure(field, sizes, labels)) is None:
        raise InputError(
            f"weights='area' needs the cell measure {_declared_measure(field) or 'cell_area'!r} of "
            f"{field.name!r}: add it as a coordinate with standard_name='cell_area', or use 'coslat'"
        )
    return np.sqrt(_checked(area, "the cell areas"))


def _refuse_measure(given: Weights, weights: Vector, area: Vector | None) -> None:
    """Refuse cell areas as weights. Weights multiply the anomalies, so the areas would count twice."""
    hint = ""
    if area is not None and not np.allclose(area, np.sqrt(np.abs(area)), atol=0, equal_nan=True):
        is_measure = np.allclose(np.nan_to_num(weights), np.nan_to_num(area), rtol=1e-6, atol=0)
    else:
        is_measure = isinstance(given, xr.DataArray) and given.attrs.get("standard_name") in _MEASURES
        hint = " with .drop_attrs()"
    if is_measure:
        raise InputError(
            f"weights is a cell measure, and would count twice: use weights='area', or its square root{hint}"
        )


def _field_weights(spec: Weights, field: Field, source: Source) -> Vector:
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


def _checked(weights: Vector, option: str) -> Vector:
    if (faulty := (weights < 0) | np.isinf(weights)).any():
        raise InputError(
            f"{option} must be finite and not negative, but one is {format_label(weights[faulty][0])}"
        )
    if not (weights > 0).any():
        raise InputError(f"{option} must have at least one value above zero, but all are zero or missing")
    return weights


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


def feature_weights(spec: Weights, source: Source) -> Vector | None:
    """The multiplier of each column. It is NaN where the weights or their coordinates are missing."""
    if spec is None:
        return None
    if isinstance(spec, Mapping):
        specs = _per_variable(spec, source)
    elif len(source.fields) > 1 and not isinstance(spec, str | xr.DataArray | pd.Series):
        values = _as_floats(spec, "weights")
        if values.shape == (source.n_features,):
            return _checked(values, "weights")
        specs = [values] * len(source.fields)
    else:
        specs = [spec] * len(source.fields)
    parts = [_field_weights(given, field, source) for given, field in zip(specs, source.fields, strict=True)]
    return _checked(np.concatenate(parts), "weights")


def sample_weights(spec: Weights, source: Source) -> Vector | None:
    """The weight of each row."""
    if spec is None:
        return None
    sizes = sample_sizes(source)
    if source.labels is not None and isinstance(spec, xr.DataArray | pd.Series):
        weights = _aligned(spec, sizes, labels_along(source.labels, sizes), "sample_weight")
    else:
        weights = _positional(spec, sizes, "sample_weight")
    if np.isnan(weights).any():
        raise InputError("sample_weight has missing values: use 0 for a sample that should not count")
    return _checked(weights, "sample_weight")
