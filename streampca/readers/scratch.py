"""Scratch space for values that must be rearranged before they can be read by region."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import dask
import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import LazyArray, Region
from streampca.typing import Array

T = TypeVar("T")


def temporary_directory() -> str:
    """The folder for scratch files: Dask's `temporary-directory`, or else the system's. It may be absent."""
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def made_temporary_directory() -> str:
    """The `temporary_directory`, which is created if need be."""
    os.makedirs(folder := temporary_directory(), exist_ok=True)
    return folder


class Once(Generic[T]):
    """A function whose result is kept. It runs once however many threads call it, and anew in a copy."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.function, self.lock, self.results = function, threading.Lock(), list[T]()

    def __call__(self) -> T:
        with self.lock:
            if not self.results:
                self.results.append(self.function())
        return self.results[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (self.function,)


class ScratchFile:
    """A nameless file in Dask's temporary directory, made on first use. It holds any number of vectors."""

    def __init__(self) -> None:
        self.lock, self.size = threading.Lock(), 0
        self.handle: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ScratchFile, ()

    def allocate(self, length: int, dtype: np.dtype[Any]) -> ScratchVector:
        with self.lock:
            vector = ScratchVector(self, self.size, length, dtype)
            self.size += length * dtype.itemsize
        return vector

    @contextmanager
    def at(self, offset: int) -> Iterator[Any]:
        """The open file at this position, for one thread at a time."""
        with self.lock:
            try:
                if self.handle is None:
                    self.handle = tempfile.TemporaryFile(dir=made_temporary_directory())  # noqa: SIM115
                    weakref.finalize(self, self.handle.close)
                self.handle.seek(offset)
                yield self.handle
            except OSError as error:
                raise InputError(
                    f"cannot write the scratch copy of a sparse matrix ({error.strerror}): point Dask's "
                    f"`temporary-directory` at a disk with {self.size / 1e6:,.0f} MB free"
                ) from error


class ScratchVector(LazyArray):
    """A vector in a scratch file. Each part must be written before it is read."""

    portable = False

    def __init__(self, scratch: ScratchFile, offset: int, length: int, dtype: np.dtype[Any]) -> None:
        self.scratch, self.offset, self.shape, self.dtype = scratch, offset, (length,), dtype

    def write(self, start: int, values: Array) -> None:
        with self.scratch.at(self.offset + start * self.dtype.itemsize) as handle:
            handle.write(np.ascontiguousarray(values, self.dtype).data)

    def read_into(self, region: Region, out: Array) -> None:
        with self.scratch.at(self.offset + region[0].start * self.dtype.itemsize) as handle:
            handle.readinto(out.data)
