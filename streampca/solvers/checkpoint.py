"""A folder in which a fit keeps its passes, so that the same fit can take them up again.

Solvers are deterministic, so a fit resumes by running from the start and finding its passes done. A pass is
known by a digest of its operands and its blocks: a state never serves a pass that differs in any way.
"""

from __future__ import annotations

import hashlib
import io
import json
import operator
import pickle
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any

import dask
import fsspec
import numpy as np
from dask.typing import Key

from streampca import moments, preprocess
from streampca.block import Block
from streampca.engine import Executor, Partition, Reduction
from streampca.engine.partition import Inputs, Read, tiling
from streampca.errors import InputError
from streampca.model_file.records import Record, Schema, from_json, to_json
from streampca.preprocess.regression import Basis
from streampca.readers import Source
from streampca.readers.filesystem import wrap_io_errors
from streampca.readers.variables import stored_chunks
from streampca.readers.xarray_objects import comes_from_open
from streampca.typing import Array, PathLike, StorageOptions
from streampca.writers.target import Target, stage

_MARK = "streampca-checkpoint.json"
_OURS = re.compile(rf"pass-[0-9a-f]+\.npz|\.(pass-|{_MARK}).*\.tmp")
_WORK_PER_SAVE = 20  # saving takes at most one part in this many of the time
_PROBES, _PROBED_VALUES = 4, 1024
_HASHED_VALUES = 1 << 20


@cache
def _state_schema() -> Schema:
    """List the classes that a state may be made of: those that `moments` and `preprocess` export.

    A checkpoint serves only the version that wrote it, so the classes' own names will do.
    """
    exported = (getattr(package, name) for package in (moments, preprocess) for name in package.__all__)
    kinds: list[Any] = [Basis, *filter(is_dataclass, exported)]
    return Schema(map(Record.mirroring, kinds))


class Digest(pickle.Pickler):
    """A hash of any values, by content alone. Pickle only walks them: its bytes are hashed, and never kept.

    Attributes
    ----------
    text : str
        The hash.
    arrays : list of ndarray
        The arrays that were met on the way.
    """

    def __init__(self, *values: Any) -> None:
        self.hash = hashlib.sha256()
        self.arrays: list[Array] = []
        super().__init__(SimpleNamespace(write=self.hash.update), 5)
        self.fast = True  # no memo, which would tell equal objects from identical ones
        self.dump(values)
        self.text = self.hash.hexdigest()[:32]

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, np.generic | float | int):
            return repr(value.item() if isinstance(value, np.generic) else value)
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return None
        self.arrays.append(value)
        self.hash.update(value.ravel().view(np.uint8).data)
        return f"{value.dtype.str}{value.shape}"


@dataclass(frozen=True, eq=False)
class _Probe:
    """Reads a short run of values."""

    place: tuple[slice, ...]
    first_column: int = 0
    keys: tuple[Key, ...] = ()

    def __call__(self, inputs: Inputs, *chunks: Array) -> Block:
        return Block.whole(inputs[0][self.place].reshape(1, -1))


