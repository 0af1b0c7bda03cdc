"""Names, attributes and labels in forms that NetCDF and Zarr can hold.

A model file has its coordinates twice. Other tools see ordinary variables, under names and in types that the
format allows. The model's own copy, `StoredCoordinate`, is exact even where a format would alter the labels,
as it would column names of mixed types.
"""

from __future__ import annotations

import datetime as dt
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.layout.labels import Coordinate
from streampca.typing import Array

_RESERVED = r"mode$|components|explained_variance|streampca_"
_TIME_UNITS = re.compile(r" since |^(days|hours|minutes|(milli|micro|nano)?seconds)$")
_FOLDERS = re.compile(
    r"""(?:^|(?<=[\s"'=,;:(\[]))  # at the start of a word
    (?: (?:file://)? /[^\s/"',;]{3,}/ (?:[^\s/"',;]+/+)* | [A-Za-z]:\\ (?:[^\s\\]+\\)* )""",
    re.VERBOSE,
)
_NOT_PATHS = ("units", "long_name")  # their slashes divide, as in "kg /day/m2"
_NULLABLE_DTYPES = {"integer": ("Int64", "UInt64"), "boolean": ("boolean",), "floating": ("Float64",)}


def legal_names(names: Iterable[Hashable], reserved: str = "(?!)", longest: int = 120) -> dict[Any, str]:
    """Map each name to a distinct, legal one of about `longest` bytes at most, which avoids `reserved`."""
    legal: dict[Any, str] = {}
    taken: set[str] = set()
    wanted = {}
    for name in names:
        text = re.sub(r"[^\w.@+-]", "_", unicodedata.normalize("NFC", str(name)))
        wanted[name] = text.encode()[:longest].decode(errors="ignore")
    # Names that are legal already come first, so that they stay as they are.
    for name in sorted(wanted, key=lambda name: wanted[name] != name):
        stem = wanted[name]
        if not re.match(r"(?!__)\w", stem) or re.match(reserved, stem):
            stem = f"data_{stem}"
        candidate, count = stem, 1
        while candidate in taken:
            count += 1
            candidate = f"{stem}_{count}"
        taken.add(candidate)
        legal[name] = candidate
    return legal


def to_json_types(value: Any) -> Any:
    """Convert a value to the types that JSON has. Anything else becomes text."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def legal_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Drop attributes with reserved or illegal names, and turn values that are not numbers into text."""
    kept = {}
    for key, value in attrs.items():
        if value is not None and re.fullmatch(r"[^\W_][^/\x00-\x1f]*(?<! )", str(key)):
            simple = to_json_types(value)
            items = simple if isinstance(simple, list) else [simple]
            numeric = items and all(type(item) in (int, float) for item in items)
            words = items and all(type(item) is str for item in items)
            kept[str(key)] = value if numeric else simple if words else str(simple)
    return kept


def _is_printable(value: bytes) -> bool:
    return value.decode(errors="surrogateescape").isprintable()


def is_binary(values: Array) -> bool:
    """Whether any of these labels are bytes that are not text."""
    return not all(_is_printable(value) for value in values.flat if isinstance(value, bytes))


def as_text(values: Array, binary: bool = False) -> NDArray[np.object_]:
    """Convert labels to strings, with "" for a missing one. If any are `binary`, bytes become hexadecimal."""
    binary = binary or is_binary(values)
    text = [
        value.hex() if binary and isinstance(value, bytes) else str(to_json_types(value))
        for value in values.flat
    ]
    return np.where(pd.isna(values), "", np.array(text, dtype=object).reshape(values.shape))


def is_text(values: Array) -> bool:
    return bool(pd.api.types.infer_dtype(values.ravel(), skipna=False) == "string")


def as_nullable(values: Array) -> pd.api.extensions.ExtensionArray | None:
    """Convert objects that are all integers, booleans or floats to a flat nullable array; else give None."""
    kind = pd.api.types.infer_dtype(values.ravel(), skipna=True) if values.dtype == object else ""
    for dtype in _NULLABLE_DTYPES.get(kind, ()):
        with suppress(TypeError, ValueError, OverflowError):
            return pd.array(np.where(pd.isna(values), np.array(None), values).ravel().tolist(), dtype)
    return None


def legal_values(values: Array) -> Array:
    """Keep labels that are numbers or dates, and turn any others into text."""
    if values.dtype == np.float16:
        return values.astype(np.float32)
    if values.dtype.kind in "biufmM" or (values.size and isinstance(values.flat[0], cftime.datetime)):
        return values
    return values.astype(object) if is_text(values) else as_text(values)


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, dict):
        return {key: item if key in _NOT_PATHS else _without_folders(item) for key, item in value.items()}
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def stored_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert attributes to JSON's types, and cut each absolute path, as in a `history`, to its last part."""
    return dict(_without_folders(to_json_types(attrs)))


