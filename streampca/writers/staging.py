"""Building an output under a hidden name, and putting it in place in one step."""

from __future__ import annotations

import ctypes
import glob
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streampca.graph.scratch import scratch_folder
from streampca.writers.target import Target

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _hidden_stem(name: str) -> str:
    """Short enough for any file system, and still this name's own."""
    return f".{name}" if len(name) <= 40 else f".{name[:32]}{zlib.crc32(os.fsencode(name)):08x}"


def hidden_name(name: str) -> str:
    """A fresh name that no glob for data files matches."""
    return f"{_hidden_stem(name)}.{secrets.token_hex(6)}.tmp"


def remove_leftovers(target: Target) -> None:
    """Delete the half-written copies that killed writers left. No other writer may be at work."""
    if target.remote is None:
        folder, name = os.path.split(target.path)
        for path in Path(folder).glob(f"{glob.escape(_hidden_stem(name))}.{'[0-9a-f]' * 12}*.tmp"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _flush(path: Path) -> None:
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(new: Path, old: Path) -> None:
    """Swap two paths: in one step where the system can, since a rename cannot replace a folder."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    aside = old.with_name(hidden_name(old.name))
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if aside.exists():
            aside.rename(new if old.exists() else old)


def _discard(path: Path) -> None:
    if path.is_dir():
        # Once it is renamed, tasks that are still running can add nothing to it.
        shutil.rmtree(path.rename(path.with_suffix(".old.tmp")), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _publish(temporary: Path, final: Path) -> None:
    is_store, replacing = temporary.is_dir(), final.exists()
    if is_store and replacing:  # flushing every chunk is slow, and only here is there something to lose
        for part in temporary.rglob("*"):
            _flush(part)
    _flush(temporary)
    if replacing and final.is_dir() == is_store:
        shutil.copymode(final, temporary)
    if is_store and replacing:
        _exchange(temporary, final)
    else:
        temporary.replace(final)
    with suppress(OSError):  # some network file systems cannot flush a folder
        _flush(final.parent)


@contextmanager
def stage(target: Target) -> Iterator[Path]:
    if target.remote is not None:
        with scratch_folder() as folder:
            yield folder / "upload.tmp"
            target.remote.put_file(str(folder / "upload.tmp"), target.path)
        return
    target.check_folder()
    final = Path(target.path)
    temporary = final.with_name(hidden_name(final.name))
    try:
        yield temporary
        _publish(temporary, final)
    finally:
        _discard(temporary)
