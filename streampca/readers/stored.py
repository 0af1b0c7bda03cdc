"""A variable as a file holds it: the one shape into which every array format is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from streampca.readers.decoding import Coding, Decoded, coding_of
from streampca.readers.lazy import Array, LazyArray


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

    def raw(self) -> LazyArray:
        """The stored numbers, readable after the file is closed."""
        raise NotImplementedError

    def load(self) -> Array:
        return self.raw()[...]

    def coding(self, valid_range: bool) -> Coding:
        return coding_of(self.dtype, self.attrs, self.what, valid_range=valid_range, netcdf=self.netcdf)

    def values(self, coding: Coding, absent_chunks: str | None) -> tuple[LazyArray, int]:
        """The decoded array, and how many of its chunks are absent."""
        return Decoded(self.raw(), coding), 0

    def stamp(self) -> str:
        """Changes when the variable is rewritten, in formats where the file's own stamp does not."""
        return ""
