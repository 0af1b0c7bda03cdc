"""Uncompressed arrays at a known offset in a file, and the two formats made of them: .npy and NetCDF3.

The NetCDF3 header (CDF-1, 2 and 5) is parsed here because the NetCDF library neither gives a variable's
offset nor notices that a file is truncated.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from streampca.errors import InputError
from streampca.readers.decoding import check_real
from streampca.readers.filesystem import Fetch, File
from streampca.readers.lazy import SCRATCH_BYTES, LazyArray, Region, index_along
from streampca.readers.variables import DictGroup, Group, StoredVariable, bare_dims, refuse_group
from streampca.typing import Array

# Reading through a gap this short costs less than another request.
_LOCAL_GAP, _REMOTE_GAP = 16 << 10, 1 << 20
_TYPES = dict(enumerate(("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"), 1))


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _check_length(file: File, needed: int) -> None:
    if file.size < needed:
        raise InputError(
            f"{file.name} is truncated: it has {file.size} bytes of {needed}; copy or download it again"
        )


class ContiguousArray(LazyArray):
    """A strided array in a file. It uses plain reads: a memory map's pages would count as our memory."""

    def __init__(
        self, file: File, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
    ) -> None:
        self.file, self.offset, self.stored, self.strides = file, offset, dtype, strides
        self.shape, self.dtype, self.remote = shape, dtype.newbyteorder("="), file.remote

    def read_into(self, region: Region, out: Array) -> None:
        start = self.offset + sum(
            span.start * stride for span, stride in zip(region, self.strides, strict=True)
        )
        self.file.read_ranges(self._read_span, self._spans(start, out))

    def _is_direct(self, out: Array) -> bool:
        """Whether `out` has the file's layout, so that bytes can be read straight into it."""
        steps = zip(out.shape, out.strides, self.strides, strict=True)
        return out.flags.c_contiguous and all(size == 1 or ours == theirs for size, ours, theirs in steps)

    def _spans(self, start: int, out: Array) -> Iterator[tuple[int, int, Array]]:
        """Halve a region until each piece is worth one read. Yields its offset, size and target."""
        steps = [stride * (size > 1) for size, stride in zip(out.shape, self.strides, strict=True)]
        span = out.itemsize + sum((size - 1) * step for size, step in zip(out.shape, steps, strict=True))
        dense = span <= 2 * out.nbytes or max(steps) <= (_REMOTE_GAP if self.remote else _LOCAL_GAP)
        if (dense and span <= SCRATCH_BYTES) or (not self.remote and self._is_direct(out)):
            yield start, span, out
            return
        axis = steps.index(max(steps))
        half = out.shape[axis] // 2
        yield from self._spans(start, out[index_along(axis, slice(half))])
        yield from self._spans(start + half * steps[axis], out[index_along(axis, slice(half, None))])

    def _read_span(self, fetch: Fetch, piece: tuple[int, int, Array]) -> None:
        start, span, out = piece
        if self._is_direct(out) and (self.stored.isnative or span > SCRATCH_BYTES):
            flat = out.reshape(-1)
            fetch(start, span, flat.view(np.uint8))
            if not self.stored.isnative:
                flat[...] = flat.view(self.stored)  # far quicker than byteswap
        else:
            out[...] = np.ndarray(out.shape, self.stored, fetch(start, span), strides=self.strides)


