"""Finding the files that paths, globs, folders and URLs name, and reading bytes from them.

No file stays open between calls, so that everything here can be pickled and shared between threads.
"""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, Protocol, TypeVar, cast

import numpy as np

from streampca.errors import InputError
from streampca.locations import ZARR_MARKS, file_system, is_url, local_path, redact
from streampca.readers.formats import (
    COMPRESSED_TEXT,
    FORMATS,
    HDF5_SIGNATURE,
    HEAD_BYTES,
    ZIP_SIGNATURE,
    format_by_engine,
    format_of_head,
)
from streampca.readers.lazy import new_buffer, thread_map
from streampca.typing import PathLike, StorageOptions

T = TypeVar("T")
_NO_RANGES = "support range requests"  # in fsspec's error, which has no class of its own


class Fetch(Protocol):
    """Reads `size` bytes at `offset` of a file, into the buffer `into` if that is given."""

    def __call__(self, offset: int, size: int, into: Any = None) -> Any: ...


@contextmanager
def wrap_io_errors(name: str) -> Iterator[None]:
    """Turn whatever a storage or format library raises into a one-line InputError that names the file."""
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
    """Whether a file system can list folders. HTTP cannot."""
    return fs is None or "http" not in fs.protocol


def changed_error(name: str) -> InputError:
    """The error for an input that changed after it was opened."""
    return InputError(
        f"{name} has changed since it was opened, or is no longer there: open it again once it is at rest"
    )


@dataclass(frozen=True, repr=False)
class File:
    """A file, folder or Zarr store, as it was when it was found.

    Attributes
    ----------
    path : str
        Its path within `fs`.
    name : str
        Its path or URL without credentials, for messages. It is unique.
    fs : fsspec.AbstractFileSystem or None
        None for the local disk.
    version : str
        Its modification time or ETag.
    ctime : int
        On a local disk, the status change time. It changes even if a writer preserves the modification time.
    archive : File or None
        The zip or tar file that holds it.
    partition : tuple
        The name and value of each Hive folder, such as "year=2020", between it and the folder that was given.
    """

    path: str
    name: str
    fs: Any = field(default=None, compare=False)
    size: int = 0
    version: str = ""
    is_folder: bool = False
    ctime: int = 0
    archive: File | None = None
    partition: tuple[tuple[str, str], ...] = ()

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
        """The file itself, which already records its state on opening."""
        return self

    def check_unchanged(self) -> None:
        """Raise InputError if the file has changed since it was found."""
        if self.archive is not None:  # its members are described from a list that is read only once
            self.archive.check_unchanged()
        with wrap_io_errors(self.name):
            try:
                if self.remote:
                    self.fs.invalidate_cache(self.path)
                self._compare(describe(self.path, self.fs, self.name))
            except FileNotFoundError:
                raise changed_error(self.name) from None

    def _compare(self, now: File) -> None:
        if (now.size, now.version, now.ctime) != (self.size, self.version, self.ctime):
            raise changed_error(self.name)

    def _open_remote(self, cache: str) -> IO[bytes]:
        # Without the size, a server that declares no ranges would give a stream that cannot seek.
        known = {} if self.listable else {"size": self.size}
        handle: IO[bytes] = self.fs.open(self.path, "rb", block_size=1 << 18, cache_type=cache, **known)
        return handle

    def open(self, buffering: int = -1) -> IO[bytes]:
        """Open the file for reading. A local file is checked for changes."""
        if self.remote:
            return self._open_remote("blockcache")
        handle = open(self.path, "rb", buffering)  # noqa: SIM115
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
                with self.open(buffering=0) as handle:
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

    def read_child(self, key: str, start: int | None = None, end: int | None = None) -> Any:
        """The bytes of a file in this folder, or None if it does not exist. `start` may be negative."""
        path = self.child(key)
        try:
            if self.remote:
                data: bytes = self.fs.cat_file(path, start=start, end=end)
                if start and len(data) > (end or 0) - start:
                    raise OSError(f"the server does not {_NO_RANGES}")
                return data[:end]
            with open(path, "rb", buffering=0) as handle:
                first = handle.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET) if start else 0
                return _read_up_to(
                    handle, (os.fstat(handle.fileno()).st_size if end is None else end) - first
                )
        except FileNotFoundError:
            return None

    def _remembered(self, key: str, find: Callable[[], T]) -> T:
        # Before Python 3.12, `cached_property` would make all files wait on one lock.
        if key not in vars(self):
            vars(self)[key] = find()
        return cast(T, vars(self)[key])

    def head(self) -> bytes:
        """The first few bytes."""
        with wrap_io_errors(self.name):
            return b"" if self.is_folder else self._remembered("_head", lambda: self._bytes_at(0, HEAD_BYTES))

    def format(self) -> str:
        """The file's key in `FORMATS`, detected from its content on first use."""
        return self._remembered("_format", lambda: self.signed_format() or self._claimed_format() or "text")

    def _claimed_format(self) -> str | None:
        plain = self.remote or self.name.lower().endswith((".csv", ".tsv", ".tab", ".txt", *COMPRESSED_TEXT))
        return None if plain else format_by_engine(self.path, self.head())

    def signed_format(self) -> str | None:
        """The format, if the file is a folder or has a known signature."""
        if self.is_folder:
            return "zarr"
        if (name := format_of_head(self.head())) or self.name.lower().endswith((".csv", ".tsv")):
            return name
        with wrap_io_errors(self.name):
            # An HDF5 file may start with a user block, whose size is a power of two.
            starts = [1 << power for power in range(9, self.size.bit_length())]
            found = thread_map(lambda start: self._bytes_at(start, len(HDF5_SIGNATURE)), starts, self.remote)
        return "hdf5" if HDF5_SIGNATURE in found else None

    def _bytes_at(self, start: int, most: int) -> bytes:
        if (size := min(most, self.size - start)) <= 0:
            return b""
        if self.remote:
            return bytes(self._fetch_remote(start, size))
        with self.open() as handle:
            return bytes(_fetch_local(handle, start, size))


