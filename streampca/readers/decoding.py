"""Stored numbers into values: CF packing, missing values and valid ranges."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import ior
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import Array, Box, LazyArray, as_lazy, map_blocks, slabs
from streampca.readers.source import is_dask

CODING_ATTRS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_STORAGE_ATTRS = {*CODING_ATTRS, "valid_range", "valid_min", "valid_max", "coordinates", "_Encoding"}
_DEFAULT_FLOAT_FILL = 9.969209968386869e36
_HUGE, _HUGEST = 1e30, 1e45  # where that lies after a change of units
_DEFAULT_INTEGER_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
}
_CACHED_VALUES = 1 << 17
_CHECKED_AT_ONCE = 1 << 22  # larger arrays are checked block by block, in threads


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes that still hold once values are decoded."""
    return {name: value for name, value in attrs.items() if name not in _STORAGE_ATTRS}


def declares_missing(attrs: Mapping[Any, Any]) -> bool:
    return "_FillValue" in attrs or "missing_value" in attrs


def check_real(dtype: np.dtype[Any], what: str) -> None:
    if dtype.kind == "c":
        raise InputError(f"Complex data not supported: pass the real and imaginary parts of {what} apart")
    if dtype.kind not in "fiub":
        held = "text (bytes/strings)" if dtype.kind in "SUTO" else dtype
        raise InputError(f"{what} holds {held}, not numbers: convert it to numbers or leave it out")


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smaller of float32 and float64 that holds these values."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def default_fills(values: Array, what: str, *, either_sign: bool = False) -> Array | None:
    """Where floats hold NetCDF's default fill; None if nowhere. Refuses what looks like a scaled one."""
    # One reduction that writes nothing rules them out in nearly all data.
    if not values.size or not (
        np.fmax.reduce(values, axis=None) >= _HUGE
        or (either_sign and np.fmin.reduce(values, axis=None) <= -_HUGE)
    ):
        return None
    sizes = np.abs(values, dtype=np.float64)
    fills = np.abs(sizes - _DEFAULT_FLOAT_FILL) <= 1e-6 * _DEFAULT_FLOAT_FILL  # text has fewer digits
    huge = values[(sizes >= _HUGE) & (sizes < _HUGEST) & ~fills]
    # Measurements of that size would differ from one another, or have neighbours just below them.
    if not huge.size or huge.min() < 0 < huge.max():
        return np.asarray(fills)
    alone = not (sizes[~fills] >= _HUGEST).any() and sizes[sizes < _HUGE].max(initial=0) < 1e-12 * _HUGE
    if alone and (2 * len(np.unique(huge)) <= huge.size or 1000 * huge.size < sizes.size):
        raise InputError(
            f"{what} holds {huge[0]:.3g}, which looks like a fill value that was never masked: "
            "replace it with NaN, as in data.where(abs(data) < 1e30), or change the units if it is real"
        )
    return np.asarray(fills)


