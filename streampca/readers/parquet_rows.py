"""Rows of a Parquet file. A row group can only be decoded from its start, and may be gigabytes long."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate
from typing import IO, Any

import numpy as np

from streampca.errors import InputError, require
from streampca.readers.lazy import Array, Box, LazyArray, chunk_overlaps, edge_overlaps, lengths
from streampca.readers.storage import File, wrap_io_errors

BATCH_BYTES = 2 << 20
WHOLE_GROUP_BYTES = 64 << 20
PANEL_COLUMNS = 32  # the decoder keeps a page and a dictionary for every column that it is reading
Tiles = Generator[tuple[tuple[int, int], Array], None, None]


@contextmanager
def open_file(file: File, metadata: Any = None) -> Iterator[Any]:
    pq, pa = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    with file.open() as handle, closing(handle if file.remote else pa.OSFile(file.path)) as source:
        yield pq.ParquetFile(
            source, metadata=metadata, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        )


class _Cursor:
    """The tiles of one long row group. Those decoded before their turn wait in a scratch file."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.tiles: Tiles | None = None
        self.passed: set[tuple[int, int]] = set()
        self.saved: dict[tuple[int, int], int] = {}
        self.scratch: IO[bytes] | None = None
        self.rereading = False

    def get(self, key: tuple[int, int], last: tuple[int, int], start: Callable[[], Tiles]) -> Array:
        with self.lock:
            if self.scratch is not None and key in self.saved:
                self.scratch.seek(self.saved[key])
                tile = np.lib.format.read_array(self.scratch)
                if not self.rereading:
                    del self.saved[key]
                if not self.saved:
                    self.scratch.close()
                    self.scratch = None
                return tile
            # Where tiles are asked for twice, keep them all: starting again each time is quadratic.
            midway = self.tiles is not None or key == last or bool(self.saved)
            self.rereading |= key in self.passed and midway and len(self.passed) > 1
            if self.tiles is None or key in self.passed:
                self.tiles, self.passed = start(), set()
            tiles, self.tiles = self.tiles, None
            for found, tile in tiles:
                self.passed.add(found)
                if found not in self.saved and (found != key or self.rereading):
                    self._save(found, tile)
                if found == key:
                    self.tiles = None if found == last else tiles
                    return tile
            raise OSError("a row group has fewer rows than it states")

    def _save(self, key: tuple[int, int], tile: Array) -> None:
        if self.scratch is None:
            self.scratch = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.scratch.close)
        offset = self.scratch.seek(0, os.SEEK_END)
        np.lib.format.write_array(self.scratch, tile)
        self.saved[key] = offset


class RowGroups(LazyArray):
    def __init__(
        self, file: File, metadata: Any, columns: list[str], width: int, dtype: np.dtype[Any], is_vector: bool
    ) -> None:
        self.file, self.metadata, self.columns, self.is_vector = file, metadata, columns, is_vector
        self.rows = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self.edges = [0, *accumulate(self.rows)]
        self.shape, self.dtype, self.remote = (self.edges[-1], width), dtype, file.remote
        self.cursors: dict[int, _Cursor] = {}
        self.batch_rows = max(1, BATCH_BYTES * (1 if is_vector else 4) // (width * dtype.itemsize))
        self.chunk_sizes = [
            length
            for group, rows in enumerate(self.rows)
            for length in (lengths(self.batch_rows, rows) if self._is_long(group) else (rows,))
        ]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cursors": {}}

    def _is_long(self, group: int) -> bool:
        return bool(self.rows[group] * self.shape[1] * self.dtype.itemsize > WHOLE_GROUP_BYTES)

    def _tile_shape(self, group: int) -> tuple[int, int]:
        in_panels = self._is_long(group) and not self.is_vector
        return self.batch_rows, PANEL_COLUMNS if in_panels else self.shape[1]

    def read_into(self, box: Box, out: Array) -> None:
        with wrap_io_errors(self.file.name):
            self.file.check_unchanged()  # a cursor may hold it open
            for group, rows, target in edge_overlaps(box[0], self.edges):
                self._read_group(group, (rows, box[1]), out[target])

    def _read_group(self, group: int, box: Box, out: Array) -> None:
        height, width = self._tile_shape(group)
        last = (self.rows[group] - 1) // height, (self.shape[1] - 1) // width
        overlaps = sorted(chunk_overlaps(box, (height, width)), key=lambda overlap: overlap[0][::-1])
        if self._is_long(group):
            cursor = self.cursors.setdefault(group, _Cursor())
            for (row, panel), inside, target in overlaps:
                out[target] = cursor.get((row, panel), last, partial(self._tiles, group))[inside]
            return
        with closing(self._tiles(group)) as tiles:
            for position, inside, target in overlaps:
                out[target] = next(tile for found, tile in tiles if found == position)[inside]

    def _tiles(self, group: int) -> Tiles:
        # A cursor holds this generator, which must not hold the cursor in turn.
        height, width = self._tile_shape(group)
        convert = partial(_vectors, self.shape[1], self.file.name) if self.is_vector else _columns
        panels = [self.columns[i : i + width] for i in range(0, len(self.columns), width)]
        return _decode(self.file, self.metadata, group, panels, height, partial(convert, self.dtype))


def _decode(
    file: File,
    metadata: Any,
    group: int,
    panels: list[list[str]],
    height: int,
    convert: Callable[[Any], Array],
) -> Tiles:
    with open_file(file, metadata) as parquet:
        for panel, columns in enumerate(panels):
            for row, batch in enumerate(parquet.iter_batches(height, [group], columns, use_threads=False)):
                yield (row, panel), convert(batch.select(columns))


def _columns(dtype: np.dtype[Any], batch: Any) -> Array:
    return np.array([column.to_numpy(zero_copy_only=False) for column in batch.columns], dtype).T


def _vectors(width: int, where: str, dtype: np.dtype[Any], batch: Any) -> Array:
    """A null row is a missing sample."""
    column = batch[0]
    sizes = require("pyarrow.compute", "parquet").list_value_length(column).fill_null(width).to_numpy()
    if (sizes != width).any():
        raise InputError(
            f"column {batch.schema.names[0]!r} of {where} has lists of {width} and of "
            f"{sizes[sizes != width][0]} values: give every row the same length"
        )
    values = np.asarray(column.flatten().to_numpy(zero_copy_only=False), dtype).reshape(-1, width)
    if not column.null_count:
        return values
    filled = np.full((len(column), width), np.nan, dtype)
    filled[column.is_valid().to_numpy(zero_copy_only=False)] = values
    return filled
