"""The destination of an output: what it may not replace, and how it is replaced atomically."""

from __future__ import annotations

import ctypes
import glob
import hashlib
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from streampca.engine.spill import scratch_folder
from streampca.errors import InputError
from streampca.locations import ZARR_MARKS, file_system, is_url, local_path, redact
from streampca.typing import PathLike, StorageOptions

# The key of a chunk that our Zarr writer stores, relative to the store.
_CHUNK_KEY = re.compile(r"(/streampca_[^/]+)?/[^/]+/c(\.\d+)+")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # arguments of Linux's renameat2


@dataclass(frozen=True)
class Target:
    """A local or remote path that is to be written.

    Attributes
    ----------
    path : str
        The local path with its links resolved, or the path on `filesystem`.
    display_name : str
        The name to use in messages: as the user gave it, less any credentials.
    filesystem : fsspec.AbstractFileSystem or None
        The file system of a URL.
    """

    path: str
    display_name: str
    filesystem: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, out: PathLike, storage_options: StorageOptions) -> Target:
        """The target that a user's path or URL names."""
        if not isinstance(out, str | os.PathLike):
            raise InputError(f"the output must be a path or a URL, not a {type(out).__name__}")
        location = os.fspath(out)
        if not is_url(location):
            return cls(os.path.realpath(local_path(location)), location)
        if re.search(r"[*?[]", location):  # fsspec would expand these when deleting
            raise InputError(f"the output URL {redact(location)} holds one of * ? [: choose a plain name")
        try:
            remote, path = file_system(location, storage_options)
        except ValueError as error:
            raise InputError(f"cannot write to {redact(location)}: {error}") from error
        return cls(path.rstrip("/"), redact(location), remote)

    def exists(self) -> bool:
        if self.filesystem is None:
            return os.path.exists(self.path)
        self.filesystem.invalidate_cache()
        return bool(self.filesystem.exists(self.path))

    def is_empty_file(self) -> bool:
        size = os.path.getsize if self.filesystem is None else self.filesystem.size
        return (self.filesystem or os.path).isfile(self.path) and not size(self.path)

    def is_empty(self) -> bool:
        """Whether this is an empty file or an empty local folder."""
        return self.is_empty_file() or (
            self.filesystem is None and self._is_folder() and not os.listdir(self.path)
        )

    def _is_folder(self) -> bool:
        return bool((self.filesystem or os.path).isdir(self.path))

    def _is_zarr_store(self) -> bool:
        if any((self.filesystem or os.path).exists(f"{self.path}/{mark}") for mark in ZARR_MARKS):
            return True
        if self.filesystem is None:
            return not os.listdir(self.path)
        # A write that was killed leaves chunks and no metadata.
        return all(
            _CHUNK_KEY.fullmatch(key.removeprefix(self.path)) for key in self.filesystem.find(self.path)
        )

    def check_folder(self) -> None:
        """Refuse a local target whose folder is absent or read-only."""
        if self.filesystem is None:
            folder = os.path.dirname(self.path)
            if not os.path.isdir(folder):
                raise InputError(
                    f"cannot write {self.display_name}: there is no folder {folder}; create it first"
                )
            if not os.access(folder, os.W_OK | os.X_OK):
                raise InputError(
                    f"cannot write {self.display_name}: {folder} is read-only; choose another folder"
                )

    def check_replaceable(self, overwrite: bool, as_store: bool) -> None:
        """Refuse an existing target without `overwrite`, and any folder but a Zarr store for a Zarr store."""
        if not self.exists():
            return
        if self._is_folder():
            if not (as_store and self._is_zarr_store()):
                fault = "a folder that is not a Zarr store" if as_store else "a folder"
                raise InputError(
                    f"{self.display_name} is {fault}, and is never replaced: choose another output"
                )
        elif self.filesystem is None and not os.path.isfile(self.path):
            raise InputError(f"{self.display_name} is not an ordinary file: choose another output")
        if not overwrite:
            raise InputError(
                f"{self.display_name} exists: choose another output, or pass overwrite=True (--overwrite)"
            )

    def _comparable_paths(self, location: str) -> set[PurePosixPath | Path]:
        """The paths of an input, with and without its last link resolved; none on another file system."""
        location = location.rpartition("::")[2] if "://" in location else location
        if is_url(location) != (self.filesystem is not None):
            return set()
        if self.filesystem is not None:
            protocols = self.filesystem.protocol
            same = location.partition("://")[0] in ((protocols,) if isinstance(protocols, str) else protocols)
            return {PurePosixPath(fsspec.core.strip_protocol(location))} if same else set()
        path = Path(local_path(location))
        return {path.resolve(), path.parent.resolve() / path.name}

    def check_not_input(self, inputs: Iterable[PathLike]) -> None:
        """Refuse a target that is one of `inputs`, lies inside one or holds one."""
        ours = Path(self.path) if self.filesystem is None else PurePosixPath(self.path)
        on_disk = self.filesystem is None and os.path.exists(ours)
        for location in (os.fspath(path) for path in inputs):
            for theirs in self._comparable_paths(location):
                if ours == theirs or (on_disk and os.path.exists(theirs) and os.path.samefile(ours, theirs)):
                    relation = "is also"
                elif ours.is_relative_to(theirs):
                    relation = "lies inside"
                elif theirs.is_relative_to(ours):
                    relation = "holds"
                else:
                    continue
                raise InputError(
                    f"the output {self.display_name} {relation} the input {redact(location)}: "
                    "choose another output"
                )