def _probes(array: Any) -> Partition:
    """Pick short runs of values along the diagonal."""
    reads = []
    for step in range(_PROBES):
        *outer, last = (step * size // _PROBES for size in array.shape)
        reads.append(_Probe((*(slice(at, at + 1) for at in outer), slice(last, last + _PROBED_VALUES))))
    return Partition(reads, {0: array})


def _hash_block(digests: list[str], block: Block) -> list[str]:
    digests += (
        Digest(part.rows, part.columns, part.values).text for part in block.split_rows(_HASHED_VALUES)
    )
    return digests


def _written(path: Path) -> list[tuple[int, int]]:
    """List the sizes and times of the files of a store that another library reads."""
    statuses = [file.stat() for file in sorted([path, *path.rglob("*")]) if file.is_file()]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _dask_names(array: Any) -> tuple[str, ...]:
    if comes_from_open(array):
        raise InputError(
            "a fit that resumes could not know this data again, as it is computed from `streampca.open`: "
            "pass the path or the unchanged dataset, or open it with xarray"
        )
    return (array.name,) if dask.is_dask_collection(array) else ()


def data_identity(source: Source, executor: Executor) -> str:
    """Hash files by size, time and a few values; a Dask array by its name; the rest by every value."""
    stored = tuple(field for field in source.fields if not dask.is_dask_collection(field.array))
    stores = stored_chunks(source, source.sample_dims[0]).values()
    facts: list[Any] = [
        [(field.name, field.sizes, field.array.dtype.str, field.chunk_sizes) for field in source.fields],
        [_dask_names(field.array) for field in source.fields],
        (source.sample_dims, source.files, sorted(source.options.items())),
        [chunks.digests[-1] for store in stores for chunks in store],
        [] if source.files else [_written(Path(path)) for path in source.paths if Path(path).exists()],
    ]
    hashing = Reduction("identify", _hash_block, operator.add, list)
    for field in stored if source.n_samples else ():
        if source.paths and not source.in_memory:
            partition = _probes(field.array)
        else:
            partition = tiling(
                replace(source, fields=(field,)), "rows", _HASHED_VALUES, whole=False
            ).regions()
        facts.append(sorted(replace(executor, threads=1, progress=False).reduce(hashing, partition) or ()))
    return Digest(facts).text


class Checkpoint:
    """A folder with a file that identifies the fit, and a file for each pass."""

    def __init__(self, folder: Target) -> None:
        self.folder, self.fs = folder, folder.filesystem or fsspec.filesystem("file")
        self.next_save = 0.0

    def file(self, name: str) -> Target:
        return Target(
            f"{self.folder.path}/{name}", f"{self.folder.display_name}/{name}", self.folder.filesystem
        )

    def read(self, name: str) -> bytes | None:
        with wrap_io_errors(self.file(name).display_name), suppress(FileNotFoundError):
            return bytes(self.fs.cat_file(self.file(name).path))
        return None

    def names(self) -> list[str]:
        paths = self.fs.ls(self.folder.path, detail=False) if self.folder.exists() else []
        return [posixpath.basename(path) for path in paths]

    def open(self, identity: dict[str, str]) -> None:
        """Start a checkpoint, or make sure that the one here is of this very fit."""
        shown, names = self.folder.display_name, self.names()
        if _MARK not in names:
            if not all(map(_OURS.fullmatch, names)):
                raise InputError(f"{shown} exists and is not a checkpoint: choose another path")
            if not self.fs.async_impl:  # an object store has no folders
                self.fs.makedirs(self.folder.path, exist_ok=True)
            with stage(self.file(_MARK)) as path:
                path.write_text(json.dumps(identity))
            return
        with wrap_io_errors(self.file(_MARK).display_name):
            found = dict(json.loads(self.read(_MARK) or b""))
        for aspect, value in identity.items():
            if found.get(aspect) != value:
                raise InputError(
                    f"the checkpoint {shown} was made with other {aspect}: "
                    "delete it to start again, or choose another path"
                )

    def saved_pass(self, reduction: Reduction[Any], reads: Sequence[Read]) -> _SavedPass:
        """Return the place of one pass."""
        return _SavedPass(self, Digest(reduction.update, reduction.init, [read.place for read in reads]))

    def remove(self) -> None:
        """Delete the checkpoint's own files, the one that identifies it last."""
        for name in (*filter(_OURS.fullmatch, self.names()), _MARK):
            with suppress(FileNotFoundError):
                self.fs.rm_file(self.file(name).path)
        if not self.fs.async_impl:
            with suppress(OSError):
                self.fs.rmdir(self.folder.path)


class _SavedPass:
    """The file of one pass. An array that is an operand of the pass is stored by reference."""

    def __init__(self, checkpoint: Checkpoint, digest: Digest) -> None:
        self.checkpoint, self.name, self.saved = checkpoint, f"pass-{digest.text}.npz", 0
        self.operands = {f"operand_{number}": array for number, array in enumerate(digest.arrays)}

    def restore(self) -> tuple[Any, int]:
        if (stored := self.checkpoint.read(self.name)) is None:
            return None, 0
        # A damaged file fails its checksums, and costs only the pass that it held.
        with suppress(zipfile.BadZipFile, EOFError, ValueError), np.load(io.BytesIO(stored)) as arrays:
            document, done = json.loads(arrays["contents"].tobytes())
            state = _state_schema().decode(from_json(document, {**arrays, **self.operands}.__getitem__))
            self.saved = done
            return state, done
        return None, 0

    def due(self) -> bool:
        return monotonic() >= self.checkpoint.next_save

    def save(self, state: Any, done: int) -> None:
        if done == self.saved:
            return
        began, names = monotonic(), {id(array): name for name, array in self.operands.items()}
        arrays: dict[str, Array] = {}

        def store(array: Array) -> str:
            if id(array) not in names:
                names[id(array)] = f"array_{len(arrays)}"
                arrays[names[id(array)]] = array
            return names[id(array)]

        document = to_json(_state_schema().encode(state), store)
        contents = np.frombuffer(json.dumps([document, done]).encode(), np.uint8)
        with stage(self.checkpoint.file(self.name)) as path, path.open("wb") as file:
            np.savez(file, contents=contents, allow_pickle=False, **arrays)
        self.saved, self.checkpoint.next_save = done, began + _WORK_PER_SAVE * (monotonic() - began)


@contextmanager
def checkpointing(
    path: PathLike, storage_options: StorageOptions, source: Source, options: Any, executor: Executor
) -> Iterator[Executor]:
    """Yield an executor with a checkpoint for this fit, which is removed if the fit succeeds."""
    folder = Target.of(path, storage_options)
    folder.check_not_input(source.all_paths)
    folder.check_folder()
    checkpoint = Checkpoint(folder)
    data = data_identity(source, executor)
    checkpoint.open({"software": version("streampca"), "data": data, "options": Digest(options).text})
    yield replace(executor, checkpoint=checkpoint.saved_pass)
    checkpoint.remove()
