"""Files into bytes. No handle outlives a call."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, Protocol, TypeVar

import numpy as np

from streampca.errors import InputError
from streampca.locations import redact
from streampca.readers.buffers import new_buffer
from streampca.readers.lazy import thread_map

T = TypeVar("T")

_HDF5 = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"CDF\x05": "netcdf3",
    _HDF5: "hdf5",
    b"\x93NUMPY": "npy",
    b"PAR1": "parquet",
}
_HUGE_PAGES = 1 << 22  # NumPy asks for huge pages from here on, which fill far faster than `bytes`
_HEAD_BYTES = 8
_NO_RANGES = "support range requests"  # in fsspec's error, which has no class of its own


class Fetch(Protocol):
    def __call__(self, offset: int, size: int, into: Any = None) -> Any: ...


@contextmanager
def wrap_io_errors(name: str) -> Iterator[None]:
    """Turn whatever a storage or format library raises into one line that names the file."""
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:
        reason = redact(" ".join(str(error).split()))[:300]
        remedy = "check that it can be reached and is not truncated or corrupt"
        fault = f"({type(error).__name__}: {reason}): {remedy}"
        if _NO_RANGES in reason:
            fault = "as its server ignores Range requests: download it, or use a server that honours them"
        # A remote error's own text and chain may hold a signed URL.
        raise InputError(f"cannot read {name} {fault}") from (None if "://" in name else error)


def is_listable(fs: Any) -> bool:
    """A web server lists no folders."""
    return fs is None or "http" not in fs.protocol


def changed(name: str) -> InputError:
    return InputError(
        f"{name} has changed since it was opened, or is no longer there: open it again once it is at rest"
    )


@dataclass(frozen=True, repr=False)
class File:
    """A file or a Zarr store, as it was when it was opened.

    Attributes:
        name: what messages call it. No two files have the same.
        fs: its fsspec file system, or None on the local disk.
        stamp: its time of modification, or its ETag.
        ctime: on the local disk, changes even where a writer keeps the time of modification.
        archive: the zip or tar file that holds it.
    """

    path: str
    name: str
    fs: Any = field(default=None, compare=False)
    size: int = 0
    stamp: str = ""
    is_folder: bool = False
    ctime: int = 0
    archive: File | None = None

    @property
    def remote(self) -> bool:
        return self.fs is not None

    @property
    def listable(self) -> bool:
        return is_listable(self.fs)

    def child(self, key: str) -> str:
        """The path of something in this folder. The root of an archive has an empty path."""
        return f"{self.path}/{key}" if self.path else key

    def snapshot(self, job_bytes: int) -> File:
        """A file is compared with what it was on opening."""
        return self

    def check_unchanged(self) -> None:
        if self.archive is not None:  # its members are described from a list that is read only once
            self.archive.check_unchanged()
        with wrap_io_errors(self.name):
            try:
                if self.remote:
                    self.fs.invalidate_cache(self.path)
                self._compare(describe(self.path, self.fs, self.name))
            except FileNotFoundError:
                raise changed(self.name) from None

    def _compare(self, now: File) -> None:
        if (now.size, now.stamp, now.ctime) != (self.size, self.stamp, self.ctime):
            raise changed(self.name)

    def _open_remote(self, cache: str) -> IO[bytes]:
        # Without the size, a server that declares no ranges would give a stream that cannot seek.
        known = {} if self.listable else {"size": self.size}
        handle: IO[bytes] = self.fs.open(self.path, "rb", block_size=1 << 18, cache_type=cache, **known)
        return handle

    def open(self) -> IO[bytes]:
        if self.remote:
            return self._open_remote("blockcache")
        handle = open(self.path, "rb")  # noqa: SIM115
        try:
            self._compare(_local_file(self.path, self.name, os.fstat(handle.fileno())))
        except InputError:
            handle.close()
            raise
        return handle

    def read_ranges(self, work: Callable[[Fetch, T], None], items: Iterable[T]) -> None:
        """Call `work(fetch, item)` for each item: concurrently where the file is remote."""
        with wrap_io_errors(self.name):
            if not self.remote:
                with self.open() as handle:
                    for item in items:
                        work(partial(_fetch_local, handle), item)
                return
            jobs: list[Callable[[], None]] = [partial(work, self._fetch_remote, item) for item in items]
            thread_map(lambda job: job(), [self.check_unchanged, *jobs], True)

    def _fetch_remote(self, offset: int, size: int, into: Any = None) -> Any:
        if self.listable:
            data = self.fs.cat_file(self.path, start=offset, end=offset + size)
        else:  # `cat_file` would download the whole file from a server that ignores the range
            with self._open_remote("none") as handle:
                handle.seek(offset)
                data = handle.read(size)
        if len(data) != size:
            raise OSError(f"asked for {size} bytes and got {len(data)}")
        if into is not None:
            memoryview(into)[:] = data
        return data

    def key(self, key: str, start: int | None = None, end: int | None = None) -> Any:
        """Bytes of a file in this folder; None only where it does not exist."""
        path = self.child(key)
        try:
            if self.remote:
                data: bytes = self.fs.cat_file(path, start=start, end=end)
                if start and len(data) > (end or 0) - start:
                    raise OSError(f"the server does not {_NO_RANGES}")
                return data[:end]
            with open(path, "rb") as handle:
                handle.seek(start or 0, os.SEEK_END if start and start < 0 else os.SEEK_SET)
                size = (
                    os.fstat(handle.fileno()).st_size - handle.tell() if end is None else end - (start or 0)
                )
                if size < _HUGE_PAGES:
                    return handle.read(size)
                buffer = new_buffer((size,), np.dtype(np.uint8))
                return buffer[: handle.readinto(buffer.data)].data
        except FileNotFoundError:
            return None

    def format(self) -> str:
        """The format, told by content. Whatever has no known signature is "text"."""
        if self.is_folder:
            return "zarr"
        with wrap_io_errors(self.name):
            head = self._bytes_at(0, _HEAD_BYTES)
            for signature, name in _SIGNATURES.items():
                if head.startswith(signature):
                    return name
            if self.name.lower().endswith((".csv", ".tsv")):
                return "text"
            # An HDF5 file may start with a user block, whose size is a power of two.
            starts = [1 << power for power in range(9, self.size.bit_length())]
            marks = thread_map(lambda start: self._bytes_at(start, len(_HDF5)), starts, self.remote)
        return "hdf5" if _HDF5 in marks else "text"

    def _bytes_at(self, start: int, most: int) -> bytes:
        if (size := min(most, self.size - start)) <= 0:
            return b""
        if self.remote:
            return bytes(self._fetch_remote(start, size))
        with self.open() as handle:
            return bytes(_fetch_local(handle, start, size))


def _fetch_local(handle: Any, offset: int, size: int, into: Any = None) -> Any:
    handle.seek(offset)
    data = handle.read(size) if into is None else into
    if (len(data) if into is None else handle.readinto(into)) != size:
        raise OSError("the file ends early")
    return data


def remote_stamp(info: Mapping[str, Any]) -> str:
    keys = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "created", "CRC")
    return next((str(info[key]) for key in keys if info.get(key)), "")


def _local_file(path: str, name: str, status: os.stat_result) -> File:
    is_folder = stat.S_ISDIR(status.st_mode)
    return File(path, name, None, status.st_size, str(status.st_mtime_ns), is_folder, status.st_ctime_ns)


def describe(path: str, fs: Any, name: str) -> File:
    if fs is None:
        return _local_file(path, name, os.stat(path))
    info = fs.info(path)
    return File(path, name, fs, info.get("size") or 0, remote_stamp(info), info["type"] == "directory")
