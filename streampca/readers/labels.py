"""Coordinates and other labels: loaded from a file, decoded, compared and joined."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers.conventions import has_time_units, label_names, links
from streampca.readers.decoding import coding_of, plain_attrs
from streampca.readers.lazy import Array
from streampca.readers.places import equal_values, is_grid_mapping
from streampca.readers.source import Source
from streampca.readers.stored import Stored

STORED_AS = "streampca_stored_as"  # in the encoding of dates: the dtypes and units that files had
_PAGE = 1 << 18
_TIME_ATTRS = ("units", "calendar")


class Label(NamedTuple):
    """Values are unpacked and masked, but times are still numbers."""

    dims: tuple[str, ...]
    values: Array
    attrs: dict[str, Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def clock(self) -> tuple[Any, ...]:
        return tuple(str(self.attrs.get(name)) for name in _TIME_ATTRS)


def _load(variable: Stored, brief: bool) -> Label:
    dims, values, attrs = variable.dims, variable.load(), variable.attrs
    if values.dtype.kind == "S":
        if values.dtype.itemsize == 1 and values.size and dims:
            dims, values = dims[:-1], np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
        try:
            values = np.asarray(np.char.decode(values, "utf-8"))
        except UnicodeDecodeError:  # binary, or text in an encoding that nothing states
            values = values.astype(object)
    elif values.dtype.kind in "OU" and isinstance(missing := attrs.get("missing_value"), str):
        values = np.where(values == missing, np.array(None), values)
    elif values.dtype.kind in "fiu":
        coding = coding_of(values.dtype, attrs, variable.what, valid_range=False)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.size and (coding.packed or np.any(coding.missing(values))):
            values = coding.decoded(values)
    if brief and (dims or not is_grid_mapping(attrs)):
        return Label(dims, values, {name: attrs[name] for name in (*_TIME_ATTRS, "bounds") if name in attrs})
    return Label(dims, values, plain_attrs(attrs))


def load_labels(variables: Mapping[str, Stored], names: Sequence[str], brief: bool) -> dict[str, Label]:
    """`brief` keeps only the attributes that give the values their meaning."""
    labels = {name: _load(variables[name], brief) for name in names}
    for name, label in labels.items():
        if has_time_units(label):
            for bounds in labels.keys() & links(variables[name], ("bounds", "climatology")):
                for attribute in label.attrs.keys() & _TIME_ATTRS:
                    labels[bounds].attrs.setdefault(attribute, label.attrs[attribute])
    return labels


def labels_of(data: xr.Dataset, chosen: Sequence[Any], opened: Source | None) -> xr.Dataset:
    """The labels of these variables of an xarray object. `opened` is the source that `open` made it from."""
    names = label_names(data.variables, chosen, data.coords)
    labels = data.drop_vars([name for name in data.variables if name not in names])
    labels = labels.set_coords(list(labels.data_vars)) if labels.data_vars else labels
    labels.attrs = {}
    known: Mapping[Any, Any] = {} if opened is None or opened.labels is None else opened.labels.variables
    for name in names if known else ():
        # A DataArray cannot carry bounds, but those of the same labels are at hand.
        for bounds in links(labels.variables[name], ("bounds",)):
            if (
                bounds not in labels
                and {name, bounds} <= known.keys()
                and known[name].equals(labels.variables[name])
            ):
                labels = labels.assign_coords({bounds: known[bounds]})
    return labels


def _coding(times: Label) -> dict[str, Any]:
    return {
        "dtype": times.values.dtype,
        **{key: times.attrs[key] for key in _TIME_ATTRS if key in times.attrs},
    }


def _in_pages(dates: xr.Variable) -> Array:
    """Decoding all the dates at once would take several times their size."""
    if len(dates) <= _PAGE:
        return dates.values
    values = np.empty(dates.shape, dates.dtype)
    for start in range(0, len(dates), _PAGE):
        values[start : start + _PAGE] = dates[start : start + _PAGE].values
    return values


def _concatenated(arrays: Sequence[Array], axis: int) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def decode(label: Label, use_cftime: bool | None = None) -> xr.Variable:
    """Times that cannot be decoded stay numbers."""
    variable = xr.Variable(*label)
    if not has_time_units(label) or label.values.dtype.kind not in "fiu":
        return variable
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dates = xr.coders.CFDatetimeCoder(use_cftime=use_cftime).decode(variable)
            values = _in_pages(dates) if dates.dtype.kind == "M" and dates.ndim else dates.values
            encoding = {**dates.encoding, STORED_AS: [_coding(label)]}
            return xr.Variable(dates.dims, values, dates.attrs, encoding)
    except (ValueError, OverflowError, TypeError):
        return variable


def join(name: str, pieces: Sequence[Label], dim: str, files: Sequence[str]) -> xr.Variable:
    """One label from several files, end to end. Files that count time alike are decoded together."""
    axis = pieces[0].dims.index(dim)
    runs, starts = [], []
    for _, numbers in groupby(range(len(pieces)), lambda number: pieces[number].clock):
        alike = list(numbers)
        starts.append(files[alike[0]])
        runs.append(pieces[alike[0]]._replace(values=_concatenated([pieces[i].values for i in alike], axis)))
    decoded = [decode(run) for run in runs]
    if len({variable.dtype.kind for variable in decoded}) > 1:
        decoded = [decode(run, use_cftime=True) for run in runs]

    def meaning(variable: xr.Variable) -> Any:
        if variable.dtype.kind == "O" and variable.size:
            return getattr(variable.values.flat[0], "calendar", None)
        return variable.attrs.get("units") if has_time_units(variable) else variable.dtype.kind == "M"

    for variable, run, file in zip(decoded, runs, starts, strict=True):
        if meaning(variable) != meaning(decoded[0]):
            raise InputError(
                f"{name!r} is counted as {runs[0].clock} in {starts[0]} but as {run.clock} in {file}, "
                "and the two cannot be compared: convert the files to one calendar and origin"
            )
    values = _concatenated([variable.values for variable in decoded], axis)
    # Joined numbers take the widest dtype, so each file's own must be told apart.
    codings = {(piece.clock, piece.values.dtype): piece for piece in pieces if piece.values.dtype.kind == "f"}
    stored = [_coding(piece) for piece in codings.values() if has_time_units(piece)]
    encoding = (decoded[0].encoding if len(runs) == 1 else {}) | {STORED_AS: stored}
    return xr.Variable(pieces[0].dims, values, decoded[0].attrs, encoding)


def same(first: Label, second: Label) -> bool:
    """Equal, but for float32 rounding that is small beside the spacing of the values."""
    ours, theirs = first.values, second.values
    if ours.shape != theirs.shape or first.dims != second.dims:
        return False
    if has_time_units(first) and first.clock != second.clock:
        return bool(np.array_equal(decode(first).values, decode(second).values))
    if equal_values(ours, theirs).all():
        return True
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if "f" not in kinds or not kinds <= set("fiu"):
        return False
    distinct = np.unique(ours[np.isfinite(ours)]).astype(np.float64)
    tolerance = 1e-6 * np.abs(distinct).max(initial=0)
    if ours.ndim == 1 and distinct.size > 1:
        tolerance = min(tolerance, np.median(np.diff(distinct)) / 10)
    return bool(np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))
