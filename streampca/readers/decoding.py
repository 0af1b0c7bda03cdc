"""Decoding stored numbers by the CF conventions: packing, missing values and valid ranges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import ior
from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import LazyArray, Region, as_lazy, block_keys, is_dask, map_blocks
from streampca.typing import Array

CODING_ATTRS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
_STORAGE_ATTRS = {*CODING_ATTRS, *RANGE_ATTRS, "coordinates", "_Encoding"}
_DEFAULT_FLOAT_FILL = 9.969209968386869e36
_HUGE, _HUGE_LIMIT = 1e30, 1e45  # the range in which that may lie after a change of units
_DEFAULT_INTEGER_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
}
_CACHED_VALUES = 1 << 18  # in smaller blocks, threads spend their time handing over the GIL
_CHECKED_AT_ONCE = 1 << 22  # larger arrays are checked block by block, in threads


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """The attributes that still hold once values are decoded."""
    return {name: value for name, value in attrs.items() if name not in _STORAGE_ATTRS}


def declares_missing(attrs: Mapping[Any, Any]) -> bool:
    return "_FillValue" in attrs or "missing_value" in attrs


def check_real(dtype: np.dtype[Any], what: str) -> None:
    """Raise unless a dtype holds real numbers or booleans."""
    if dtype.kind == "c":
        raise InputError(
            f"Complex data not supported: pass the real and imaginary parts of {what} apart, or give it to "
            "HilbertPCA as a NumPy, Dask or xarray array"
        )
    if dtype.kind not in "fiub":
        found = "text (bytes/strings)" if dtype.kind in "SUTO" else dtype
        raise InputError(f"{what} holds {found}, not numbers: convert it to numbers or leave it out")


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smaller of float32 and float64 that holds these values."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def default_fills(values: Array, what: str, *, either_sign: bool = False) -> Array | None:
    """A mask of NetCDF's default fill value, or None if no value is that large.

    Raises if the values seem to hold a fill value that arithmetic has changed.
    """
    # One reduction that writes nothing rules them out in nearly all data.
    if not values.size or not (
        np.fmax.reduce(values, axis=None) >= _HUGE
        or (either_sign and np.fmin.reduce(values, axis=None) <= -_HUGE)
    ):
        return None
    sizes = np.abs(values, dtype=np.float64)
    fills = np.abs(sizes - _DEFAULT_FLOAT_FILL) <= 1e-6 * _DEFAULT_FLOAT_FILL  # text has fewer digits
    huge = values[(sizes >= _HUGE) & (sizes < _HUGE_LIMIT) & ~fills]
    # Measurements of that size would differ from one another, or have neighbours just below them.
    if not huge.size or huge.min() < 0 < huge.max():
        return np.asarray(fills)
    alone = not (sizes[~fills] >= _HUGE_LIMIT).any() and sizes[sizes < _HUGE].max(initial=0) < 1e-12 * _HUGE
    if alone and (2 * len(np.unique(huge)) <= huge.size or 1000 * huge.size < sizes.size):
        raise InputError(
            f"{what} holds {huge[0]:.3g}, which looks like a fill value that was never masked: "
            "replace it with NaN, as in data.where(abs(data) < 1e30), or change the units if it is real"
        )
    return np.asarray(fills)


@dataclass(frozen=True)
class Coding:
    """How one variable of one file is stored, and the means to decode it.

    Attributes
    ----------
    stored : numpy.dtype
        The dtype of the stored numbers.
    what : str
        The variable, for messages.
    fills : tuple
        The stored numbers that mean a missing value.
    low, high : number or None
        The valid range, in stored units.
    scale, offset : float
        A value is ``stored * scale + offset``.
    tolerance : float
        How near a number must be to a fill to count as one, if another library has unpacked it.
    computed : bool
        Whether arithmetic may have changed the stored numbers.
    margin : float
        If the valid range may be out of date, values within this distance outside it raise an error.
    out_of_range : set
        Not empty once a value has been masked for the valid range alone. Decoding adds to it.
    """

    stored: np.dtype[Any]
    what: str = "the data"
    fills: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None
    scale: float = 1.0
    offset: float = 0.0
    tolerance: float = 0.0
    computed: bool = False
    margin: float = 0.0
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
        """The dtype of the decoded values."""
        if self.packed:
            return np.dtype(np.float64)
        keeps_integers = self.stored.kind in "iu" and not self.masks
        return self.stored if keeps_integers else float_type(self.stored)

    @property
    def step(self) -> float:
        """The spacing of values that are packed into integers; else 0."""
        return abs(self.scale) if self.packed and self.stored.kind in "iu" else 0.0

    @property
    def bounds(self) -> tuple[float, float]:
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    @property
    def gap_hint(self) -> str:
        """A sentence for the error about missing values, if this coding may have caused them."""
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
        """A mask of the stored numbers that are missing, or None if there is nothing to test for."""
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
            if self.margin:
                self._check_ambiguous(raw[missing if filled is None else missing & ~filled])
        return missing

    def _check_ambiguous(self, outside: Array) -> None:
        low, high = self.bounds
        if (near := outside[(outside >= low - self.margin) & (outside <= high + self.margin)]).size:
            raise InputError(
                f"{self.what} holds {near[0]:g}, outside its valid_range, but arithmetic may have left that "
                "attribute out of date: pass sp.open(data, valid_range=False) to keep every value, or "
                "compute from sp.open(path) or engine='streampca', which mask invalid values first"
            )

    def _is_identity(self, raw: Array) -> bool:
        return raw.dtype == self.dtype and not self.masks and not self.packed and self.missing(raw) is None

    def decode(self, raw: Array, out: Array) -> None:
        """Decode into `out`, which may be `raw` itself, in blocks that fit in the processor's cache."""
        if raw.dtype.kind != self.stored.kind:
            raw = raw.view(self.stored)
        if raw is out and self._is_identity(raw):
            return
        for key in block_keys(out.shape, _CACHED_VALUES):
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
        """The decoded values. `raw` is not modified, and is itself returned if it needs no decoding."""
        if not raw.size:
            return raw.astype(self.dtype)
        if self._is_identity(raw):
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
    """The dtype that the numbers are meant to have. NetCDF3 marks unsigned integers by attributes."""
    if dtype.kind in "iu" and (unsigned := str(attrs.get("_Unsigned")).lower()) in ("true", "false"):
        return np.dtype(f"{'u' if unsigned == 'true' else 'i'}{dtype.itemsize}")
    if dtype == np.int8:
        low, high = _given_bounds(attrs, what)
        if high.dtype.kind in "iu" and high.tolist() > [127] and not (low < 0).any():
            return np.dtype(np.uint8)
    return dtype