def _read_up_to(handle: Any, size: int, into: Any = None) -> memoryview:
    """The next `size` bytes of a local file, or fewer if it ends first."""
    buffer = (
        new_buffer((size,), np.dtype(np.uint8), temporary=True).data if into is None else memoryview(into)
    )
    filled = 0
    while filled < size and (count := handle.readinto(buffer[filled:])):  # one call may stop short
        filled += count
    return buffer[:filled]


def _fetch_local(handle: Any, offset: int, size: int, into: Any = None) -> Any:
    handle.seek(offset)
    if len(data := _read_up_to(handle, size, into)) != size:
        raise OSError("the file ends early")
    return data


def remote_version(info: Mapping[str, Any]) -> str:
    """The ETag or modification time in fsspec's description of a file; empty if it has none."""
    keys = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "created", "CRC")
    return next((str(info[key]) for key in keys if info.get(key)), "")


def _local_file(path: str, name: str, status: os.stat_result) -> File:
    is_folder = stat.S_ISDIR(status.st_mode)
    return File(path, name, None, status.st_size, str(status.st_mtime_ns), is_folder, status.st_ctime_ns)


def describe(path: str, fs: Any, name: str) -> File:
    """Look up a path on a file system, or on the local disk if `fs` is None."""
    if fs is None:
        return _local_file(path, name, os.stat(path))
    info = fs.info(path)
    return File(path, name, fs, info.get("size") or 0, remote_version(info), info["type"] == "directory")