@dataclass(frozen=True)
class Coding:
    """How one variable of one file is stored. Bounds and fills are in stored units.

    Attributes:
        what: the variable, for messages.
        tolerance: how near to a fill a value counts as one, where another library has unpacked it.
        gaps: whether values may be missing for some other reason, so that they must be floats.
        computed: whether arithmetic may have changed the stored values.
        doubt: where it may have, how far outside the bounds a value must lie to be certainly invalid.
        out_of_range: gains an item once a value has been masked for the bounds alone.
    """

    stored: np.dtype[Any]
    what: str = "the data"
    fills: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None
    scale: float = 1.0
    offset: float = 0.0
    tolerance: float = 0.0
    gaps: bool = False
    computed: bool = False
    doubt: float = 0.0
    out_of_range: set[bool] = field(default_factory=set, compare=False, repr=False)

    @property
    def bounded(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def masks(self) -> bool:
        return bool(self.fills) or self.bounded

    @property
    def packed(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.packed:
            return np.dtype(np.float64)
        keeps_integers = self.stored.kind in "iu" and not self.masks and not self.gaps
        return self.stored if keeps_integers else float_type(self.stored)

    @property
    def step(self) -> float:
        """Between neighbouring values that are packed into integers; else 0."""
        return abs(self.scale) if self.packed and self.stored.kind in "iu" else 0.0

    @property
    def bounds(self) -> tuple[float, float]:
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    @property
    def gap_hint(self) -> str:
        """A sentence for the error about gaps, if this coding may have made them."""
        if self.out_of_range:
            low, high = sorted(bound * self.scale + self.offset for bound in self.bounds)
            return (
                f"Values of {self.what} outside its valid_range, {low:.4g} to {high:.4g}, count as missing: "
                "open the data with valid_range=False to keep them."
            )
        if 0 in self.fills:
            return f"The fill value of {self.what} is 0, so zeros are missing: if they are data, change it."
        return ""

    def unpacked(self, dtype: np.dtype[Any]) -> Coding:
        """The same masks, for values that another library has unpacked into `dtype`."""

        def unpack(number: float) -> float:
            return number * self.scale + self.offset

        step = abs(self.scale) if self.stored.kind in "iu" else 0.0
        rounding = 4 * float(np.finfo(dtype).eps) * self.packed
        fills, (low, high) = tuple(map(unpack, self.fills)), sorted(map(unpack, self.bounds))
        # An integer's bound lies half-way to the first value that it excludes.
        if self.stored.kind in "iu":
            whole = (np.ceil(self.bounds[0]), np.floor(self.bounds[1]))
            low, high = sorted(float(unpack(bound)) for bound in whole)
        return Coding(
            dtype,
            self.what,
            fills,
            low - (step / 2 or rounding * abs(low)) if np.isfinite(low) else None,
            high + (step / 2 or rounding * abs(high)) if np.isfinite(high) else None,
            tolerance=max(step / 2, rounding / 4 * max(map(abs, fills), default=0)),
        )

    def missing(self, raw: Array) -> Array | None:
        tests = [
            np.abs(raw - fill) <= self.tolerance if self.tolerance else raw == fill for fill in self.fills
        ]
        if raw.dtype.kind == "f" and raw.itemsize >= 4:
            # Where huge numbers are masked as it is, only the default fill itself needs finding.
            if self.high is None and not any(fill >= _HUGE for fill in self.fills):
                found = default_fills(raw, self.what, either_sign=self.computed)
                tests += [] if found is None else [found]
            elif _DEFAULT_FLOAT_FILL not in self.fills and np.fmax.reduce(raw, axis=None) >= _HUGE:
                tests.append(raw == _DEFAULT_FLOAT_FILL)
        filled: Array | None = reduce(ior, tests) if tests else None
        return self._with_invalid(raw, filled) if self.bounded else filled

    def _with_invalid(self, raw: Array, filled: Array | None) -> Array:
        low, high = self.bounds
        missing: Array = raw < low if self.high is None else raw > high
        if self.low is not None and self.high is not None:
            missing |= raw < low
        if filled is not None:
            missing |= filled
        if np.count_nonzero(missing) > (0 if filled is None else np.count_nonzero(filled)):
            self.out_of_range.add(True)
            if self.doubt:
                self._refuse_doubtful(raw[missing if filled is None else missing & ~filled])
        return missing

    def _refuse_doubtful(self, outside: Array) -> None:
        low, high = self.bounds
        if (near := outside[(outside >= low - self.doubt) & (outside <= high + self.doubt)]).size:
            raise InputError(
                f"{self.what} holds {near[0]:g}, outside its valid_range, but arithmetic may have left that "
                "attribute out of date: pass sp.open(data, valid_range=False) to keep every value, or "
                "compute from sp.open(path) or engine='streampca', which mask invalid values first"
            )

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


def _one_number(attrs: Mapping[Any, Any], name: str, what: str, default: float) -> float:
    values = np.unique(_numbers(attrs, name, what))
    if len(values) > 1 or not np.isfinite(values).all():
        raise InputError(
            f"{name} of {what} must be one finite number, but is {np.array2string(values, threshold=6)}: "
            "unpack the values yourself, and leave the attribute out"
        )
    return float(next(iter(values), default))


def _given_bounds(attrs: Mapping[Any, Any], what: str) -> list[Array]:
    """The least and the greatest valid value, each in an array that is empty where it is not stated."""
    both = _numbers(attrs, "valid_range", what)
    if both.size == 2:
        return [both[:1], both[1:]]
    return [_numbers(attrs, name, what)[:1] for name in ("valid_min", "valid_max")]


def _stored_type(dtype: np.dtype[Any], attrs: Mapping[Any, Any], what: str) -> np.dtype[Any]:
    """NetCDF3 has only signed integers, so attributes say which are meant to be unsigned."""
    if dtype.kind in "iu" and (unsigned := str(attrs.get("_Unsigned")).lower()) in ("true", "false"):
        return np.dtype(f"{'u' if unsigned == 'true' else 'i'}{dtype.itemsize}")
    if dtype == np.int8:
        low, high = _given_bounds(attrs, what)
        if high.dtype.kind in "iu" and high.tolist() > [127] and not (low < 0).any():
            return np.dtype(np.uint8)
    return dtype


def _in_stored_units(bounds: list[Any], stored: np.dtype[Any], scale: float, offset: float) -> list[Any]:
    """Float bounds on packed integers are in unpacked units, unless only packed ones make sense."""
    if stored.kind not in "iu" or not scale or (scale, offset) == (1, 0) or float not in map(type, bounds):
        return bounds
    limits, given = np.iinfo(stored), [bound for bound in bounds if bound is not None]
    span = float(limits.max) - float(limits.min)
    if all(limits.min <= bound <= limits.max and bound == int(bound) for bound in given) and any(
        abs((bound - offset) / scale) > 2 * span for bound in given
    ):
        return bounds
    low, high = [None if b is None else (b - offset) / scale for b in bounds][:: 1 if scale > 0 else -1]
    # Half a step allows for the rounding.
    return [None if low is None else low - 0.5, None if high is None else high + 0.5]


def coding_of(
    dtype: np.dtype[Any], attrs: Mapping[Any, Any], what: str, *, valid_range: bool, netcdf: bool = False
) -> Coding:
    """Read the CF attributes. `netcdf` says that unwritten integers hold NetCDF's default fill."""
    check_real(dtype, what)
    dtype = dtype.newbyteorder("=")
    stored = _stored_type(dtype, attrs, what)
    declared = [_numbers(attrs, name, what) for name in ("_FillValue", "missing_value") if name in attrs]
    if netcdf and "_FillValue" not in attrs and dtype.str[1:] in _DEFAULT_INTEGER_FILLS:
        declared.append(np.array([_DEFAULT_INTEGER_FILLS[dtype.str[1:]]], dtype))
    fills = {
        fill for values in declared for fill in _as_stored(values, dtype, stored).tolist() if fill == fill
    }
    scale, offset = _one_number(attrs, "scale_factor", what, 1), _one_number(attrs, "add_offset", what, 0)
    bounds: list[Any] = [None, None]
    if valid_range:
        given = (_as_stored(bound, dtype, stored).tolist() for bound in _given_bounds(attrs, what))
        bounds = _in_stored_units([next(iter(bound), None) for bound in given], stored, scale, offset)
    return Coding(stored, what, tuple(fills), bounds[0], bounds[1], scale, offset)


class Decoded(LazyArray):
    """The values of a stored array."""

    def __init__(self, array: LazyArray, coding: Coding) -> None:
        self.array, self.coding = array, coding
        self.shape, self.dtype, self.remote, self.held = array.shape, coding.dtype, array.remote, array.held

    def read(self, box: Box) -> Array:
        if type(self.array).read is not LazyArray.read:  # it makes its own array, which seldom needs a copy
            return self.coding.decoded(self.array.read(box))
        return super().read(box)

    def read_into(self, box: Box, out: Array) -> None:
        if self.array.dtype == out.dtype:
            self.array.read_into(box, out)
            self.coding.decode(out, out)
        else:
            self.coding.decode(self.array.read(box), out)


def decoded(array: Any, coding: Coding) -> Any:
    """A field's array of any kind, with `coding` applied."""
    if coding.dtype == array.dtype and not coding.masks and not coding.packed:
        if array.dtype.kind != "f":
            return array
        if type(array) is np.ndarray and array.size <= _CHECKED_AT_ONCE and coding.missing(array) is None:
            return array
    return (
        map_blocks(array, coding.decoded, coding.dtype, coding)
        if is_dask(array)
        else Decoded(as_lazy(array), coding)
    )
