"""A variable as a file holds it: the one shape into which every array format is read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streampca.readers.decoding import Coding, Decoded, coding_of
from streampca.readers.lazy import Array, Box, LazyArray, Sliced
from streampca.readers.storage import wrap_io_errors
from streampca.readers.unwritten import FillValue


def bare_dims(ndim: int) -> tuple[str, ...]:
    """Names for the axes of an array that has none."""
    if ndim <= 2:
        return ("sample", "feature")[:ndim]
    return ("sample", *(f"feature_{axis}" for axis in range(ndim - 1)))


class Stored:
    """Subclasses set the attributes below and give `raw`. They are valid while their file is open.

    Attributes:
        what: the variable and its file, for messages.
        chunks: None where the values are contiguous.
        named: whether the file names the dimensions.
        netcdf: whether unwritten values hold NetCDF's default fill.
    """

    what: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    chunks: tuple[int, ...] | None = None
    named = True
    netcdf = False

    @property
    def may_lag(self) -> bool:
        """Whether it may be shorter than the other variables on an unlimited dimension."""
        return False

    def raw(self) -> LazyArray:
        """The stored numbers, readable after the file is closed."""
        raise NotImplementedError

    def load(self) -> Array:
        return self.raw()[...]

    def coding(self, valid_range: bool) -> Coding:
        return coding_of(self.dtype, self.attrs, self.what, valid_range=valid_range, netcdf=self.netcdf)

    def values(self, coding: Coding) -> LazyArray:
        return Decoded(self.raw(), coding)

    def fill_value(self, values: LazyArray, coding: Coding, sample_axis: int) -> FillValue | None:
        """What lost or unwritten parts would read as, if there may be any and it would pass for data."""
        return None

    def stamp(self) -> str:
        """Changes when the variable is rewritten, in formats where the file's own stamp does not."""
        return ""


class Variables(Mapping[str, Stored]):
    """The variables of a file, or of one group in it."""

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {}


class Listed(Variables):
    """Variables that are all known from the start."""

    def __init__(self, variables: Mapping[str, Stored], attrs: Mapping[str, Any] | None = None) -> None:
        self.variables, self.own_attrs = variables, attrs or {}

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.own_attrs

    def __getitem__(self, name: str) -> Stored:
        return self.variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)


class Foreign(Sliced):
    """An array that another library reads from storage. Whatever that raises is blamed on `what`."""

    def __init__(self, array: Any, what: str, *, portable: bool = True) -> None:
        super().__init__(array)
        self.what, self.portable = what, portable

    def read(self, box: Box) -> Array:
        with wrap_io_errors(self.what):
            return super().read(box)
