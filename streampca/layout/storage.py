"""A layout inside a model file.

Coordinates are ordinary variables, under names that the format allows. One JSON attribute gives their
true names. Labels that a format would alter, such as mixed column names, also have an exact copy.
"""

from __future__ import annotations

import datetime as dt
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.errors import InputError
from streampca.layout.labels import Grid, Label
from streampca.layout.portable import is_text, legal_attrs, legal_names, legal_values, plain

if TYPE_CHECKING:
    from streampca.layout.features import Layout

_ATTRIBUTE = "streampca_layout"
_EXACT = "streampca_exact_"
_RESERVED = r"mode$|components|explained_variance|streampca_"
_TIME_UNITS = re.compile(r" since |^(days|hours|minutes|(milli|micro|nano)?seconds)$")


@dataclass(frozen=True)
class FileNames:
    """What the file calls each dimension and coordinate, and each variable."""

    labels: dict[str, str]
    variables: tuple[str, ...]

    @classmethod
    def of(cls, layout: Layout) -> FileNames:
        variables = legal_names(layout.variables)
        labels = legal_names(dict.fromkeys((*layout.feature_dims, *layout.labels)), _RESERVED)
        return cls(labels, tuple(variables[name] for name in layout.variables))

    def arrays(self, name: str) -> list[str]:
        return [name] if len(self.variables) == 1 else [f"{name}_{variable}" for variable in self.variables]


def _tag(value: Any) -> Any:
    if isinstance(value, tuple):
        return ["tuple", [_tag(item) for item in value]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, cftime.datetime):
        fields = ("year", "month", "day", "hour", "minute", "second", "microsecond")
        return [
            "cftime",
            {field: getattr(value, field) for field in fields},
            value.calendar,
            value.has_year_zero,
        ]
    if value is pd.NaT or value is pd.NA:
        return None
    if isinstance(value, dt.datetime | np.datetime64):
        return ["timestamp", pd.Timestamp(value).isoformat()]
    if isinstance(value, dt.date):
        return ["date", value.isoformat()]
    if isinstance(value, dt.timedelta | np.timedelta64):
        return ["timedelta", pd.Timedelta(value).isoformat()]
    if isinstance(value, pd.Period):
        return ["period", value.ordinal, value.freqstr]
    if isinstance(value, pd.Interval):
        return ["interval", _tag(value.left), _tag(value.right), value.closed]
    return plain(value)


def _untag(tagged: Any) -> Any:
    match tagged:
        case ["tuple", items]:
            return tuple(map(_untag, items))
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["cftime", fields, calendar, year_zero]:
            date = cftime.datetime(**fields, calendar=calendar, has_year_zero=year_zero)
            # xarray indexes only the subclass for each calendar, which num2date gives.
            units = f"microseconds since {date.year:04}-01-01"
            return cftime.num2date(cftime.date2num(date, units), units, calendar, has_year_zero=year_zero)
        case ["timestamp", text]:
            return pd.Timestamp(text)
        case ["date", text]:
            return dt.date.fromisoformat(text)
        case ["timedelta", text]:
            return pd.Timedelta(text)
        case ["period", ordinal, frequency]:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case ["interval", left, right, closed]:
            return pd.Interval(_untag(left), _untag(right), closed)
    return tagged


def _objects(items: Any, shape: tuple[int, ...]) -> NDArray[np.object_]:
    return np.fromiter(items, dtype=object).reshape(shape)


def _exact_copy(values: NDArray[Any]) -> NDArray[Any] | None:
    if values.dtype.kind in "biuf" or is_text(values):
        return None
    if values.dtype.kind in "mM":
        return values.view(np.int64)
    return _objects((json.dumps(_tag(value)) for value in values.flat), values.shape)


def encode(layout: Layout, names: FileNames) -> xr.Dataset:
    coords, copies, entries = {}, {}, []
    for name, label in layout.labels.items():
        key, dims = names.labels[name], [names.labels[dim] for dim in label.dims]
        entries.append([name, key, label.dims, str(label.values.dtype), plain(label.attrs), label.levels])
        if label.levels:
            continue
        attrs = legal_attrs(label.attrs)
        if label.values.dtype.kind not in "biuf" or _TIME_UNITS.search(str(attrs.get("units"))):
            # xarray would try to decode these on opening the file.
            attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
        coords[key] = xr.Variable(dims, legal_values(label.values), attrs)
        if (exact := _exact_copy(label.values)) is not None:
            copies[_EXACT + key] = xr.Variable(dims, exact)
    description = {
        "grids": [[grid.name, grid.dims, grid.shape, plain(grid.attrs)] for grid in layout.grids],
        "labels": entries,
        "sample_dims": layout.sample_dims,
        "kind": layout.kind,
        "labelled": layout.labelled,
    }
    return xr.Dataset(copies, coords, {_ATTRIBUTE: json.dumps(description)})


def _read_values(dataset: xr.Dataset, key: str, dtype: str) -> NDArray[Any]:
    if _EXACT + key not in dataset.variables:
        values = dataset.variables[key].values
    elif (values := dataset.variables[_EXACT + key].values).dtype.kind != "i":
        values = _objects((_untag(json.loads(text)) for text in values.flat), values.shape)
    if values.dtype.kind == "T":
        values = values.astype(object)
    return values.astype("T" if dtype.startswith("StringDType") else dtype)


def decode(dataset: xr.Dataset) -> dict[str, Any]:
    """The fields of the layout that `encode` was given."""
    try:
        description = json.loads(dataset.attrs[_ATTRIBUTE])
        entries = description["labels"]
        values = {
            name: _read_values(dataset, key, dtype)
            for name, key, _, dtype, _, levels in entries
            if not levels
        }
        for name, *_, levels in entries:
            if levels:
                values[name] = pd.MultiIndex.from_arrays([values[level] for level in levels]).to_numpy()
        return {
            "grids": tuple(
                Grid(name, tuple(dims), tuple(shape), attrs)
                for name, dims, shape, attrs in description["grids"]
            ),
            "labels": {
                name: Label(tuple(dims), values[name], attrs, tuple(levels))
                for name, _, dims, _, attrs, levels in entries
            },
            "sample_dims": tuple(description["sample_dims"]),
            "kind": description["kind"],
            "labelled": description["labelled"],
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the model file's labels are missing or damaged ({error!r}): use a file as `save` wrote it"
        ) from error
