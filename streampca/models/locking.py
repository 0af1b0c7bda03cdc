"""Keeping two writers of one model file from losing each other's samples."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streampca.errors import InputError
from streampca.model_file import version1
from streampca.model_file.container import CHECKSUM
from streampca.writers.target import Target


def _lock_path(target: Target) -> Path:
    if target.remote is not None:
        import click

        # Object stores have no locks, so this orders only the updates of one user on one machine.
        return Path(
            click.get_app_dir("streampca"), f"{hashlib.sha256(target.shown.encode()).hexdigest()}.lock"
        )
    path = Path(f"{target.path}.lock")
    # A Zarr model is briefly absent while another update swaps it, but then the lock file is there.
    if not (target.exists() or path.exists()):
        raise InputError(f"there is no model {target.shown}: make it with streampca fit")
    return path


@contextmanager
def locked(target: Target, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the model's lock, which one thread may take again, and which ends with its process."""
    from filelock import FileLock, Timeout

    lock = FileLock(_lock_path(target), is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_waiting()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def version_of(attrs: Mapping[Any, Any]) -> str:
    """Differs between two model files unless they have absorbed the same."""
    return str(attrs.get(CHECKSUM) or version1.checksum(attrs))
