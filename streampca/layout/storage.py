"""A layout inside a model file.

Other tools see its coordinates as ordinary variables, under names and in types that the format allows.
The model's own copy is exact, even of labels that a format would alter, such as mixed column names.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.layout.labels import Label
from streampca.layout.portable import legal_attrs, legal_names, legal_values, plain

if TYPE_CHECKING:
    from streampca.layout.features import Layout

_RESERVED = r"mode$|components|explained_variance|streampca_"
_TIME_UNITS = re.compile(r" since |^(days|hours|minutes|(milli|micro|nano)?seconds)$")
_FOLDERS = re.compile(
    r"""(?:^|(?<=[\s"'=,;:(\[]))  # at the start of a word
    (?: (?:file://)? /[^\s/"',;]{3,}/ (?:[^\s/"',;]+/+)* | [A-Za-z]:\\ (?:[^\s\\]+\\)* )""",
    re.VERBOSE,
)
_MAY_DIVIDE = ("units", "long_name")  # as in "kg /day/m2"


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, dict):
        return {key: item if key in _MAY_DIVIDE else _without_folders(item) for key, item in value.items()}
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def stored_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as plain values, with each absolute path, as in a `history`, cut to its last part."""
    return dict(_without_folders(plain(attrs)))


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


@dataclass(frozen=True, eq=False)
class StoredLabel:
    """A coordinate as a file holds it. That of a MultiIndex has no values, as its levels give them.

    Attributes:
        values: an array; or for objects and text of any length, a flat list of plain or tagged values.
    """

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    values: NDArray[Any] | list[Any] | None
    string_dtype: bool
    attrs: Mapping[str, Any]
    levels: tuple[str, ...]

    @classmethod
    def of(cls, name: str, label: Label) -> StoredLabel:
        values: Any = label.values
        if label.levels:
            values = None
        elif values.dtype.kind in "OT":
            values = [value if type(value) is str else _tag(value) for value in values.flat]
        string_dtype, attrs = label.values.dtype.kind == "T", stored_attrs(label.attrs)
        return cls(name, label.dims, label.values.shape, values, string_dtype, attrs, label.levels)

    def array(self) -> NDArray[Any]:
        if isinstance(self.values, np.ndarray):
            return self.values
        objects = np.fromiter(map(_untag, self.values or ()), dtype=object).reshape(self.shape)
        return objects.astype("T") if self.string_dtype else objects


def store_labels(labels: Mapping[str, Label]) -> list[StoredLabel]:
    return [StoredLabel.of(name, label) for name, label in labels.items()]


def restore_labels(stored: Sequence[StoredLabel]) -> dict[str, Label]:
    values = {each.name: each.array() for each in stored if not each.levels}
    for each in stored:
        if each.levels:
            values[each.name] = pd.MultiIndex.from_arrays([values[name] for name in each.levels]).to_numpy()
    return {each.name: Label(each.dims, values[each.name], each.attrs, each.levels) for each in stored}


def coordinates(layout: Layout, names: FileNames) -> xr.Dataset:
    """The coordinates as other tools see them."""
    coords = {}
    for name, label in layout.labels.items():
        if label.levels:
            continue
        attrs = _without_folders(legal_attrs(label.attrs))
        if label.values.dtype.kind not in "biuf" or _TIME_UNITS.search(str(attrs.get("units"))):
            # xarray would try to decode these on opening the file.
            attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
        dims = [names.labels[dim] for dim in label.dims]
        coords[names.labels[name]] = xr.Variable(dims, legal_values(label.values), attrs)
    return xr.Dataset(coords=coords)


def unaltered_labels(layout: Layout, names: FileNames) -> dict[str, NDArray[Any]]:
    """The values of those `coordinates` that both formats give back to the bit, by their names there."""
    return {
        names.labels[name]: values
        for name, label in layout.labels.items()
        if (values := label.values).dtype.kind in "iuf"
        and values.dtype.isnative
        and legal_values(values) is values
        and np.isfinite(values).all()  # Zarr stores no chunk of NaNs, whatever their bits
    }


def columns_of(variables: Sequence[NDArray[Any]], columns: NDArray[Any]) -> NDArray[Any]:
    """Some columns of the (k, p) array that `Layout.store` made these variables of."""
    parts = [each.reshape(len(each), prod(each.shape[1:])) for each in variables]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).take(columns, axis=1)
