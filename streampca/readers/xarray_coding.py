"""What is left to decode in an xarray variable, so that it gives the values that its path would.

xarray masks neither `valid_range` nor NetCDF's default fill. Arithmetic drops a variable's encoding, and
keeps its attributes although they may no longer hold.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.readers.decoding import Coding, coding_of
from streampca.readers.lazy import Array
from streampca.readers.member import open_variables
from streampca.readers.origins import Origins
from streampca.readers.source import is_dask
from streampca.readers.storage import File, describe, wrap_io_errors
from streampca.readers.stored import Stored

DECODED = "sources"  # the key of the encoding by which streampca marks what it has decoded
_PACKING = ("scale_factor", "add_offset")
_RANGE = ("valid_range", "valid_min", "valid_max")
_NOT_NETCDF = ("compressors", "rasterio_dtype", "filter_by_keys")  # keys that other engines set
_PROBED_VALUES, _PROBED_FILES = 1 << 16, 32
_FLAGS = 8  # different values that may mark invalid data
_SPREADS = 50  # interquartile ranges from the median, within which no value is suspect
_OPEN_DECODED = "open the files with sp.open or engine='streampca'"


def as_read(variable: xr.Variable) -> bool:
    """Whether a variable has only been selected or joined since it was read."""
    return "dtype" in variable.encoding or DECODED in variable.encoding


def _only(attrs: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: attrs[name] for name in names if name in attrs}


def coding_left(
    name: str, variable: xr.Variable, array: Any, valid_range: bool, *, untouched: bool
) -> Coding:
    """`array` holds the variable's values, as a field would. It is `untouched` if no arithmetic shows."""
    what, attrs, encoding = repr(name), variable.attrs, variable.encoding
    stored = np.dtype(encoding.get("dtype", variable.dtype))
    still_packed = coding_of(array.dtype, _only(attrs, _PACKING), what, valid_range=False).packed
    if still_packed and variable.dtype.kind == "f" and not (as_read(variable) and stored.kind == "f"):
        raise InputError(
            f"{what} holds floats, but has the attributes of packed data, so it may or may not have been "
            "unpacked: if it has, delete its scale_factor and add_offset; if not, apply xarray.decode_cf"
        )
    netcdf = "dtype" in encoding and not _only(encoding, (*_NOT_NETCDF, DECODED, "_FillValue"))
    coding = coding_of(array.dtype, attrs, what, valid_range=valid_range, netcdf=netcdf)
    packing = _only(encoding, (*_PACKING, "_Unsigned"))
    if "dtype" in encoding and not still_packed and stored.kind in "fiu" and (packing or stored.kind != "f"):
        original = coding_of(
            stored, _only(attrs, _RANGE) | packing, what, valid_range=valid_range, netcdf=netcdf
        )
        if array.dtype.kind == "f":
            if original.stored.kind != stored.kind and "_Unsigned" not in packing:
                raise InputError(f"xarray read the unsigned bytes of {what} as signed: {_OPEN_DECODED}")
            original = original.unpacked(array.dtype)
        if original.stored == coding.stored:
            coding = replace(original, fills=tuple({*original.fills, *coding.fills}))
    coding = replace(coding, computed=not untouched)
    # Arithmetic in place keeps even the encoding.
    editable = coding.computed or getattr(array, "held", isinstance(array, np.ndarray))
    if not (coding.bounded and editable and not still_packed):
        return coding
    return _with_current_bounds(coding, array, attrs, lambda: _file_has_invalid(name, encoding.get("source")))


