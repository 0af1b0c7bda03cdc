"""Encoding a result in the names, dtypes and attributes that NetCDF and Zarr can hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from streampca.layout.labels import mapping_attrs, values_of, without_storage
from streampca.layout.storage import (
    as_nullable,
    as_text,
    is_binary,
    is_text,
    legal_attrs,
    legal_names,
    legal_values,
)
from streampca.readers.cf import holds_dates, is_map
from streampca.readers.label_columns import STREAMED, is_streamed, label_batches
from streampca.readers.lazy import LazyArray, Region
from streampca.readers.lazy_variable import lazy_variable
from streampca.readers.times import as_array
from streampca.typing import Array

Result: TypeAlias = xr.DataArray | xr.Dataset
Groups: TypeAlias = Mapping[str, Mapping[str, xr.Variable]]

# Marks a file as an output of streampca: a global attribute, or a key in Parquet's metadata.
OUTPUT_MARKER = "streampca_output"
_DATE_UNITS = ("D", "s", "us")


@dataclass(frozen=True)
class EncodedResult:
    """A result split into the part that xarray writes and the part that is written block by block.

    Attributes
    ----------
    metadata : xarray.Dataset
        The coordinates, attributes, scalars and text, all in memory.
    arrays : dict of str to xarray.Variable
        The arrays of numbers, which may be lazy, and streamed labels. One in a group is named "group/name".
    """

    metadata: xr.Dataset
    arrays: dict[str, xr.Variable]


def flat_coords(result: Result) -> dict[Hashable, xr.Variable]:
    """The coordinates, with each MultiIndex given by its levels alone."""
    stacked = {dim for dim in result.dims if isinstance(result.indexes.get(dim), pd.MultiIndex)}
    return {name: variable for name, variable in result.coords.variables.items() if name not in stacked}


def is_lazy_label(name: Hashable, label: xr.Variable) -> bool:
    """Whether a coordinate is computed with the values, so that loading it would cost a pass."""
    return label.chunks is not None and label.dtype.kind in "iu" and label.size > 0 and name not in label.dims


def data_variables(result: Result) -> dict[Hashable, xr.Variable]:
    """The variables by name. A DataArray gets a name that none of its coordinates has."""
    if isinstance(result, xr.Dataset):
        return {name: result.variables[name] for name in result.data_vars}
    name = "data" if result.name is None else result.name
    return {f"{name}_values" if name in result.coords or name in result.dims else name: result.variable}


def _integer_fill(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any]:
    """The dtype that holds integers or booleans with gaps, and the value that marks those."""
    dtype = np.dtype(np.int8) if dtype.kind == "b" else dtype
    return dtype, dtype.type(np.iinfo(dtype).min or np.iinfo(dtype).max)


def label_values(values: Array) -> tuple[Array, dict[str, Any]]:
    """Labels in a type that the formats have, and the attribute that marks those that are missing."""
    if values.dtype != object or not values.size:
        return legal_values(values), {}
    missing = pd.isna(values)
    if (numbers := as_nullable(values)) is not None:
        dtype = numbers.dtype.numpy_dtype
        if dtype.kind == "f" or not missing.any():
            filled = numbers.to_numpy(dtype, na_value=np.nan if dtype.kind == "f" else 0)
            return filled.reshape(values.shape), {}
        dtype, fill = _integer_fill(dtype)
        return numbers.to_numpy(dtype, na_value=fill).reshape(values.shape), {"_FillValue": fill}
    if pd.api.types.infer_dtype(values.ravel(), skipna=True) in ("date", "datetime"):
        return as_array(values), {}
    if not missing.any():
        return legal_values(values), {}
    text, sentinel = as_text(values), ""
    while (text[~missing] == sentinel).any():
        sentinel += "_"
    # Zarr has no _FillValue for text.
    return np.where(missing, sentinel, text), {"missing_value": sentinel}


class LabelEncoder(NamedTuple):
    """Does as `label_values` does, for any part of a streamed label."""

    encode: Callable[[Array], Array]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]


def _filled(dtype: np.dtype[Any], fill: Any, values: Array) -> Array:
    return np.asarray(np.where(pd.isna(values), np.array(fill, object), values), dtype)


def _spelled(binary: bool, sentinel: str, values: Array) -> Array:
    return values if is_text(values) else np.where(pd.isna(values), sentinel, as_text(values, binary))


def label_encoder(label: xr.Variable) -> LabelEncoder:
    """Choose how to encode a streamed label. If it holds objects, that takes a pass over it."""
    if label.dtype != object:
        return LabelEncoder(legal_values, legal_values(np.empty(0, label.dtype)).dtype, {})
    dtypes, blanks, binary, has_gaps = set[Any](), set[Any](), False, False
    for values in label_batches(label):
        present = values[~pd.isna(values)]
        has_gaps |= len(present) < len(values)
        if (numbers := as_nullable(present)) is not None:
            dtypes.add(numbers.dtype.numpy_dtype)
        elif len(present):
            dtypes.add(np.dtype(object))
            binary = binary or (not is_text(present) and is_binary(present))
            blanks |= {len(text) for text in _spelled(False, "", present) if not text.strip("_")}
    if len(dtypes) != 1 or (dtype := dtypes.pop()).kind == "O":
        sentinel = "_" * min(set(range(len(blanks) + 1)) - blanks)
        attrs = {"missing_value": sentinel} if has_gaps else {}
        return LabelEncoder(partial(_spelled, binary, sentinel), np.dtype(object), attrs)
    if dtype.kind == "f":
        return LabelEncoder(partial(_filled, dtype, np.nan), dtype, {})
    dtype, fill = _integer_fill(dtype)
    return LabelEncoder(partial(_filled, dtype, int(fill)), dtype, {"_FillValue": fill} if has_gaps else {})


class _EncodedLabel(LazyArray):
    def __init__(self, label: xr.Variable, encoder: LabelEncoder) -> None:
        self.label, self.encode, self.shape, self.dtype = label, encoder.encode, label.shape, encoder.dtype

    def read(self, region: Region) -> Array:
        return self.encode(self.label[region].values)


def _encode_streamed(label: xr.Variable, names: dict[Hashable, str]) -> xr.Variable:
    """A label that is too large to load, encoded as it is read."""
    encoder, dims = label_encoder(label), (names[label.dims[0]],)
    attrs, encoding = _encode_attrs(label, names) | encoder.attrs, {STREAMED: label.encoding[STREAMED]}
    return lazy_variable(dims, _EncodedLabel(label, encoder), attrs, encoding)


def _encode_attrs(variable: xr.Variable, names: dict[Hashable, str]) -> dict[str, Any]:
    attrs = legal_attrs(without_storage(variable.attrs))
    if mapping := attrs.get("grid_mapping", variable.encoding.get("grid_mapping")):
        attrs["grid_mapping"] = names.get(mapping, mapping)
    return attrs


def _encode_label(variable: xr.Variable, names: dict[Hashable, str]) -> xr.Variable:
    """A coordinate, or a variable that is not an array of numbers, loaded into memory."""
    attrs = _encode_attrs(variable, names)
    data, fill = label_values(values_of(variable))
    if data.dtype.kind in "mM" or holds_dates(variable):  # xarray chooses how to encode these
        attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
    return xr.Variable([names[dim] for dim in variable.dims], data, attrs | fill)


def _encode_array(
    variable: xr.Variable,
    names: dict[Hashable, str],
    coords: dict[Hashable, xr.Variable],
    auxiliary: list[Hashable],
) -> xr.Variable:
    """An array of numbers, still lazy, with the CF attributes that link it to its coordinates."""
    attrs = _encode_attrs(variable, names)
    if is_map(coords, variable.dims):
        for key, mapping in mapping_attrs(coords).items():
            attrs.setdefault(key, names[mapping])
    if linked := [names[name] for name in auxiliary if set(coords[name].dims) <= set(variable.dims)]:
        attrs["coordinates"] = " ".join(linked)
    dtype = np.dtype(np.float32) if variable.dtype == np.float16 else variable.dtype.newbyteorder("=")
    data = variable.data if variable.dtype == dtype else variable.data.astype(dtype)
    return xr.Variable([names[dim] for dim in variable.dims], data, attrs)


def stored_names(result: Result) -> dict[Hashable, str]:
    """The name that each dimension, coordinate and variable has in NetCDF and Zarr."""
    names = (*result.dims, *flat_coords(result), *data_variables(result))
    return legal_names(dict.fromkeys(names), longest=200)


def encode(result: Result, groups: Groups | None = None) -> EncodedResult:
    """Encode a result for NetCDF or Zarr. The arrays of `groups` are added as they are."""
    coords, variables = flat_coords(result), data_variables(result)
    names = stored_names(result)
    auxiliary = [name for name in coords if name not in result.dims]
    arrays, rest = {}, {}
    for name, variable in variables.items():
        if variable.ndim and variable.size and variable.dtype.kind in "biuf":
            arrays[names[name]] = _encode_array(variable, names, coords, auxiliary)
        else:
            rest[names[name]] = _encode_label(variable, names)
    labels = {}
    for name, coord in coords.items():
        if arrays and coord.ndim and is_lazy_label(name, coord):
            arrays[names[name]] = _encode_array(coord, names, {}, [])
        elif is_streamed(coord) and coord.size:
            arrays[names[name]] = _encode_streamed(coord, names)
        else:
            labels[names[name]] = _encode_label(coord, names)
    for name, label in labels.items():
        if label.dims == (name,) and label.dtype.kind == "f":
            label.encoding["_FillValue"] = None  # CF forbids one on an axis
        elif label.dtype.kind in "mM" and np.isnat(label.values).any():
            label.encoding |= {"dtype": "int64", "_FillValue": np.iinfo(np.int64).min}
    for group, members in (groups or {}).items():
        arrays |= {f"{group}/{name}": variable for name, variable in members.items()}
    attrs = legal_attrs(result.attrs) if isinstance(result, xr.Dataset) else {}
    return EncodedResult(
        xr.Dataset(rest, xr.Coordinates(labels, indexes={}), attrs | {OUTPUT_MARKER: "true"}), arrays
    )


def date_resolution(dates: Sequence[Array], coarsest: str = "D") -> str | None:
    """Return the coarsest of "D", "s" and "us" that keeps NumPy's dates exact; None for other values."""
    if all(times.dtype.kind == "M" for times in dates):
        for unit in _DATE_UNITS[_DATE_UNITS.index(coarsest) :]:
            if all(np.array_equal(times, times.astype(f"M8[{unit}]"), equal_nan=True) for times in dates):
                return unit
    return None


def contiguous_shape(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """Return the shape of the largest region of at most `size` values that is contiguous in C order."""
    return tuple(
        max(1, min(length, size // max(1, prod(shape[axis + 1 :])))) for axis, length in enumerate(shape)
    )