def _in_stored_units(bounds: list[Any], stored: np.dtype[Any], scale: float, offset: float) -> list[Any]:
    """Convert a valid range to stored units.

    Float bounds on packed integers are taken as unpacked, unless they make sense only as packed ones.
    """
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
    """The coding that CF attributes describe. With `netcdf`, NetCDF's default integer fill is missing."""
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


class DecodedArray(LazyArray):
    """An array of stored numbers, decoded as it is read."""

    def __init__(self, array: LazyArray, coding: Coding) -> None:
        self.array, self.coding = array, coding
        self.shape, self.dtype, self.remote, self.in_memory = (
            array.shape,
            coding.dtype,
            array.remote,
            array.in_memory,
        )

    def read(self, region: Region) -> Array:
        if type(self.array).read is not LazyArray.read:  # it makes its own array, which seldom needs a copy
            return self.coding.decoded(self.array.read(region))
        return super().read(region)

    def read_into(self, region: Region, out: Array) -> None:
        if self.array.dtype == out.dtype:
            self.array.read_into(region, out)
            self.coding.decode(out, out)
        else:
            self.coding.decode(self.array.read(region), out)


def apply_coding(array: Any, coding: Coding) -> Any:
    """Decode a NumPy, Dask or lazy array lazily. Returns the array itself if it needs no decoding."""
    if coding.dtype == array.dtype and not coding.masks and not coding.packed:
        if array.dtype.kind != "f" or getattr(array, "decodes_itself", False):
            return array
        if type(array) is np.ndarray and array.size <= _CHECKED_AT_ONCE and coding.missing(array) is None:
            return array
    return (
        map_blocks(array, coding.decoded, coding.dtype, coding)
        if is_dask(array)
        else DecodedArray(as_lazy(array), coding)
    )


def codings_in(arrays: Iterable[LazyArray]) -> list[Coding]:
    """The codings that these arrays apply themselves, leaving out those of their children."""
    return [array.coding for array in arrays if hasattr(array, "coding")]
