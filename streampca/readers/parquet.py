"""Parquet files, with numeric columns or one list column of embeddings.

A row group can be decoded only from its start, and may be gigabytes long. So a long one is decoded in
batches of a few rows and columns, by a cursor that keeps its place between reads.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate
from typing import IO, Any

import numpy as np
import pandas as pd

from streampca.errors import InputError, require
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.lazy import LazyArray, Region, chunk_lengths, chunk_overlaps, edge_overlaps
from streampca.readers.source import ReadOptions, format_names
from streampca.readers.tables import (
    TableFile,
    check_has_features,
    check_label,
    common_type,
    in_column_order,
    score_columns,
    wanted_columns,
)
from streampca.typing import Array

BATCH_BYTES = 2 << 20
WHOLE_GROUP_BYTES = 64 << 20
BATCH_COLUMNS = 32  # the decoder keeps a page and a dictionary for every column that it is reading
Batches = Generator[tuple[tuple[int, int], Array], None, None]
_LONGEST_LABEL = 200  # bytes a row; longer text is a document, and may not fit in memory


@contextmanager
def open_parquet_file(file: File, metadata: Any = None) -> Iterator[Any]:
    """Open a file as a `pyarrow.parquet.ParquetFile`."""
    pq, pa = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    with file.open() as handle, closing(handle if file.remote else pa.OSFile(file.path)) as source:
        yield pq.ParquetFile(
            source, metadata=metadata, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        )


class _RowGroupCursor:
    """Random access to the batches of one long row group, which are decoded in a fixed order.

    A batch that is decoded before it is asked for is spilled to a temporary file.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.batches: Batches | None = None
        self.passed: set[tuple[int, int]] = set()
        self.saved: dict[tuple[int, int], int] = {}
        self.scratch: IO[bytes] | None = None
        self.rereading = False

    def get(self, key: tuple[int, int], last: tuple[int, int], start: Callable[[], Batches]) -> Array:
        """The batch at `key`. `last` is the final key, and `start` begins decoding from the first."""
        with self.lock:
            if self.scratch is not None and key in self.saved:
                self.scratch.seek(self.saved[key])
                values = np.lib.format.read_array(self.scratch)
                if not self.rereading:
                    del self.saved[key]
                if not self.saved:
                    self.scratch.close()
                    self.scratch = None
                return values
            # Where batches are asked for twice, keep them all: starting again each time is quadratic.
            midway = self.batches is not None or key == last or bool(self.saved)
            self.rereading |= key in self.passed and midway and len(self.passed) > 1
            if self.batches is None or key in self.passed:
                self.batches, self.passed = start(), set()
            batches, self.batches = self.batches, None
            for found, values in batches:
                self.passed.add(found)
                if found not in self.saved and (found != key or self.rereading):
                    self._save(found, values)
                if found == key:
                    self.batches = None if found == last else batches
                    return values
            raise OSError("a row group has fewer rows than it states")

    def _save(self, key: tuple[int, int], values: Array) -> None:
        if self.scratch is None:
            self.scratch = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self.scratch.close)
        offset = self.scratch.seek(0, os.SEEK_END)
        np.lib.format.write_array(self.scratch, values)
        self.saved[key] = offset