def natural_order(file: File) -> list[Any]:
    """A sort key that compares the digits in names as numbers, so that 9.nc precedes 10.nc."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.name))]


def _as_store(path: str, fs: Any) -> File:
    name = path if fs is None else redact(fs.unstrip_protocol(path))
    return File(path.rstrip("/"), re.sub(r"(?<![:/])/+$", "", name), fs, is_folder=True)


def _describe_entry(path: str, fs: Any) -> File:
    """The Zarr store, file or folder at a path."""
    store = _as_store(path, fs)
    name = store.name
    with wrap_io_errors(name):
        try:
            found = describe(path, fs, name)
        except FileNotFoundError:
            if is_store(store):
                return store
            raise InputError(f"{name} does not exist or cannot be reached: check the path") from None
        # A web server shows a folder as a page.
        return store if not store.listable and is_store(store) else found


def is_store(folder: File) -> bool:
    """Whether a folder is a Zarr store."""
    if "?" in folder.path and folder.remote:
        return False
    with wrap_io_errors(folder.name):
        return any(thread_map(folder.read_child, ZARR_MARKS, folder.remote))


def _entries(folder: File) -> list[File]:
    """What a folder holds, with the tables of any Hive folders, such as "year=2020", in their place."""
    fs = folder.fs
    with wrap_io_errors(folder.name):
        paths = fs.ls(folder.path, detail=False) if fs else [e.path for e in os.scandir(folder.path)]
    paths = [p for p in paths if not os.path.basename(p.rstrip("/")).startswith((".", "_", "~$"))]
    entries = []
    for entry in thread_map(partial(_describe_entry, fs=fs), paths, folder.remote):
        name, equals, value = os.path.basename(entry.path.rstrip("/")).partition("=")
        if not (name and equals and entry.is_folder) or entry.name == folder.name or is_store(entry):
            entries.append(entry)
            continue
        inside = _entries(entry)
        formats = thread_map(File.signed_format, inside, folder.remote)
        entries += [
            replace(file, partition=((name, value), *file.partition))
            for file, kind in zip(inside, formats, strict=True)
            if FORMATS[kind or "text"].is_table
        ]
    return entries


def _data_files_in(folder: File) -> list[File]:
    """The data files and stores directly inside a folder, or inside its Hive folders."""

    def ranked(file: File) -> tuple[int, File] | None:
        """Beside other data, CSV is likely its index, a zip its copy, GRIB its source, a TIFF its picture."""
        path = file.path
        if file.is_folder:
            return (0, file) if is_store(file) else None
        if path.lower().endswith(".zarr.zip"):
            return 2, file
        if path.lower().endswith(COMPRESSED_TEXT):
            return 6, file
        named = (name for name, known in FORMATS.items() if known.matches_name(path))
        if (kind := next(named, "text")) == "text":
            kind = file.signed_format() or kind
        if kind in ("text", "excel"):  # other Office documents have a workbook's signature
            return (1 if kind == "text" else 7, file) if FORMATS[kind].matches_name(path) else None
        return {"grib": 3, "raster": 4, "npz": 5}.get(kind, 0), file

    found = list(filter(None, thread_map(ranked, _entries(folder), folder.remote)))
    best = min((rank for rank, _ in found), default=0)
    files = [file for rank, file in found if rank == best]
    if not files:
        raise InputError(f"{folder.name} is not a Zarr store and holds no data files: check the path")
    return files


def _files_at(path: str, fs: Any) -> list[File]:
    store = _as_store(path, fs)
    if store.remote and store.path.endswith(".zarr") and is_store(store):  # one round trip in place of three
        return [store]
    found = _describe_entry(path, fs)
    return _data_files_in(found) if found.is_folder and not is_store(found) else [found]


def _expand(given: str, storage_options: StorageOptions) -> list[File]:
    """The files that one path, glob or URL names."""
    if is_url(given):
        from streampca.readers.serial_filesystem import thread_safe

        with wrap_io_errors(redact(given)):
            # s3fs would ask for each object's size first, to split it. Chunks already come many at a time.
            defaults = {"max_concurrency": 1} if given.startswith(("s3://", "s3a://")) else {}
            fs, path = file_system(given, {**defaults, **(storage_options or {})})
            fs.invalidate_cache()
            fs = thread_safe(fs)
        pattern = glob.has_magic(path if is_listable(fs) else path.partition("?")[0])
    else:
        fs, path = None, local_path(given)
        pattern = glob.has_magic(path) and not os.path.exists(path)
    with wrap_io_errors(redact(given)):
        paths = [path] if not pattern else fs.glob(path) if fs else glob.glob(path, recursive=True)
    if not paths or not given:
        raise InputError(f"no file matches {redact(given)!r}: check the pattern")
    found = thread_map(partial(_files_at, fs=fs), paths, fs is not None)
    files = sorted((file for files in found for file in files), key=natural_order)
    return _in_archive(files, given, storage_options) if is_url(given) and "::" in given else files


def _in_archive(files: list[File], given: str, storage_options: StorageOptions) -> list[File]:
    """Record which archive holds the files. A path is unique only within one, so it joins the name."""
    from fsspec.archive import AbstractArchiveFileSystem

    if not isinstance(getattr(files[0].fs, "fs", None), AbstractArchiveFileSystem):
        return files
    outer = given.partition("::")[2]
    options = storage_options if "::" in outer else (storage_options or {}).get(outer.partition("://")[0])
    archive = _expand(outer, options)[0]
    return [replace(file, name=f"{file.name}::{archive.name}", archive=archive) for file in files]


def unzipped(file: File) -> File:
    """The Zarr store that a zip file holds, at its root or as its one folder; else the file itself."""
    if not file.head().startswith(ZIP_SIGNATURE) or format_of_head(file.head()):
        return file
    import fsspec

    from streampca.readers.serial_filesystem import thread_safe

    with wrap_io_errors(file.name):
        archive = fsspec.core.OpenFile(file.fs or fsspec.filesystem("file"), file.path)
        fs = thread_safe(fsspec.filesystem("zip", fo=archive))
        folders = [entry["name"].rstrip("/") for entry in fs.ls("") if entry["type"] == "directory"]
    root, *inner = (
        File(path, f"zip://{path}::{file.name}", fs, is_folder=True, archive=file) for path in ("", *folders)
    )
    stores = [root] if is_store(root) else list(filter(is_store, inner))
    if len(stores) > 1:
        raise InputError(f"{file.name} holds {len(stores)} Zarr stores: name one, as in {stores[0].name}")
    return stores[0] if stores else file


def locate(paths: Sequence[PathLike], storage_options: StorageOptions) -> list[File]:
    """Every file that `paths` name, once: in the order given, and in natural order within a pattern."""
    names = [os.fspath(path) for path in paths]
    found = thread_map(lambda name: _expand(name, storage_options), names, is_url(names[0]))
    files = {(file.name, file.path): file for files in found for file in files}.values()
    return thread_map(unzipped, files, is_url(names[0]))
