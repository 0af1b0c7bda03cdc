"""A result in the form that NetCDF and Zarr can hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.layout.labels import values_of, without_storage
from streampca.layout.portable import as_text, legal_attrs, legal_names, legal_values, typed
from streampca.layout.samples import mapping_attrs
from streampca.readers.conventions import holds_dates
from streampca.readers.dates import as_array
from streampca.readers.places import is_map
from streampca.writers.signature import SIGNED

Groups: TypeAlias = Mapping[str, Mapping[str, xr.Variable]]


@dataclass(frozen=True)
class Contents:
    """`bulk` holds the arrays of numbers, which may be lazy. `frame` holds all the rest, in memory.

    An array in a group is named "group/name".
    """

    frame: xr.Dataset
    bulk: dict[str, xr.Variable]


def flat_coords(result: xr.DataArray | xr.Dataset) -> dict[Any, xr.Variable]:
    """The coordinates, with each MultiIndex given by its levels alone."""
    stacked = {dim for dim in result.dims if isinstance(result.indexes.get(dim), pd.MultiIndex)}
    return {name: variable for name, variable in result.coords.variables.items() if name not in stacked}


def data_variables(result: xr.DataArray | xr.Dataset) -> dict[Any, xr.Variable]:
    if isinstance(result, xr.Dataset):
        return {name: result.variables[name] for name in result.data_vars}
    name = "data" if result.name is None else result.name
    return {f"{name}_values" if name in result.coords or name in result.dims else name: result.variable}


def _label_values(values: NDArray[Any]) -> tuple[NDArray[Any], dict[str, Any]]:
    """Labels in a type that the formats have, and the attribute that marks those that are missing."""
    if values.dtype != object or not values.size:
        return legal_values(values), {}
    missing = pd.isna(values)
    if (numbers := typed(values)) is not None:
        dtype = numbers.dtype.numpy_dtype
        if dtype.kind == "f" or not missing.any():
            return numbers.to_numpy(dtype, na_value=np.nan if dtype.kind == "f" else 0).reshape(
                values.shape
            ), {}
        dtype = np.dtype(np.int8) if dtype.kind == "b" else dtype
        fill = dtype.type(np.iinfo(dtype).min or np.iinfo(dtype).max)
        return numbers.to_numpy(dtype, na_value=fill).reshape(values.shape), {"_FillValue": fill}
    if pd.api.types.infer_dtype(values.ravel(), skipna=True) in ("date", "datetime"):
        return as_array(values), {}
    if not missing.any():
        return legal_values(values), {}
    text, mark = as_text(values), ""
    while (text[~missing] == mark).any():
        mark += "_"
    # Zarr has no _FillValue for text.
    return np.where(missing, mark, text), {"missing_value": mark}


def _portable(variable: xr.Variable, names: dict[Any, str], is_bulk: bool) -> xr.Variable:
    attrs = legal_attrs(without_storage(variable.attrs))
    if mapping := attrs.get("grid_mapping", variable.encoding.get("grid_mapping")):
        attrs["grid_mapping"] = names.get(mapping, mapping)
    if is_bulk:
        dtype = np.dtype(np.float32) if variable.dtype == np.float16 else variable.dtype.newbyteorder("=")
        data = variable.data if variable.dtype == dtype else variable.data.astype(dtype)
    else:
        data, fill = _label_values(values_of(variable))
        if data.dtype.kind in "mM" or holds_dates(variable):  # xarray chooses how to encode these
            attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
        attrs |= fill
    return xr.Variable([names[dim] for dim in variable.dims], data, attrs)


def prepare(result: xr.DataArray | xr.Dataset, groups: Groups | None = None) -> Contents:
    coords, variables = flat_coords(result), data_variables(result)
    names = legal_names(dict.fromkeys((*result.dims, *coords, *variables)), longest=200)
    rest, bulk = {}, {}
    for name, variable in variables.items():
        if variable.ndim and variable.size and variable.dtype.kind in "biuf":
            stored = bulk[names[name]] = _portable(variable, names, is_bulk=True)
            auxiliary = [
                names[key]
                for key, coord in coords.items()
                if key not in result.dims and set(coord.dims) <= set(variable.dims)
            ]
            for key, mapping in mapping_attrs(coords).items() if is_map(coords, variable.dims) else ():
                stored.attrs.setdefault(key, names[mapping])
            if auxiliary:
                stored.attrs["coordinates"] = " ".join(auxiliary)
        else:
            rest[names[name]] = _portable(variable, names, is_bulk=False)
    labels = {names[name]: _portable(coord, names, is_bulk=False) for name, coord in coords.items()}
    for name, label in labels.items():
        if label.dims == (name,) and label.dtype.kind == "f":
            label.encoding["_FillValue"] = None  # CF forbids one on an axis
        elif label.dtype.kind in "mM" and np.isnat(label.values).any():
            label.encoding |= {"dtype": "int64", "_FillValue": np.iinfo(np.int64).min}
    for group, members in (groups or {}).items():
        bulk |= {f"{group}/{name}": variable for name, variable in members.items()}
    attrs = legal_attrs(result.attrs) if isinstance(result, xr.Dataset) else {}
    return Contents(xr.Dataset(rest, xr.Coordinates(labels, indexes={}), attrs | SIGNED), bulk)