class ParquetArray(LazyArray):
    """The numeric columns of a Parquet file or, if `is_vector`, the items of one list column."""

    def __init__(
        self, file: File, metadata: Any, columns: list[str], width: int, dtype: np.dtype[Any], is_vector: bool
    ) -> None:
        self.file, self.metadata, self.columns, self.is_vector = file, metadata, columns, is_vector
        self.rows = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self.edges = [0, *accumulate(self.rows)]
        self.shape, self.dtype, self.remote = (self.edges[-1], width), dtype, file.remote
        self.cursors: dict[int, _RowGroupCursor] = {}
        self.batch_rows = max(1, BATCH_BYTES * (1 if is_vector else 4) // (width * dtype.itemsize))
        self.chunk_sizes = [
            length
            for group, rows in enumerate(self.rows)
            for length in (chunk_lengths(self.batch_rows, rows) if self._is_long(group) else (rows,))
        ]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cursors": {}}

    def _is_long(self, group: int) -> bool:
        return bool(self.rows[group] * self.shape[1] * self.dtype.itemsize > WHOLE_GROUP_BYTES)

    def _batch_shape(self, group: int) -> tuple[int, int]:
        split = self._is_long(group) and not self.is_vector
        return self.batch_rows, BATCH_COLUMNS if split else self.shape[1]

    def read_into(self, region: Region, out: Array) -> None:
        with wrap_io_errors(self.file.name):
            self.file.check_unchanged()  # a cursor may hold it open
            for group, rows, target in edge_overlaps(region[0], self.edges):
                self._read_group(group, (rows, region[1]), out[target])

    def _read_group(self, group: int, region: Region, out: Array) -> None:
        height, width = self._batch_shape(group)
        last = (self.rows[group] - 1) // height, (self.shape[1] - 1) // width
        overlaps = sorted(chunk_overlaps(region, (height, width)), key=lambda overlap: overlap[0][::-1])
        if self._is_long(group):
            cursor = self.cursors.setdefault(group, _RowGroupCursor())
            for (row, column_block), inside, target in overlaps:
                out[target] = cursor.get((row, column_block), last, partial(self._batches, group))[inside]
            return
        with closing(self._batches(group)) as batches:
            for position, inside, target in overlaps:
                out[target] = next(values for found, values in batches if found == position)[inside]

    def _batches(self, group: int) -> Batches:
        # A cursor holds this generator, which must not hold the cursor in turn.
        height, width = self._batch_shape(group)
        convert = partial(_vectors, self.shape[1], self.file.name) if self.is_vector else _columns
        column_blocks = [self.columns[i : i + width] for i in range(0, len(self.columns), width)]
        return _decode(self.file, self.metadata, group, column_blocks, height, partial(convert, self.dtype))


def _decode(
    file: File,
    metadata: Any,
    group: int,
    column_blocks: list[list[str]],
    height: int,
    convert: Callable[[Any], Array],
) -> Batches:
    """The batches of a row group, each with its key: the numbers of its row block and its column block."""
    with open_parquet_file(file, metadata) as parquet:
        for column_block, columns in enumerate(column_blocks):
            for row, batch in enumerate(parquet.iter_batches(height, [group], columns, use_threads=False)):
                yield (row, column_block), convert(batch.select(columns))


def _columns(dtype: np.dtype[Any], batch: Any) -> Array:
    return np.array([column.to_numpy(zero_copy_only=False) for column in batch.columns], dtype).T


def _vectors(width: int, where: str, dtype: np.dtype[Any], batch: Any) -> Array:
    """A batch of a list column as a matrix. A null row becomes a row of NaN."""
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


def _is_number(kind: Any) -> bool:
    types = require("pyarrow.types", "parquet")
    return any(
        test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    )


def _is_vector(kind: Any) -> bool:
    return (
        "list<" in str(kind).partition(":")[0] and hasattr(kind, "value_type") and _is_number(kind.value_type)
    )


def _choose(types: dict[str, Any], wanted: list[str] | None, where: str) -> list[str]:
    """The columns to analyse: plain numeric ones, or one list column."""
    vectors = [name for name in wanted or types if _is_vector(types[name])]
    numbers = [name for name in wanted or types if _is_number(types[name])]
    for name in wanted or ():
        if name not in vectors and name not in numbers:
            raise InputError(f"column {name!r} of {where} holds {types[name]}, not numbers: leave it out")
    # Whole numbers beside embeddings are their keys.
    other_data = numbers if wanted else [name for name in numbers if "int" not in str(types[name])]
    if vectors and len(vectors + other_data) > 1:
        raise InputError(
            f"{where} has a list column beside other data, {format_names(vectors + other_data)}: "
            "choose one list column, or only plain columns, with variables="
        )
    return vectors or numbers


def _load_labels(parquet: Any, names: list[str], index: list[str]) -> pd.DataFrame:
    """Load the index and the label columns, leaving out any with long text."""
    metadata = parquet.metadata
    paths = {metadata.schema.column(i).path: i for i in range(metadata.num_columns)}

    def is_short(name: str) -> bool:
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        size = sum(group.column(paths[name]).total_uncompressed_size for group in groups)
        return bool(size <= _LONGEST_LABEL * metadata.num_rows + (1 << 20))

    names = [name for name in names if name in paths and is_short(name)]
    if not names and not index:
        return pd.DataFrame(index=pd.RangeIndex(metadata.num_rows))
    # As floats, long keys with a null among them would lose digits.
    frame: pd.DataFrame = parquet.read([*names, *index]).to_pandas(
        date_as_object=False, ignore_metadata=True, integer_object_nulls=True
    )
    if index:
        frame = frame.set_index(index)
        frame.index.names = [None if name.startswith("__index_level_") else name for name in index]
    return frame


def open_parquet(file: File, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Open a Parquet file. `order` is the order of the columns in an earlier file."""
    with open_parquet_file(file) as parquet:
        schema = parquet.schema_arrow
        stored_index = (schema.pandas_metadata or {}).get("index_columns", ())
        index = [name for name in stored_index if isinstance(name, str) and name in schema.names]
        wanted = wanted_columns([name for name in schema.names if name not in index], options, file.name)
        types = {field.name: field.type for field in schema if field.name not in index}
        data = {name: kind for name, kind in types.items() if name != options.key or name in (wanted or ())}
        columns = in_column_order(_choose(data, wanted, file.name), order)
        check_has_features(columns, parquet.metadata.num_rows, file.name)
        features: Sequence[Any] = columns
        kinds = [types[name] for name in columns]
        if is_vector := _is_vector(kinds[0]):
            first = next(parquet.iter_batches(1, columns=columns), None)
            features, kinds = range(len(first[0].flatten()) if first else 0), [kinds[0].value_type]
            if not features:
                raise InputError(
                    f"column {columns[0]!r} of {file.name} starts with no values: drop the empty rows"
                )
        all_labels = is_vector or score_columns(types, options)
        others = [
            n for n in types if n not in columns and (all_labels or n not in data or not _is_number(types[n]))
        ]
        labels = _load_labels(parquet, others, index)
        for entry in stored_index:  # pandas stores an evenly spaced index as its range
            if isinstance(entry, dict) and len(
                span := range(entry["start"], entry["stop"], entry["step"])
            ) == len(labels):
                labels.index = pd.RangeIndex.from_range(span, name=entry["name"])
        if wanted is None and not is_vector:
            for _, column in labels.drop(columns=[options.key], errors="ignore").items():
                check_label(column, file.name)
        dtype = common_type(np.dtype(kind.to_pandas_dtype()) for kind in set(kinds))
        array = ParquetArray(file, parquet.metadata, columns, len(features), dtype, is_vector)
        stored = {field.name: pd.ArrowDtype(field.type) for field in schema if field.name not in columns}
    return TableFile(array, array.chunk_sizes, features, labels, stored)
