"""The files of one Zarr array: which are there, and whether they have been written again."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from streampca.readers.decoding import CODING_ATTRS
from streampca.readers.lazy import Array, thread_map
from streampca.readers.storage import File, changed, describe, remote_stamp, wrap_io_errors

_ALWAYS_WATCHED = 20_000  # files


class ArrayFiles:
    """Attributes:
    folder: holds the metadata and the chunks.
    cell: the shape of what one file holds: a shard, or else a chunk.
    metadata: what the files meant on opening.
    stamp: of the metadata then. It changes with an append, and when the array is made anew.
    """

    def __init__(self, array: Any, folder: File) -> None:
        self.folder, self.name, self.remote = folder, folder.name, folder.remote
        self.key_of, self.version = array.metadata.encode_chunk_key, array.metadata.zarr_format
        self.cell: tuple[int, ...] = array.shards or array.chunks
        self.size: int = array.size
        self.cell_bytes = prod(self.cell) * array.dtype.itemsize
        self.grid = tuple(-(-size // step) for size, step in zip(array.shape, self.cell, strict=True))
        self.stamp, self.metadata = self._stamp(), self._stored_metadata()

    @property
    def _metadata_key(self) -> str:
        return ".zarray" if self.version == 2 else "zarr.json"

    def _file_stamp(self, key: str) -> tuple[int, str] | None:
        try:
            file = describe(self.folder.child(key), self.folder.fs, self.name)
        except FileNotFoundError:
            return None
        return file.size, file.stamp

    def _stamp(self) -> str:
        return (self._file_stamp(self._metadata_key) or (0, ""))[1]

    def _stored_metadata(self) -> str | None:
        """The array's metadata but for its shape, which an append changes."""
        keys = [self._metadata_key, *[".zattrs"] * (self.version == 2)]
        text, *apart = thread_map(self.folder.key, keys, self.remote)
        if text is None:
            return None
        stored = json.loads(bytes(text))
        stored.pop("shape", None)
        attrs = json.loads(bytes(apart[0] or b"{}")) if apart else stored.pop("attributes", {})
        return json.dumps([stored, [attrs.get(name) for name in CODING_ATTRS]], sort_keys=True)

    def check_metadata(self) -> None:
        # Otherwise a store that was moved or deleted would read as absent chunks.
        if self.metadata is None or self._stored_metadata() != self.metadata:
            raise changed(self.name)
        # One that was made anew holds other samples under our labels. At a URL, asking would slow each read.
        if not self.remote and self._stamp() != self.stamp and not self._has_grown():
            raise changed(self.name)

    def _has_grown(self) -> bool:
        shape = json.loads(bytes(self.folder.key(self._metadata_key) or b"{}")).get("shape", ())
        return prod(shape) > self.size

    def file_stamps(self) -> list[tuple[int, Any] | None]:
        """The size and the stamp of each file in C order; None where it is absent."""
        folder, keys = self.folder, map(self.key_of, product(*map(range, self.grid)))
        with wrap_io_errors(self.name):
            if not self.remote:
                return [_local_stamp(folder.child(key)) for key in keys]
            folder.fs.invalidate_cache()
            if not folder.listable:
                return thread_map(self._file_stamp, keys, True)
            listing = folder.fs.find(folder.path, detail=True)
        found = (listing.get(folder.child(key)) for key in keys)
        return [None if info is None else (info["size"], remote_stamp(info)) for info in found]

    def absent(self) -> Array:
        return np.array([stamp is None for stamp in self.file_stamps()], bool).reshape(self.grid)

    def state(self, with_chunks: bool) -> int:
        """A digest of the files. Raises if the array is no longer the one that was opened."""
        if self.folder.archive is not None:
            self.folder.archive.check_unchanged()
        with wrap_io_errors(self.name):
            if self.remote:
                self.folder.fs.invalidate_cache()
            stamp, stamps = thread_map(
                lambda ask: ask(), [self._stamp, self.file_stamps if with_chunks else list], self.remote
            )
        if stamp != self.stamp or self.metadata is None:
            raise changed(self.name)
        return hash(tuple(stamps))

    def snapshot(self, job_bytes: int) -> Snapshot:
        """Listing a vast store would take far longer than a job that reads a little of it."""
        with_chunks = prod(self.grid) <= _ALWAYS_WATCHED + 64 * job_bytes // self.cell_bytes
        return Snapshot(self, with_chunks, self.state(with_chunks))


def _local_stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Snapshot:
    """The state of an array's files at the start of a job."""

    files: ArrayFiles
    with_chunks: bool
    state: int

    @property
    def remote(self) -> bool:
        return self.files.remote

    def check_unchanged(self) -> None:
        if self.files.state(self.with_chunks) != self.state:
            raise changed(self.files.name)
