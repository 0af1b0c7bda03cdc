"""Keeping two writers of one model file from losing each other's samples."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from streampca.errors import InputError
from streampca.locations import Location, Options
from streampca.model_file import version1
from streampca.model_file.container import CHECKSUM, is_model
from streampca.models.stream_state import StreamState
from streampca.readers import read_attributes
from streampca.writers.target import Target

ORIGINS = "streampca_origins"  # a root attribute: the fits that a model descends from
_KEPT_REVISIONS = 256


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


def _revision(attrs: Mapping[Any, Any]) -> str:
    """Differs between two model files unless their contents are the same."""
    return str(attrs.get(CHECKSUM) or version1.checksum(attrs))[:16]


def note_file(state: StreamState, target: Target, attrs: Mapping[Any, Any]) -> None:
    """The state holds all the samples of the model file that has these attributes."""
    state.revisions = [*state.revisions[1 - _KEPT_REVISIONS :], _revision(attrs)]
    state.paths = state.paths | {target.path}


def _attributes(target: Target, path: Location, options: Options) -> dict[Any, Any]:
    try:
        return read_attributes(path, options) if target.exists() else {}
    except InputError:  # it is no model, which `save` goes on to say
        return {}


@contextmanager
def guarding_samples(state: StreamState, target: Target, path: Location, options: Options) -> Iterator[None]:
    """For saving `state`, unless the file is a version of the same model that it does not descend from."""

    def is_related(attrs: Mapping[Any, Any]) -> bool:
        origins = str(attrs.get(ORIGINS, "")).split()
        return is_model(attrs) and (
            target.path in state.paths or bool(set(origins) & set(state.manifest.origins))
        )

    with ExitStack() as stack:
        if (target.path in state.paths and target.exists()) or is_related(_attributes(target, path, options)):
            stack.enter_context(locked(target))
            attrs = _attributes(target, path, options)
            if is_related(attrs) and _revision(attrs) not in state.revisions:
                raise InputError(
                    f"{target.shown} has been replaced since this model was loaded or saved, and saving "
                    "would lose what was added there: load it and update again, or save under another name"
                )
        yield
        note_file(state, target, read_attributes(path, options))