def read_npy_header(handle: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape of a .npy file's array, whether it is in Fortran order, and its dtype."""
    version = npy.read_magic(handle)
    return (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(handle)


class _NpyVariable(StoredVariable):
    """The array of a .npy file."""

    named = False

    def __init__(self, file: File) -> None:
        with file.open() as handle:
            self.shape, self.fortran, self.dtype = read_npy_header(handle)
            self.offset = handle.tell()
        self.file, self.what, self.dims, self.attrs = file, file.name, bare_dims(len(self.shape)), {}
        check_real(self.dtype, file.name)
        _check_length(file, self.offset + prod(self.shape) * self.dtype.itemsize)

    def raw(self) -> LazyArray:
        order = -1 if self.fortran else 1
        strides = c_strides(self.shape[::order], self.dtype.itemsize)[::order]
        return ContiguousArray(self.file, self.offset, self.shape, self.dtype, strides)


@contextmanager
def open_npy(file: File, group: str | None) -> Iterator[Group]:
    """Open a .npy file, whose one array is named "data"."""
    yield DictGroup({"data": _NpyVariable(file)})


class _Netcdf3Header:
    """Reads the items of a NetCDF3 header in order. Each is big-endian and padded to four bytes."""

    def __init__(self, file: File, handle: IO[bytes]) -> None:
        self.file, self.handle, self.position = file, handle, 0
        version = self.take(4)[3]
        self.count_bytes, self.offset_bytes = (8 if version == 5 else 4), (4 if version == 1 else 8)

    def take(self, size: int) -> bytes:
        padded = size + -size % 4
        self.position += padded
        _check_length(self.file, self.position)
        return self.handle.read(padded)[:size]

    def number(self, size: int = 0) -> int:
        return int.from_bytes(self.take(size or self.count_bytes))

    def name(self) -> str:
        return self.take(self.number()).decode(errors="replace")

    def entries(self) -> range:
        self.take(4)
        return range(self.number())

    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self.number(4)])

    def attrs(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for _ in self.entries():
            name, dtype = self.name(), self.dtype()
            data = self.take(self.number() * dtype.itemsize)
            if dtype.kind == "S":
                attrs[name] = data.rstrip(b"\0").decode(errors="replace")
            else:
                values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
                attrs[name] = values[0] if values.size == 1 else values
        return attrs


class _Netcdf3Variable(StoredVariable):
    """A variable of a NetCDF3 file, parsed from the header's next entry."""

    netcdf = True

    def __init__(self, header: _Netcdf3Header, dimensions: list[tuple[str, int]], n_records: int) -> None:
        self.file, self.name = header.file, header.name()
        self.what = f"{self.name!r} in {self.file.name}"
        own = [dimensions[header.number()] for _ in range(header.number())]
        self.dims = tuple(name for name, _ in own)
        self.shape = tuple(size or n_records for _, size in own)
        self.in_records = bool(own) and own[0][1] == 0
        self.attrs, self.dtype = header.attrs(), header.dtype()
        header.number()  # the stated size overflows for large variables
        self.offset = header.number(header.offset_bytes)
        self.strides = c_strides(self.shape, self.dtype.itemsize)

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + last + self.dtype.itemsize if prod(self.shape) else 0

    def raw(self) -> LazyArray:
        return ContiguousArray(self.file, self.offset, self.shape, self.dtype, self.strides)


def read_netcdf3_header(file: File) -> Group:
    """The variables of a NetCDF3 file. Raises if the file is truncated."""
    with file.open() as handle:
        header = _Netcdf3Header(file, handle)
        n_records = header.number()
        dimensions = [(header.name(), header.number()) for _ in header.entries()]
        attrs = header.attrs()
        variables = [_Netcdf3Variable(header, dimensions, n_records) for _ in header.entries()]
    recorded = [variable for variable in variables if variable.in_records]
    if len(recorded) > 1:  # a lone record variable is not padded
        record = sum(variable.strides[0] + -variable.strides[0] % 4 for variable in recorded)
        for variable in recorded:
            variable.strides = (record, *variable.strides[1:])
    _check_length(file, max((variable.end for variable in variables), default=0))
    return DictGroup({variable.name: variable for variable in variables}, attrs)


@contextmanager
def open_netcdf3(file: File, group: str | None) -> Iterator[Group]:
    """Open a classic NetCDF file."""
    refuse_group(file, "NetCDF3", group)
    yield read_netcdf3_header(file)
