"""The areas and volumes of cells, from the data's labels or from a file of weights."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath
from typing import Any, TypeGuard

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout.labels import Coordinate
from streampca.locations import is_url, local_path, redact
from streampca.readers import cf
from streampca.readers.filesystem import File, locate
from streampca.readers.measures import data_names, load_fixed
from streampca.readers.source import Field, Source, format_names
from streampca.typing import StorageOptions

NAMED_WEIGHTS = ("coslat", "area", "volume")


def declared_measure(field: Field, kind: str) -> str | None:
    """The name that a field's `cell_measures` gives its "area" or "volume"."""
    words = str(field.attrs.get("cell_measures", "")).replace(":", ": ").split()
    return dict(pairwise(words)).get(f"{kind}:")


def _fixed(label: xr.Variable, source: Source) -> xr.Variable | None:
    """A label without the sample dimensions, if it is only repeated along them, as xarray's concat does."""
    steps = [dim for dim in label.dims if dim in source.sample_dims]
    if not steps or not label.size:
        return None if steps else label
    first = label.isel(dict.fromkeys(steps, 0)).compute()
    return first if xr.DataArray(label).broadcast_equals(xr.DataArray(first)) else None


def _candidates(kind: str, field: Field, source: Source) -> dict[str, xr.Variable]:
    """The labels that may be a field's measure of this kind."""
    labels: Mapping[Any, xr.Variable] = {} if source.labels is None else source.labels.variables
    labels = {name: label for name, label in labels.items() if set(label.dims) <= set(field.dims)}
    if (declared := declared_measure(field, kind)) in labels:
        return {str(declared): labels[declared]}
    return {name: label for name, label in labels.items() if cf.measure_kind(name, label.attrs) == kind}


def own_measure(kind: str, field: Field, source: Source) -> Coordinate | None:
    """A field's "area", "volume" or "thickness", if exactly one label gives it, for all the samples."""
    found = list(_candidates(kind, field, source).values())
    fixed = _fixed(found[0], source) if len(found) == 1 else None
    return None if fixed is None else Coordinate.of(fixed)


def _measure(kind: str, field: Field, source: Source) -> Coordinate | None:
    """The same, but it raises if the data has such a measure that cannot serve."""
    if (measure := own_measure(kind, field, source)) is not None:
        return measure
    if len(names := list(_candidates(kind, field, source))) > 1:
        raise InputError(
            f"each of {format_names(names)} could be the cell {kind} of {field.name!r}: keep one"
        )
    if names:
        raise InputError(
            f"the cell {kind} {names[0]!r} changes along {source.sample_dims}, but a feature has one weight: "
            "put its mean over them in its place, with keep_attrs=True"
        )
    return None


def _thickness_from_bounds(field: Field, source: Source) -> Coordinate | None:
    labels: Mapping[Any, xr.Variable] = {} if source.labels is None else source.labels.variables
    found = []
    for name, level in labels.items():
        if cf.is_level(name, level.attrs) and set(level.dims) <= source.feature_sizes(field).keys():
            for key in labels.keys() & cf.links(level, ("bounds",)):
                if (ends := _fixed(labels[key], source)) is not None and ends.size == 2 * level.size:
                    values = ends.transpose(*level.dims, ...).values.astype(np.float64)
                    found.append(Coordinate(tuple(map(str, level.dims)), np.abs(np.diff(values))[..., 0]))
    found = [thickness for thickness in found if thickness.dims] or found
    return found[0] if len(found) == 1 else None


def _lacking(kind: str, field: Field, otherwise: str) -> InputError:
    start = f"weights={kind!r} needs the cell measure"
    if declared := declared_measure(field, kind):
        return InputError(
            f"{start} {declared!r} of {field.name!r}, which the data lacks: give the path of the file that "
            f"holds it (in CMIP, {declared}_*.nc) as weights=, or list it among the inputs; {otherwise}"
        )
    standard = "cell_area" if kind == "area" else "ocean_volume"
    return InputError(
        f"{start} of {field.name!r}: give the path of a file of cell {kind}s as weights=, or add them as a "
        f"coordinate with standard_name={standard!r}; {otherwise}"
    )


def measure_factors(kind: str, field: Field, source: Source) -> list[Coordinate]:
    """The labels whose product is each cell's "area" or "volume"."""
    if (measure := _measure(kind, field, source)) is not None:
        return [measure]
    if kind == "area":
        raise _lacking(kind, field, "or, on a regular grid of latitude and longitude, use 'coslat'")
    area = _measure("area", field, source)
    thickness = _measure("thickness", field, source) or _thickness_from_bounds(field, source)
    if area and thickness:
        return [area, thickness]
    areas = f"the cell areas (the file of {declared_measure(field, 'area') or 'them'} among the inputs)"
    layers = (
        "the layers' thickness (bounds of the levels, which a Dataset keeps and a DataArray loses, or a "
        "coordinate with standard_name='cell_thickness')"
    )
    absent = [text for text, found in ((areas, area), (layers, thickness)) if not found]
    raise _lacking(kind, field, f"or supply {' and '.join(absent)}")


def is_named(weights: object) -> bool:
    """Whether the option `weights` is None or a name. A model keeps any other as its multipliers."""
    return weights is None or (isinstance(weights, str) and weights in NAMED_WEIGHTS)


def names_file(weights: object) -> TypeGuard[str | os.PathLike[str]]:
    """Whether the option `weights` is a path or a URL."""
    return isinstance(weights, str | os.PathLike) and not is_named(weights)


@dataclass(frozen=True)
class WeightsFile:
    """A file of multipliers or of a cell measure, found but not yet read."""

    file: File

    def load(self, field: Field) -> tuple[xr.DataArray, bool]:
        """The variable that weights a field, and whether it is a cell measure."""
        file, declared = self.file, [declared_measure(field, kind) for kind in ("area", "volume")]
        names, measures = data_names(file)
        if len(names) != 1:
            names = [name for name in measures if name in declared] or measures or names
        if len(names) != 1:
            raise InputError(
                f"{file.name} must hold one variable of weights, but has {format_names(names)}: save the "
                "right one alone, as with xarray.open_dataset(path)[name].to_netcdf(other)"
            )
        (name,) = names
        if (values := load_fixed(file, name)) is None:
            raise InputError(
                f"{name!r} in {file.name} changes in time, but a feature has one weight: give a file of its "
                "mean over time"
            )
        if cf.measure_kind(name, values.attrs) == "thickness":
            raise InputError(
                f"{name!r} in {file.name} is the thickness of layers: list its file and that of the cell "
                "areas among the inputs, and use weights='volume'"
            )
        return values, name in measures or (name in declared and name == PurePath(file.name).stem)


def find_weights(weights: Any, storage_options: StorageOptions = None) -> Any:
    """The option `weights`, with a `WeightsFile` in place of each path."""
    if isinstance(weights, dict):
        return {name: find_weights(each, storage_options) for name, each in weights.items()}
    if not names_file(weights):
        return weights
    path = os.fspath(weights)
    if not (is_url(path) or glob.has_magic(path) or os.path.exists(local_path(path))):
        raise InputError(
            f"weights={path!r} is unknown, and no file: use {format_names(NAMED_WEIGHTS)}, a path or an array"
        )
    file, *others = locate([path], storage_options)
    if others:
        raise InputError(f"weights={redact(path)!r} names {1 + len(others)} files: give one")
    return WeightsFile(file)
