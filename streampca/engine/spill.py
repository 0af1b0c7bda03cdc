"""The spill store, and the scratch folders that hold its files.

A later run removes the folders of a process that was killed.
Each folder has a lock file beside it. The kernel releases the lock when its process ends, however that
happens, and a lock means the same in every container, which a process ID does not.
"""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np
import psutil

from streampca.readers.lazy import thread_map
from streampca.readers.scratch import temporary_directory
from streampca.typing import Array

_PREFIX = "streampca-"


def _lock(file: TextIO) -> None:
    """Take the lock, or raise OSError if another process holds it or the system has no locks."""
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _machine() -> tuple[str, str]:
    """The host's name, and the ID of the running kernel, which its containers share."""
    host = socket.gethostname()
    try:
        return host, Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return host, host


def _made_here(lock: Path) -> bool:
    """Whether this user made the lock file, on this machine. Another host's lock may not show here."""
    status = lock.lstat()
    if not status.st_size or status.st_uid != os.getuid():
        return False
    host, _, kernel = lock.read_text(errors="replace").partition("\n")
    own_host, own_kernel = _machine()
    return kernel == own_kernel or (host == own_host and status.st_mtime < psutil.boot_time())


def _remove(folder: Path) -> None:
    """The lock file goes last, so that a later run can finish a removal that is cut short."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def clear_abandoned(root: Path) -> None:
    """Remove the scratch folders in `root` of this machine's dead processes."""
    for lock in root.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError):
            if _made_here(lock):
                with lock.open("r+") as file:
                    _lock(file)
                    _remove(lock.with_suffix(""))


def scratch_root() -> Path:
    """Return the folder in which scratch folders are made."""
    return Path(temporary_directory()).resolve()


@contextmanager
def scratch_folder(root: Path | None = None) -> Iterator[Path]:
    """Make a private folder in `root`, by default Dask's temporary directory, and remove it afterwards."""
    root = root or scratch_root()
    root.mkdir(parents=True, exist_ok=True)
    clear_abandoned(root)
    folder = root / f"{_PREFIX}{secrets.token_hex(8)}"
    with folder.with_suffix(".lock").open("x") as file:
        try:
            with suppress(OSError):  # without a lock the file stays empty, and no other run clears the folder
                _lock(file)
                os.write(file.fileno(), "\n".join(_machine()).encode())
            folder.mkdir(0o700)
            yield folder
        finally:
            if sys.platform == "win32":  # which cannot delete an open file
                file.close()
            _remove(folder)


def scratch_space() -> int:
    """Return the free bytes for scratch files, once those of dead processes are gone.

    A RAM disk has none, as it would spend memory outside the budget.
    """
    root = scratch_root()
    clear_abandoned(root)
    folder = next(path for path in (root, *root.parents) if path.exists())
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs"):
        return 0
    return shutil.disk_usage(folder).free


@dataclass(frozen=True, eq=False)
class Spilled:
    """A sequence of C-ordered arrays that a `SpillStore` holds. The caller knows their shapes and dtypes.

    Attributes
    ----------
    arrays : list of ndarray
        The arrays themselves, if the store is in memory.
    path : Path or None
        Otherwise the file that holds them, one after another.
    offsets : ndarray
        The byte of that file at which each array starts.
    """

    arrays: list[Array]
    path: Path | None
    offsets: Array

    def view(self, number: int, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
        """Return one array without reading it. The caller must not change it."""
        if self.path is None:
            return self.arrays[number]
        return np.memmap(self.path, dtype, "r", int(self.offsets[number]), shape)

    def load(self, number: int, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
        """Return one array. Changes to it are kept only once it is passed to `replace`."""
        if self.path is None:
            return self.arrays[number]
        read_spilled([(self, number, out := np.empty(shape, dtype))])
        return out

    def replace(self, number: int, array: Array) -> None:
        """Put an array of the same shape and dtype in place of one."""
        if self.path is None:
            self.arrays[number] = array
            return
        with self.path.open("r+b") as file:
            file.seek(self.offsets[number])
            file.write(array.data)


def _read_into(file: BinaryIO, offset: int, out: Array) -> None:
    file.seek(offset)
    if out.size and file.readinto(out.data) != out.nbytes:  # type: ignore[attr-defined]
        raise OSError(f"the scratch file {file.name} was cut short")


def read_spilled(requests: Iterable[tuple[Spilled, int, Array]]) -> None:
    """Copy array `number` into the contiguous `out`, for each `(spilled, number, out)`.

    Consecutive requests for one file share one opening of it.
    """
    for path, group in groupby(requests, lambda request: request[0].path):
        if path is None:
            for spilled, number, out in group:
                out[...] = spilled.arrays[number]
            continue
        with path.open("rb", buffering=0) as file:
            for spilled, number, out in group:
                _read_into(file, int(spilled.offsets[number]), out)


@dataclass(frozen=True)
class SpillStore:
    """Keeps arrays for later passes, in the files of `folder`, or in memory if that is None."""

    folder: Path | None = None

    def put(self, arrays: Iterable[Array], name: str = "") -> Spilled:
        """Store C-ordered arrays that nothing else will change, in the file `name` or in this thread's."""
        if self.folder is None:
            return Spilled(list(arrays), None, np.empty(0, int))
        path, offsets = self.folder / (name or f"{os.getpid()}-{threading.get_ident()}"), []
        with path.open("ab") as file:
            end = file.tell()
            for array in arrays:
                offsets.append(end)
                end += file.write(array.data) if array.size else 0
        return Spilled([], path, np.array(offsets))

    def clear(self) -> None:
        """Remove the files of everything that has been stored."""
        if self.folder is not None:  # freeing their pages takes a while
            thread_map(Path.unlink, self.folder.iterdir(), concurrently=True)


@contextmanager
def spill_store(*, on_disk: bool) -> Iterator[SpillStore]:
    """Make an empty store, and remove its files afterwards."""
    if not on_disk:
        yield SpillStore()
        return
    with scratch_folder() as folder:
        yield (store := SpillStore(folder))
        store.clear()
