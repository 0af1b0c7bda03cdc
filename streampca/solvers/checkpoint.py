"""A folder in which a fit keeps its passes, so that the same fit can take them up again.

Solvers are deterministic, so a fit resumes by running from the start and finding its passes done. A pass is
known by a digest of its operands and its blocks: a state never serves a pass that differs in any way.
"""

from __future__ import annotations

import io
import json
import posixpath
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass, replace
from importlib.metadata import version
from time import monotonic
from typing import Any

import fsspec
import numpy as np

from streampca.errors import InputError
from streampca.graph import Executor
from streampca.model_file.records import Record, Schema
from streampca.model_file.tree import from_json, to_json
from streampca.readers import Source
from streampca.readers.storage import wrap_io_errors
from streampca.solvers.identity import Digest, data_identity, place
from streampca.typing import Array
from streampca.writers.staging import stage
from streampca.writers.target import Location, Options, Target

_MARK = "streampca-checkpoint.json"
_OURS = re.compile(rf"pass-[0-9a-f]+\.npz|\.(pass-|{_MARK}).*\.tmp")
_STATE_LAYERS = (
    "streampca.moments",
    "streampca.preprocess",
    "streampca.solvers",
    "streampca.models",
    "streampca.graph.side_sum",
)
_WORK_PER_SAVE = 20  # saving takes at most one part in this many of the time


def _state_classes() -> Iterable[type]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_STATE_LAYERS):
            for kind in vars(module).values():
                record = isinstance(kind, type) and (is_dataclass(kind) or hasattr(kind, "_fields"))
                if record and kind.__module__ == name:
                    yield kind


def _state_schema() -> Schema:
    """A checkpoint serves only the version that wrote it, so the classes' own names will do."""
    return Schema(map(Record.mirroring, _state_classes()))


class Checkpoint:
    def __init__(self, folder: Target) -> None:
        self.folder, self.fs = folder, folder.remote or fsspec.filesystem("file")
        self.next_save = 0.0

    def file(self, name: str) -> Target:
        return Target(f"{self.folder.path}/{name}", f"{self.folder.shown}/{name}", self.folder.remote)

    def read(self, name: str) -> bytes | None:
        with wrap_io_errors(self.file(name).shown), suppress(FileNotFoundError):
            return bytes(self.fs.cat_file(self.file(name).path))
        return None

    def names(self) -> list[str]:
        paths = self.fs.ls(self.folder.path, detail=False) if self.folder.exists() else []
        return [posixpath.basename(path) for path in paths]

    def claim(self, identity: dict[str, str]) -> None:
        """Start a checkpoint, or make sure that the one here is of this very fit."""
        shown, names = self.folder.shown, self.names()
        if _MARK not in names:
            if not all(map(_OURS.fullmatch, names)):
                raise InputError(f"{shown} exists and is not a checkpoint: choose another path")
            if not self.fs.async_impl:  # an object store has no folders
                self.fs.makedirs(self.folder.path, exist_ok=True)
            with stage(self.file(_MARK)) as path:
                path.write_text(json.dumps(identity))
            return
        with wrap_io_errors(self.file(_MARK).shown):
            found = dict(json.loads(self.read(_MARK) or b""))
        for aspect, value in identity.items():
            if found.get(aspect) != value:
                raise InputError(
                    f"the checkpoint {shown} was made with other {aspect}: "
                    "delete it to start again, or choose another path"
                )

    def entry(self, loads: Sequence[Any], step: Any) -> _Entry:
        return _Entry(self, Digest(step, [place(load) for load in loads]))

    def remove(self) -> None:
        """Only its own files, the mark last."""
        for name in (*filter(_OURS.fullmatch, self.names()), _MARK):
            with suppress(FileNotFoundError):
                self.fs.rm_file(self.file(name).path)
        if not self.fs.async_impl:
            with suppress(OSError):
                self.fs.rmdir(self.folder.path)


class _Entry:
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
    path: Location, storage_options: Options, source: Source, options: Any, executor: Executor
) -> Iterator[Executor]:
    """`resources` with a checkpoint for this fit, which is removed if the block succeeds."""
    folder = Target.of(path, storage_options)
    folder.check_apart_from(source.all_paths)
    folder.check_folder()
    checkpoint = Checkpoint(folder)
    data = data_identity(source, executor)
    checkpoint.claim({"software": version("streampca"), "data": data, "options": Digest(options).text})
    yield replace(executor, checkpoint=checkpoint)
    checkpoint.remove()
