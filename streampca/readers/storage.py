"""Paths, globs, folders and URLs into files, and files into bytes. No handle outlives a call."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, Protocol, TypeVar

import numpy as np

from streampca.errors import InputError
from streampca.readers.lazy import each

T = TypeVar("T")

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_DATA_NAME = re.compile(r"\.(nc[34]?|cdf|netcdf|h5|hdf5?|he5|zarr|npy|parquet|pq)$", re.IGNORECASE)
TABLE_NAME = re.compile(r"\.(csv|tsv|tab)$", re.IGNORECASE)
_SIGNATURES = {
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"CDF\x05": "netcdf3",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"\x93NUMPY": "npy",
    b"PAR1": "parquet",
}
_HUGE_PAGES = 1 << 22  # NumPy asks for huge pages from here on, which fill far faster than `bytes`
_HEAD_BYTES = 4096


class Fetch(Protocol):
    def __call__(self, offset: int, size: int, into: Any = None) -> Any: ...


def redact(text: str) -> str:
    """Take user names, passwords and signed queries out of any URL in `text`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


@contextmanager
def blame(name: str) -> Iterator[None]:
    """Turn whatever a storage or format library raises into one line that names the file."""
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:
        reason = redact(" ".join(str(error).split()))[:300]
        # A remote error's own text and chain may hold a signed URL.
        raise InputError(
            f"cannot read {name} ({type(error).__name__}: {reason}): "
            "check that it can be reached and is not truncated or corrupt"
        ) from (None if "://" in name else error)


@dataclass(frozen=True, repr=False)
class File:
    """A file or a Zarr store. `fs` is its fsspec filesystem, or None on the local disk."""

    path: str
    name: str
    fs: Any = field(default=None, compare=False)
    size: int = 0
    stamp: str = ""
    is_folder: bool = False

    @property
    def remote(self) -> bool:
        return self.fs is not None

    def _check_unchanged(self, size: int, stamp: str) -> None:
        if (size, stamp) != (self.size, self.stamp):
            raise InputError(f"{self.name} has changed since it was opened: open it again")

    def open(self) -> IO[bytes]:
        if self.remote:
            handle: IO[bytes] = self.fs.open(self.path, "rb", block_size=1 << 18, cache_type="blockcache")
            return handle
        handle = open(self.path, "rb")  # noqa: SIM115
        try:
            status = os.fstat(handle.fileno())
            self._check_unchanged(status.st_size, str(status.st_mtime_ns))
        except InputError:
            handle.close()
            raise
        return handle

    def read_ranges(self, work: Callable[[Fetch, T], None], items: Iterable[T]) -> None:
        """Call `work(fetch, item)` for each item: concurrently where the file is remote."""
        with blame(self.name):
            if not self.remote:
                with self.open() as handle:
                    for item in items:
                        work(partial(_fetch_local, handle), item)
                return
            jobs: list[Callable[[], None]] = [partial(work, self._fetch_remote, item) for item in items]
            each(lambda job: job(), [self._check_remote, *jobs], True)

    def _check_remote(self) -> None:
        self.fs.invalidate_cache(self.path)
        info = self.fs.info(self.path)
        self._check_unchanged(info["size"], _remote_stamp(info))

    def _fetch_remote(self, offset: int, size: int, into: Any = None) -> Any:
        data = self.fs.cat_file(self.path, start=offset, end=offset + size)
        if len(data) != size:
            raise OSError(f"asked for {size} bytes and got {len(data)}")
        if into is not None:
            memoryview(into)[:] = data
        return data

    def key(self, key: str, start: int | None = None, end: int | None = None) -> Any:
        """Bytes of a file in this folder; None only where it does not exist."""
        path = f"{self.path}/{key}"
        try:
            if self.remote:
                data: bytes = self.fs.cat_file(path, start=start, end=end)
                return data
            with open(path, "rb") as handle:
                handle.seek(start or 0, os.SEEK_END if start and start < 0 else os.SEEK_SET)
                size = (
                    os.fstat(handle.fileno()).st_size - handle.tell() if end is None else end - (start or 0)
                )
                if size < _HUGE_PAGES:
                    return handle.read(size)
                buffer = np.empty(size, np.uint8)
                return buffer[: handle.readinto(buffer.data)].data
        except FileNotFoundError:
            return None

    def format(self) -> str:
        """The format, told by content. Whatever has no known signature is "text"."""
        if self.is_folder:
            return "zarr"
        with blame(self.name):
            if self.remote:
                head = self._fetch_remote(0, min(self.size, _HEAD_BYTES)) if self.size else b""
            else:
                with self.open() as handle:
                    head = handle.read(_HEAD_BYTES)
        for signature, name in _SIGNATURES.items():
            # An HDF5 file may start with a user block.
            if any(
                head.startswith(signature, at) for at in ((0, 512, 1024, 2048) if name == "hdf5" else (0,))
            ):
                return name
        return "text"