def _probe(array: Any) -> Array:
    """Some values from the start, the middle and the end."""
    if is_dask(array):
        places = {tuple((n - 1) * half // 2 for n in array.numblocks) for half in range(3)}
        blocks = (array[tuple(map(_block_span, array.chunks, at))] for at in sorted(places))
        return np.concatenate([_probe(block.compute()) for block in blocks])
    steps = [1 + int(size / _PROBED_VALUES ** (1 / array.ndim)) for size in array.shape]
    values = (
        array if isinstance(array, np.ndarray) else array[: 1 + _PROBED_VALUES // max(1, array.shape[-1])]
    )
    return np.asarray(values[tuple(slice(None, None, step) for step in steps)], np.float64).ravel()


def _block_span(lengths: tuple[int, ...], number: int) -> slice:
    return slice(sum(lengths[:number]), sum(lengths[: number + 1]))


def _with_current_bounds(
    coding: Coding, array: Any, attrs: Any, file_has_invalid: Callable[[], bool]
) -> Coding:
    """Bounds that hold whether or not arithmetic has moved the values since they were stated."""
    (low, high), actual = coding.bounds, np.ravel(attrs.get("actual_range", ()))
    if (
        coding.computed
        and actual.size == 2
        and actual.dtype.kind in "fiu"
        and low <= min(actual) <= max(actual) <= high
    ):
        return replace(coding, low=None, high=None)  # the file had no invalid value
    values = _probe(array)
    values = values[np.isfinite(values) & ~np.isin(values, coding.fills)]
    outside = values[(values < low) | (values > high)]
    if values.size and values.min() < values.max() and outside.size == values.size:
        # They have all moved. Whatever marked an invalid value still lies far from the rest.
        first, median, third = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
        reach = max(high - low if high - low < np.inf else 0, _SPREADS * (third - first)) or np.inf
        return replace(coding, low=median - reach, high=median + reach, doubt=reach)
    # Flags take few values, and faulty measurements are rare. Anything else must be in the file too.
    doubtful = coding.computed or (
        len(np.unique(outside)) > _FLAGS + values.size // 200 and not file_has_invalid()
    )
    return replace(coding, doubt=high - low or np.inf) if doubtful else coding


def _file_has_invalid(name: str, path: Any) -> bool:
    """Whether the start of a variable in a local file has several values outside its valid range."""
    if not isinstance(path, str) or not os.path.exists(path):
        return False
    file = describe(path, None, path)
    for _, stored in _stored_variables(file, file.format(), [name]):
        raw = stored.raw()[: 1 + _PROBED_VALUES // max(1, prod(stored.shape[1:]))]
        invalid = np.isnan(stored.coding(True).decoded(raw)) & ~np.isnan(stored.coding(False).decoded(raw))
        return len(np.unique(raw[invalid])) > _FLAGS
    return False


def _stored_variables(file: File, kind: str, names: Any) -> Iterator[tuple[str, Stored]]:
    with suppress(InputError), wrap_io_errors(file.name), open_variables(file, kind, None) as variables:
        for name in variables:
            if name in names and len(variables[name].dims) > 1 and variables[name].dtype.kind in "fiu":
                yield name, variables[name]


def check_files(
    variable: xr.Variable, origins: Origins, netcdf: dict[File, str], what: str, *, untouched: bool
) -> None:
    """Refuse a lazy array whose files hold missing values that it can no longer tell from data.

    Joining files keeps the encoding of the first only. The ends of some files are looked at.
    """
    files = list(netcdf.items())
    if DECODED in variable.encoding or (untouched and len(files) < 2):
        return
    firsts: dict[Any, Coding] = {}
    for file, kind in files[:: 1 + len(files) // _PROBED_FILES] + files[-1:]:
        for name, stored in _stored_variables(file, kind, origins.words):
            coding = stored.coding(True)
            first = firsts.setdefault(name, coding)
            repacked = (coding.scale, coding.offset) != (first.scale, first.offset)
            if (repacked and _only(variable.attrs, _PACKING)) or (
                (repacked or not untouched) and _hides_missing(stored, coding)
            ):
                raise InputError(
                    f"xarray has not decoded {stored.what} in full, and {what} no longer tells how to: "
                    f"{_OPEN_DECODED}, or pass sp.open(data, valid_range=False) to take it as it is"
                )
        if not any(each.stored.kind in "iu" for each in firsts.values()):
            return


def _hides_missing(stored: Stored, coding: Coding) -> bool:
    """Whether the first or last step has integers that are missing, and that xarray leaves as numbers."""
    declared = coding_of(stored.dtype, stored.attrs, stored.what, valid_range=False)
    ours = coding if coding.packed else stored.coding(False)  # other ranges are still in the values' units
    if stored.dtype.kind == "f" or (ours.fills == declared.fills and not ours.bounded) or not stored.shape[0]:
        return False
    steps = (stored.raw()[step] for step in (0, -1))
    return any(np.isnan(ours.decoded(raw)).sum() > np.isnan(declared.decoded(raw)).sum() for raw in steps)