def _encode_label(value: Any) -> Any:
    """Encode one label for JSON. A type that JSON lacks becomes a list that starts with the type's name."""
    if isinstance(value, tuple):
        return ["tuple", [_encode_label(item) for item in value]]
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
        return ["interval", _encode_label(value.left), _encode_label(value.right), value.closed]
    return to_json_types(value)


def _decode_label(encoded: Any) -> Any:
    match encoded:
        case ["tuple", items]:
            return tuple(map(_decode_label, items))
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
            return pd.Interval(_decode_label(left), _decode_label(right), closed)
    return encoded


@dataclass(frozen=True, eq=False)
class StoredCoordinate:
    """The exact form of a coordinate in a model file.

    Attributes
    ----------
    values
        An array; a flat list of encoded labels, for objects and variable-length strings; or None for a
        MultiIndex, whose `levels` give its values.
    string_dtype
        Whether that list was of NumPy's `StringDType`, and not of objects.
    """

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    values: Array | list[Any] | None
    string_dtype: bool
    attrs: Mapping[str, Any]
    levels: tuple[str, ...]

    @classmethod
    def of(cls, name: str, label: Coordinate) -> StoredCoordinate:
        values: Any = label.values
        if label.levels:
            values = None
        elif values.dtype.kind in "OT":
            values = [value if type(value) is str else _encode_label(value) for value in values.flat]
        string_dtype, attrs = label.values.dtype.kind == "T", stored_attrs(label.attrs)
        return cls(name, label.dims, label.values.shape, values, string_dtype, attrs, label.levels)

    def array(self) -> Array:
        if isinstance(self.values, np.ndarray):
            return self.values
        objects = np.fromiter(map(_decode_label, self.values or ()), dtype=object).reshape(self.shape)
        return objects.astype("T") if self.string_dtype else objects


def store_labels(labels: Mapping[str, Coordinate]) -> list[StoredCoordinate]:
    return [StoredCoordinate.of(name, label) for name, label in labels.items()]


def restore_labels(stored: Sequence[StoredCoordinate]) -> dict[str, Coordinate]:
    values = {label.name: label.array() for label in stored if not label.levels}
    for label in stored:
        if label.levels:
            values[label.name] = pd.MultiIndex.from_arrays([values[name] for name in label.levels]).to_numpy()
    return {
        label.name: Coordinate(label.dims, values[label.name], label.attrs, label.levels) for label in stored
    }


def coordinate_names(names: Iterable[str]) -> dict[str, str]:
    """What the root of a model file calls each dimension and coordinate of the features."""
    return legal_names(names, _RESERVED)


def result_names(name: str, variables: Sequence[str]) -> list[str]:
    """What the root of a model file calls a result: `name`, or `name_<variable>` for each of several."""
    legal = legal_names(variables)
    return [name] if len(variables) == 1 else [f"{name}_{legal[variable]}" for variable in variables]


def portable_variable(label: Coordinate, names: Mapping[str, str]) -> xr.Variable:
    """Convert a coordinate to the form that other tools see. `names` are from `coordinate_names`."""
    attrs = _without_folders(legal_attrs(label.attrs))
    if label.values.dtype.kind not in "biuf" or _TIME_UNITS.search(str(attrs.get("units"))):
        # xarray would try to decode these on opening the file.
        attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
    return xr.Variable([names[dim] for dim in label.dims], legal_values(label.values), attrs)


def round_trips(values: Array) -> bool:
    """Whether both NetCDF and Zarr give these labels back bit for bit."""
    return (
        values.dtype.kind in "iuf"
        and values.dtype.isnative
        and legal_values(values) is values
        and bool(np.isfinite(values).all())  # Zarr stores no chunk of NaNs, whatever their bits
    )


@dataclass(frozen=True, eq=False)
class OnGrid:
    """Rows over the unmasked features as an array of shape (k, *grid shape), which is made a slab at a time.

    Attributes
    ----------
    columns : ndarray of shape (p,)
        The feature of each column of `rows`.
    first : int
        The feature at which the grid starts.
    """

    rows: Array
    columns: Array
    first: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rows.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        """Make a region that is contiguous in C order, with NaN where features are masked."""
        ranges = [range(size)[part] for size, part in zip(self.shape, region, strict=True)]
        start = self.first + sum(
            part.start * prod(self.shape[axis + 2 :]) for axis, part in enumerate(ranges[1:])
        )
        slab = np.full((len(ranges[0]), prod(map(len, ranges[1:]))), np.nan, self.dtype)
        low, high = np.searchsorted(self.columns, [start, start + slab.shape[1]])
        slab[:, self.columns[low:high] - start] = self.rows[region[0], low:high]
        return slab.reshape(tuple(map(len, ranges)))


def columns_of(variables: Sequence[Array], columns: Array) -> Array:
    """Select columns of the (k, p) array that `Layout.store` split into these variables."""
    parts = [array.reshape(len(array), prod(array.shape[1:])) for array in variables]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).take(columns, axis=1)