def _fetch_local(handle: Any, offset: int, size: int, into: Any = None) -> Any:
    handle.seek(offset)
    data = handle.read(size) if into is None else into
    if (len(data) if into is None else handle.readinto(into)) != size:
        raise OSError("the file ends early")
    return data


def _remote_stamp(info: Mapping[str, Any]) -> str:
    keys = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
    return next((str(info[key]) for key in keys if info.get(key)), "")


def describe(path: str, fs: Any, name: str) -> File:
    if fs is None:
        status = os.stat(path)
        return File(path, name, None, status.st_size, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))
    info = fs.info(path)
    return File(path, name, fs, info.get("size") or 0, _remote_stamp(info), info["type"] == "directory")


def _natural(file: File) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.name))]


def _entry(path: str, fs: Any) -> File:
    """A Zarr store, a file or a folder."""
    name = path if fs is None else redact(fs.unstrip_protocol(path))
    store = File(path.rstrip("/"), name.rstrip("/"), fs, is_folder=True)
    with blame(name):
        try:
            found = describe(path, fs, name)
        except FileNotFoundError:
            if _is_store(store):
                return store
            raise InputError(f"{name} does not exist or cannot be reached: check the path") from None
        # A web server shows a folder as a page.
        return store if fs is not None and "http" in fs.protocol and _is_store(store) else found


def _is_store(folder: File) -> bool:
    if "?" in folder.path and folder.remote:
        return False
    with blame(folder.name):
        return any(each(folder.key, _ZARR_MARKERS, folder.remote))


def _children(folder: File) -> list[File]:
    fs = folder.fs
    with blame(folder.name):
        paths = fs.ls(folder.path, detail=False) if fs else [e.path for e in os.scandir(folder.path)]
    paths = [p for p in paths if not os.path.basename(p.rstrip("/")).startswith((".", "_"))]

    def data_file(path: str) -> File | None:
        file = _entry(path, fs)
        if file.is_folder:
            return file if _is_store(file) else None
        return file if _DATA_NAME.search(path) or file.format() != "text" else None

    files = [file for file in each(data_file, paths, folder.remote) if file]
    files = files or [_entry(path, fs) for path in paths if TABLE_NAME.search(path)]
    if not files:
        raise InputError(f"{folder.name} is not a Zarr store and holds no data files: check the path")
    return files


def _expand(given: str, storage_options: Mapping[str, Any] | None) -> list[File]:
    fs, path = None, given.removeprefix("file://")
    if "://" in path:
        import fsspec

        with blame(redact(given)):
            # s3fs would ask for each object's size first, to split it. Chunks already come many at a time.
            defaults = {"max_concurrency": 1} if given.startswith(("s3://", "s3a://")) else {}
            fs, path = fsspec.core.url_to_fs(given, **{**defaults, **(storage_options or {})})
            fs.invalidate_cache()
        pattern = glob.has_magic(path.partition("?")[0] if "http" in fs.protocol else path)
    else:
        path = os.path.abspath(os.path.expanduser(path))
        pattern = glob.has_magic(path) and not os.path.exists(path)
    with blame(redact(given)):
        paths = [path] if not pattern else fs.glob(path) if fs else glob.glob(path, recursive=True)
    if not paths or not given:
        raise InputError(f"no file matches {redact(given)!r}: check the pattern")
    files = []
    for found in each(partial(_entry, fs=fs), paths, fs is not None):
        files += _children(found) if found.is_folder and not _is_store(found) else [found]
    return sorted(files, key=_natural)


def locate(paths: Sequence[Any], storage_options: Mapping[str, Any] | None) -> list[File]:
    """Every file that `paths` name, once: in the order given, and in natural order within a pattern."""
    names = [os.fspath(path) for path in paths]
    found = each(lambda name: _expand(name, storage_options), names, "://" in names[0])
    return list({file.path: file for files in found for file in files}.values())
