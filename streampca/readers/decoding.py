"""Stored numbers into values: CF packing, missing values and valid ranges."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import Array, Box, LazyArray, Sliced, slabs

CODING_ATTRS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_STORAGE_ATTRS = {*CODING_ATTRS, "valid_range", "valid_min", "valid_max", "coordinates", "_Encoding"}
_DEFAULT_FLOAT_FILL = 9.969209968386869e36
_DEFAULT_INTEGER_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
}
_CACHED_VALUES = 1 << 17


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes that still hold once values are decoded."""
    return {name: value for name, value in attrs.items() if name not in _STORAGE_ATTRS}


def check_real(dtype: np.dtype[Any], what: str) -> None:
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: pass the real and imaginary parts of {what} apart")
    if dtype.kind not in "fiub":
        held = "text (bytes/strings)" if dtype.kind in "SUTO" else dtype
        raise InputError(f"{what} holds {held}, not numbers: convert it to numbers or leave it out")


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smaller of float32 and float64 that holds these values."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


@dataclass(frozen=True)
class Coding:
    """How one variable of one file is stored. Bounds and fills are in stored units."""

    stored: np.dtype[Any]
    fills: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None
    scale: float = 1.0
    offset: float = 0.0
    default_fill: bool = False
    gaps: bool = False

    @property
    def masks(self) -> bool:
        return bool(self.fills) or self.low is not None or self.high is not None

    @property
    def packed(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.packed:
            return np.dtype(np.float64)
        keeps_integers = self.stored.kind in "iu" and not self.masks and not self.gaps
        return self.stored if keeps_integers else float_type(self.stored)

    def missing(self, raw: Array) -> Array | None:
        tests = [raw == fill for fill in self.fills]
        if self.low is not None:
            tests.append(raw < self.low)
        if self.high is not None:
            tests.append(raw > self.high)
        # One reduction that writes nothing rules out the default fill in nearly every file.
        if self.default_fill and np.fmax.reduce(raw, axis=None) >= _DEFAULT_FLOAT_FILL:
            tests.append(raw == _DEFAULT_FLOAT_FILL)
        for test in tests[1:]:
            tests[0] |= test
        return tests[0] if tests else None

    def _leaves(self, raw: Array) -> bool:
        return raw.dtype == self.dtype and not self.masks and not self.packed and self.missing(raw) is None

    def decode(self, raw: Array, out: Array) -> None:
        """Decode into `out`, which may be `raw` itself, in pieces that stay in the cache."""
        if raw.dtype.kind != self.stored.kind:
            raw = raw.view(self.stored)
        if raw is out and self._leaves(raw):
            return
        for key in slabs(out.shape, _CACHED_VALUES):
            stored, values = raw[key], out[key]
            missing = self.missing(stored)
            if raw is not out:
                values[...] = stored
            if self.packed:
                values *= self.scale
                values += self.offset
            if missing is not None and missing.any():
                np.copyto(values, np.nan, where=missing)

    def decoded(self, raw: Array) -> Array:
        """The values of `raw`, which is left as it is."""
        if not raw.size:
            return raw.astype(self.dtype)
        if self._leaves(raw):
            return raw
        out = np.empty(raw.shape, self.dtype)
        self.decode(raw, out)
        return out


def _numbers(attrs: Mapping[Any, Any], name: str, what: str) -> Array:
    values = np.ravel(attrs.get(name, ()))
    try:
        return values if values.dtype.kind in "fiu" else values.astype(np.float64)
    except ValueError:
        raise InputError(f"{name} of {what} is {attrs[name]!r}, not a number: mend the attribute") from None


def _as_stored(values: Array, dtype: np.dtype[Any], stored: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    return values.astype(stored) if stored != dtype and values.dtype.kind in "iu" else values


def coding_of(
    dtype: np.dtype[Any], attrs: Mapping[Any, Any], what: str, *, valid_range: bool, netcdf: bool = False
) -> Coding:
    """Read the CF attributes. `netcdf` says that unwritten integers hold NetCDF's default fill."""
    check_real(dtype, what)
    stored = dtype = dtype.newbyteorder("=")
    if dtype.kind in "iu" and (unsigned := str(attrs.get("_Unsigned")).lower()) in ("true", "false"):
        stored = np.dtype(f"{'u' if unsigned == 'true' else 'i'}{dtype.itemsize}")
    declared = [_numbers(attrs, name, what) for name in ("_FillValue", "missing_value") if name in attrs]
    if netcdf and "_FillValue" not in attrs and dtype.str[1:] in _DEFAULT_INTEGER_FILLS:
        declared.append(np.array([_DEFAULT_INTEGER_FILLS[dtype.str[1:]]], dtype))
    fills = {
        fill for values in declared for fill in _as_stored(values, dtype, stored).tolist() if fill == fill
    }
    scale = float(next(iter(_numbers(attrs, "scale_factor", what)), 1.0))
    offset = float(next(iter(_numbers(attrs, "add_offset", what)), 0.0))

    bounds: list[Any] = [None, None]
    if valid_range:
        both = _numbers(attrs, "valid_range", what)
        for side, name in enumerate(("valid_min", "valid_max")):
            given = both[side : side + 1] if both.size == 2 else _numbers(attrs, name, what)
            if given.size:
                bounds[side] = _as_stored(given, dtype, stored)[0].item()
        # Float bounds on packed integers are in unpacked units; half a step allows for the rounding.
        if dtype.kind != "f" and scale and (scale, offset) != (1, 0) and float in map(type, bounds):
            low, high = [None if b is None else (b - offset) / scale for b in bounds][
                :: 1 if scale > 0 else -1
            ]
            bounds = [None if low is None else low - 0.5, None if high is None else high + 0.5]
    default_fill = dtype.kind == "f" and dtype.itemsize >= 4 and _DEFAULT_FLOAT_FILL not in fills
    return Coding(stored, tuple(fills), bounds[0], bounds[1], scale, offset, default_fill)


class Decoded(LazyArray):
    """The values of a stored array."""

    def __init__(self, raw: LazyArray, coding: Coding) -> None:
        self.raw, self.coding = raw, coding
        self.shape, self.dtype, self.remote = raw.shape, coding.dtype, raw.remote
        self.dask_names = raw.dask_names

    def read(self, box: Box) -> Array:
        if isinstance(self.raw, Sliced):  # it makes its own array, which seldom needs a copy
            return self.coding.decoded(self.raw.read(box))
        return super().read(box)

    def read_into(self, box: Box, out: Array) -> None:
        if self.raw.dtype == out.dtype:
            self.raw.read_into(box, out)
            self.coding.decode(out, out)
        else:
            self.coding.decode(self.raw.read(box), out)
