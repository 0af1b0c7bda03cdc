"""Scratch folders, which a later run removes if their process was killed.

Each has a lock file beside it. The kernel releases the lock when its process ends, however that happens,
and a lock means the same in every container, which a process ID does not.
"""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import dask
import psutil

_PREFIX = "streampca-"


def _lock(file: TextIO) -> None:
    """Raises OSError if another process holds the lock, or there are no locks here."""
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


def _clear_abandoned(root: Path) -> None:
    for lock in root.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError):
            if _made_here(lock):
                with lock.open("r+") as file:
                    _lock(file)
                    _remove(lock.with_suffix(""))


def scratch_root() -> Path:
    return Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir()).resolve()


@contextmanager
def scratch_folder(root: Path | None = None) -> Iterator[Path]:
    """A new private folder in `root`, by default Dask's temporary directory, which is removed afterwards."""
    root = root or scratch_root()
    root.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(root)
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
    """Free bytes for scratch files, once those of dead processes are gone.

    A RAM disk has none, as it would spend memory outside the budget.
    """
    root = scratch_root()
    _clear_abandoned(root)
    folder = next(path for path in (root, *root.parents) if path.exists())
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if mounts and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs"):
        return 0
    return shutil.disk_usage(folder).free
