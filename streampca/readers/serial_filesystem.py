"""A wrapper that lets threads share an fsspec file system.

Only asynchronous file systems are safe as they are: a tar archive, for example, has one file position.
This is a separate module so that local data does not import fsspec.
"""

from __future__ import annotations

from _thread import RLock
from typing import Any
from weakref import WeakKeyDictionary

from fsspec import AbstractFileSystem

_LOCKS: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()


class SerialFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Reads another file system one request at a time. Each file that it opens has its own position."""

    cachable = False

    def __init__(self, fs: Any, **options: Any) -> None:
        super().__init__(**options)
        self.fs, self.protocol, self.lock = fs, fs.protocol, _LOCKS.setdefault(fs, RLock())

    def info(self, path: str, **options: Any) -> Any:
        with self.lock:
            return self.fs.info(path, **options)

    def ls(self, path: str, detail: bool = True, **options: Any) -> Any:
        with self.lock:
            return self.fs.ls(path, detail=detail, **options)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        with self.lock:
            try:
                return self.fs.cat_file(path, start=start, end=end, **options)
            except KeyError:  # how an archive says that it has no such member
                raise FileNotFoundError(path) from None

    def invalidate_cache(self, path: str | None = None) -> None:
        with self.lock:
            self.fs.invalidate_cache(path)


def thread_safe(fs: Any) -> Any:
    """The file system itself if it is asynchronous, or else a wrapper that locks it."""
    return fs if fs.async_impl else SerialFileSystem(fs)
