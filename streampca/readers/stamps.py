"""Whether the chunks of a Zarr store were written again, told without reading them."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.readers.lazy import Array, LazyArray, Stacked
from streampca.readers.origins import is_a
from streampca.readers.source import Source
from streampca.readers.storage import wrap_io_errors


@dataclass(frozen=True, eq=False)
class StoredChunks:
    """One variable of one store.

    Attributes:
        fill: the value of whatever has not been written.
        length: the steps that one file holds.
        stamps: for each count of file lengths from the start, a digest of those files' sizes and times.
        listed: False where the server lists no files, so that `stamps` tell only of the metadata.
    """

    field: int
    fill: float
    length: int
    stamps: list[int]
    listed: bool


def _leaves(array: Any, axis: int) -> Iterator[tuple[Any, int]]:
    if is_a(array, "streampca.readers.zarr_chunks", "ZarrChunks"):
        yield array, axis
    elif isinstance(array, LazyArray):
        for inner in array.inner:
            yield from _leaves(inner, axis - isinstance(array, Stacked))


def _stamps(files: Any, axis: int, listed: bool) -> list[int]:
    found: list[list[Any]] = [[] for _ in range(files.grid[axis] if axis >= 0 else 1)]
    for position, stamp in zip(np.ndindex(files.grid), files.file_stamps() if listed else (), strict=False):
        if stamp is not None:
            found[position[axis] if axis >= 0 else 0].append((position, *stamp))
    digests = [zlib.crc32(str(files.metadata).encode())]
    for stamps in found:
        digests.append(zlib.crc32(repr(stamps).encode(), digests[-1]))
    return digests


def stored_chunks(source: Source, dim: str) -> dict[str, list[StoredChunks]]:
    """For each Zarr store behind the source, its variables as they are cut along `dim`."""
    stores = defaultdict(list)
    for number, field in enumerate(source.fields):
        for chunks, axis in _leaves(field.array, field.dims.index(dim)):
            raw: Array = np.array([chunks.array.fill_value or 0], chunks.array.dtype.newbyteorder("="))
            listed = chunks.folder.listable
            with wrap_io_errors(chunks.folder.name):
                stamps = _stamps(chunks.files, axis, listed)
            fill, length = float(chunks.coding.decoded(raw)[0]), chunks.files.cell[axis] if axis >= 0 else 1
            stores[chunks.folder.name].append(StoredChunks(number, fill, length, stamps, listed))
    return dict(stores)