def _hidden_stem(name: str) -> str:
    """A prefix for temporary names that is unique to `name`, and short enough for any file system."""
    return f".{name}" if len(name) <= 40 else f".{name[:32]}{zlib.crc32(os.fsencode(name)):08x}"


def hidden_name(name: str) -> str:
    """A new temporary name for `name`, which no glob for data files matches."""
    return f"{_hidden_stem(name)}.{secrets.token_hex(6)}.tmp"


def remove_leftovers(target: Target) -> None:
    """Delete the temporary files that killed writers left. The caller must be the only writer."""
    if target.filesystem is None:
        folder, name = os.path.split(target.path)
        for path in Path(folder).glob(f"{glob.escape(_hidden_stem(name))}.{'[0-9a-f]' * 12}*.tmp"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def lock_path(target: Target) -> Path:
    if target.filesystem is None:
        return Path(f"{target.path}.lock")
    import click

    # Object stores have no locks, so this orders only the writers of one user on one machine.
    name = f"{hashlib.sha256(target.display_name.encode()).hexdigest()}.lock"
    return Path(click.get_app_dir("streampca"), name)


@contextmanager
def holding_lock(target: Target, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a target's lock. It is reentrant, and is released if its process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_path(target), is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_waiting()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _fsync(path: Path) -> None:
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(new: Path, old: Path) -> None:
    """Swap two paths, atomically where the system can. A rename cannot replace a folder."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    backup = old.with_name(hidden_name(old.name))
    try:
        old.rename(backup)
        new.rename(old)
    finally:
        if backup.exists():
            backup.rename(new if old.exists() else old)


def _discard(path: Path) -> None:
    if path.is_dir():
        # Renamed first, so that tasks that are still running can add nothing to it.
        shutil.rmtree(path.rename(path.with_suffix(".old.tmp")), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _commit(temporary: Path, final: Path) -> None:
    """Flush a finished output to disk and give it its final name."""
    is_store, replacing = temporary.is_dir(), final.exists()
    if is_store and replacing:  # flushing every chunk is slow, and only here is there something to lose
        for part in temporary.rglob("*"):
            _fsync(part)
    _fsync(temporary)
    if replacing and final.is_dir() == is_store:
        shutil.copymode(final, temporary)
    if is_store and replacing:
        _exchange(temporary, final)
    else:
        temporary.replace(final)
    with suppress(OSError):  # some network file systems cannot flush a folder
        _fsync(final.parent)


@contextmanager
def stage(target: Target) -> Iterator[Path]:
    """Yield a temporary local path that replaces the target if the block ends without an error.

    A local target may be written as a file or a folder. A remote one must be a file, which is uploaded.
    """
    if target.filesystem is not None:
        with scratch_folder() as folder:
            yield folder / "upload.tmp"
            target.filesystem.put_file(str(folder / "upload.tmp"), target.path)
        return
    target.check_folder()
    final = Path(target.path)
    temporary = final.with_name(hidden_name(final.name))
    try:
        yield temporary
        _commit(temporary, final)
    finally:
        _discard(temporary)
