"""Where an output goes, and what it may not replace."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from streampca.errors import InputError
from streampca.locations import ZARR_MARKS, Location, Options, file_system, is_url, local_path, redact

_OUR_CHUNK = re.compile(r"(/streampca_[^/]+)?/[^/]+/c(\.\d+)+")


@dataclass(frozen=True)
class Target:
    """A local path with its links resolved, or a path on a remote file system."""

    path: str
    shown: str
    remote: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, out: Location, storage_options: Options) -> Target:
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
        if self.remote is None:
            return os.path.exists(self.path)
        self.remote.invalidate_cache()
        return bool(self.remote.exists(self.path))

    def is_empty_file(self) -> bool:
        size = os.path.getsize if self.remote is None else self.remote.size
        return (self.remote or os.path).isfile(self.path) and not size(self.path)

    def is_empty(self) -> bool:
        return self.is_empty_file() or (
            self.remote is None and self._is_folder() and not os.listdir(self.path)
        )

    def _is_folder(self) -> bool:
        return bool((self.remote or os.path).isdir(self.path))

    def _is_zarr_store(self) -> bool:
        if any((self.remote or os.path).exists(f"{self.path}/{mark}") for mark in ZARR_MARKS):
            return True
        if self.remote is None:
            return not os.listdir(self.path)
        # A write that was killed leaves chunks and no metadata.
        return all(_OUR_CHUNK.fullmatch(key.removeprefix(self.path)) for key in self.remote.find(self.path))

    def check_folder(self) -> None:
        if self.remote is None:
            folder = os.path.dirname(self.path)
            if not os.path.isdir(folder):
                raise InputError(f"cannot write {self.shown}: there is no folder {folder}; create it first")
            if not os.access(folder, os.W_OK | os.X_OK):
                raise InputError(f"cannot write {self.shown}: {folder} is read-only; choose another folder")

    def check_replaceable(self, overwrite: bool, as_store: bool) -> None:
        if not self.exists():
            return
        if self._is_folder():
            if not (as_store and self._is_zarr_store()):
                fault = "a folder that is not a Zarr store" if as_store else "a folder"
                raise InputError(f"{self.shown} is {fault}, and is never replaced: choose another output")
        elif self.remote is None and not os.path.isfile(self.path):
            raise InputError(f"{self.shown} is not an ordinary file: choose another output")
        if not overwrite:
            raise InputError(
                f"{self.shown} exists: choose another output, or pass overwrite=True (--overwrite)"
            )

    def _spellings(self, location: str) -> set[PurePosixPath | Path]:
        """The paths by which an input could meet this target."""
        location = location.rpartition("::")[2] if "://" in location else location
        if is_url(location) != (self.remote is not None):
            return set()
        if self.remote is not None:
            protocols = self.remote.protocol
            same = location.partition("://")[0] in ((protocols,) if isinstance(protocols, str) else protocols)
            return {PurePosixPath(fsspec.core.strip_protocol(location))} if same else set()
        path = Path(local_path(location))
        return {path.resolve(), path.parent.resolve() / path.name}

    def check_apart_from(self, inputs: Iterable[Location]) -> None:
        ours = Path(self.path) if self.remote is None else PurePosixPath(self.path)
        on_disk = self.remote is None and os.path.exists(ours)
        for location in (os.fspath(each) for each in inputs):
            for theirs in self._spellings(location):
                if ours == theirs or (on_disk and os.path.exists(theirs) and os.path.samefile(ours, theirs)):
                    relation = "is also"
                elif ours.is_relative_to(theirs):
                    relation = "lies inside"
                elif theirs.is_relative_to(ours):
                    relation = "holds"
                else:
                    continue
                raise InputError(
                    f"the output {self.shown} {relation} the input {redact(location)}: choose another output"
                )
