"""The header of a classic NetCDF file (CDF-1, 2 and 5).

The NetCDF library neither tells where a variable lies nor notices that a file is cut short.
"""

from __future__ import annotations

from math import prod
from typing import IO, Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.contiguous import Contiguous, c_strides, check_length
from streampca.readers.lazy import LazyArray
from streampca.readers.storage import File
from streampca.readers.stored import Listed, Stored, Variables

_TYPES = dict(enumerate(("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"), 1))


class _Header:
    def __init__(self, file: File, handle: IO[bytes]) -> None:
        self.file, self.handle, self.position = file, handle, 0
        version = self.take(4)[3]
        self.count_bytes, self.offset_bytes = (8 if version == 5 else 4), (4 if version == 1 else 8)

    def take(self, size: int) -> bytes:
        padded = size + -size % 4
        self.position += padded
        check_length(self.file, self.position)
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


class _Variable(Stored):
    netcdf = True

    def __init__(self, header: _Header, dimensions: list[tuple[str, int]], n_records: int) -> None:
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
        return Contiguous(self.file, self.offset, self.shape, self.dtype, self.strides)


def netcdf3_variables(file: File, group: str | None = None) -> Variables:
    if group and group != "/":
        raise InputError(f"{file.name} is NetCDF3, which has no groups: leave out group={group!r}")
    with file.open() as handle:
        header = _Header(file, handle)
        n_records = header.number()
        dimensions = [(header.name(), header.number()) for _ in header.entries()]
        attrs = header.attrs()
        variables = [_Variable(header, dimensions, n_records) for _ in header.entries()]
    recorded = [variable for variable in variables if variable.in_records]
    if len(recorded) > 1:  # a lone record variable is not padded
        record = sum(variable.strides[0] + -variable.strides[0] % 4 for variable in recorded)
        for variable in recorded:
            variable.strides = (record, *variable.strides[1:])
    check_length(file, max((variable.end for variable in variables), default=0))
    return Listed({variable.name: variable for variable in variables}, attrs)
