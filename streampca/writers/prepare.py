"""A result in the form that NetCDF and Zarr can hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.layout.labels import values_of, without_storage
from streampca.layout.portable import legal_attrs, legal_names, legal_values
from streampca.readers.conventions import holds_dates


@dataclass(frozen=True)
class Contents:
    """`bulk` holds the arrays of numbers, which may be lazy. `frame` holds all the rest, in memory."""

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


def _portable(variable: xr.Variable, names: dict[Any, str], is_bulk: bool) -> xr.Variable:
    attrs = legal_attrs(without_storage(variable.attrs))
    if mapping := attrs.get("grid_mapping", variable.encoding.get("grid_mapping")):
        attrs["grid_mapping"] = names.get(mapping, mapping)
    if is_bulk:
        dtype = np.dtype(np.float32) if variable.dtype == np.float16 else variable.dtype.newbyteorder("=")
        data = variable.data if variable.dtype == dtype else variable.data.astype(dtype)
    else:
        data = legal_values(values_of(variable))
        if variable.dtype.kind == "m" or holds_dates(variable):  # xarray chooses how to encode these
            attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
    return xr.Variable([names[dim] for dim in variable.dims], data, attrs)


def prepare(result: xr.DataArray | xr.Dataset) -> Contents:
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
            if auxiliary:
                stored.attrs["coordinates"] = " ".join(auxiliary)
        else:
            rest[names[name]] = _portable(variable, names, is_bulk=False)
    labels = {names[name]: _portable(coord, names, is_bulk=False) for name, coord in coords.items()}
    for name, label in labels.items():
        if label.dims == (name,) and label.dtype.kind == "f":
            label.encoding["_FillValue"] = None  # CF forbids one on an axis
    attrs = legal_attrs(result.attrs) if isinstance(result, xr.Dataset) else {}
    return Contents(xr.Dataset(rest, xr.Coordinates(labels, indexes={}), attrs), bulk)
