"""Tables in Arrow's types, wherever they are stored: numeric columns, or one list column of embeddings.

Most row groups can be decoded only from their start, and one may be gigabytes long. So a long one is decoded
in batches of a few rows and columns, by a cursor that keeps its place between reads.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import accumulate
from typing import IO, Any

import numpy as np
import pandas as pd

from streampca.errors import InputError, require
from streampca.readers.filesystem import File, wrap_io_errors
from streampca.readers.label_columns import OBJECT_BYTES, batch_rows
from streampca.readers.lazy import (
    LazyArray,
    Region,
    StoredInput,
    chunk_lengths,
    chunk_overlaps,
    edge_overlaps,
)
from streampca.readers.scratch import made_temporary_directory
from streampca.readers.source import ReadOptions
from streampca.readers.tables import (
    HEAD_ROWS,
    TableFile,
    check_has_features,
    check_label,
    choose_features,
    common_type,
    in_column_order,
    score_columns,
    wanted_columns,
)
from streampca.readers.times import parse_iso
from streampca.typing import Array

BATCH_BYTES = 2 << 20
WHOLE_GROUP_BYTES = 64 << 20
BATCH_COLUMNS = 32  # the decoder keeps a page and a dictionary for every column that it is reading
_SAMPLED_ROWS = 32
Batches = Generator[tuple[tuple[int, int], Array], None, None]


class ArrowTable:
    """A table that yields record batches. A subclass sets `name`, `schema` and `rows`, and has `batches`.

    Attributes
    ----------
    name : str
        What a message calls it.
    schema : pyarrow.Schema
        Its columns.
    rows : sequence of int
        The lengths of the groups of rows that can be read separately.
    file : File or None
        The file that holds it.
    seekable : bool
        Whether `take` reads any rows of a group without those before them.
    columnar : bool
        Whether a few columns are read at no more than their share of the cost of all.
    read_buffer : int
        The bytes that a read decodes at once, if they can be many.
    in_memory, portable : bool
        As in `LazyArray`.
    """

    name: str
    schema: Any
    rows: Sequence[int]
    file: File | None = None
    seekable = False
    columnar = False
    read_buffer = 0
    in_memory = False
    portable = True

    def batches(self, group: int, columns: list[str], height: int) -> Generator[Any, None, None]:
        """Yield these columns of a group, as record batches of `height` rows but for the last."""
        for start in range(0, self.rows[group], height):
            yield self.take(group, columns, slice(start, min(start + height, self.rows[group])))

    def take(self, group: int, columns: list[str], rows: slice) -> Any:
        """Some rows of a group as one record batch, if the table is `seekable`."""
        raise NotImplementedError

    def stored_bytes(self, column: str) -> float:
        """The most that a row of a column takes on average in any group, if the format tells; else 0."""
        return 0

    def head(self, columns: list[str], n_rows: int) -> Any:
        """The first batch of at most so many rows, or None if the table has none."""
        for group in np.flatnonzero(self.rows)[:1].tolist():
            with closing(self.batches(group, columns, n_rows)) as batches:
                return next(batches)
        return None


def as_batch(table: Any) -> Any:
    """A pyarrow table with some rows as one record batch."""
    return table.combine_chunks().to_batches()[0]


def rebatched(batches: Iterable[Any], height: int) -> Iterator[Any]:
    """Cut and join record batches, so that all but the last have `height` rows."""
    join, held, count = require("pyarrow", "parquet").Table.from_batches, [], 0
    for batch in batches:
        while len(batch):
            held.append(batch.slice(0, height - count))
            batch, count = batch.slice(len(held[-1])), count + len(held[-1])
            if count == height:
                yield as_batch(join(held))
                held, count = [], 0
    if held:
        yield as_batch(join(held))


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
            self.scratch = tempfile.TemporaryFile(dir=made_temporary_directory())  # noqa: SIM115
            weakref.finalize(self, self.scratch.close)
        offset = self.scratch.seek(0, os.SEEK_END)
        np.lib.format.write_array(self.scratch, values)
        self.saved[key] = offset


class ArrowArray(LazyArray):
    """The numeric columns of a table or, if `is_vector`, the items of one list column."""

    def __init__(
        self, table: ArrowTable, columns: list[str], width: int, dtype: np.dtype[Any], is_vector: bool
    ) -> None:
        self.table, self.columns, self.is_vector, self.rows = table, columns, is_vector, table.rows
        self.edges = [0, *accumulate(self.rows)]
        self.shape, self.dtype = (self.edges[-1], width), dtype
        self.remote = table.file is not None and table.file.remote
        self.in_memory, self.portable = table.in_memory, table.portable
        self.cursors: dict[int, _RowGroupCursor] = {}
        self.batch_rows = max(1, BATCH_BYTES * (1 if is_vector else 4) // (width * dtype.itemsize))
        self.convert = partial(_vectors, width, table.name, dtype) if is_vector else partial(_columns, dtype)
        self.chunk_sizes = [
            length
            for group, rows in enumerate(self.rows)
            for length in (
                chunk_lengths(self.batch_rows, rows) if table.seekable or self._is_long(group) else (rows,)
            )
        ]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cursors": {}}

    @property
    def inputs(self) -> Sequence[StoredInput]:
        return [] if self.table.file is None else [self.table.file]

    def _is_long(self, group: int) -> bool:
        return bool(self.rows[group] * self.shape[1] * self.dtype.itemsize > WHOLE_GROUP_BYTES)

    def _batch_shape(self, group: int) -> tuple[int, int]:
        if self.is_vector and not self._is_long(group):  # so that what is decoded stays in the cache
            return -(-self.batch_rows // 4), self.shape[1]
        if self.is_vector or self.table.read_buffer or not (self._is_long(group) or self.table.columnar):
            return self.batch_rows, self.shape[1]
        columns = BATCH_BYTES // (max(1, self.rows[group]) * self.dtype.itemsize)
        return self.batch_rows, BATCH_COLUMNS if self._is_long(group) else max(columns, 1)

    @property
    def read_buffer(self) -> int:
        """What a read holds besides its result: some columns as they are stored, unpacked and decoded."""
        if self.is_vector or not self.table.columnar:
            return self.table.read_buffer
        return 3 * min(BATCH_BYTES, max(self.rows, default=0) * self.shape[1] * self.dtype.itemsize)

    def read_into(self, region: Region, out: Array) -> None:
        with wrap_io_errors(self.table.name):
            if self.table.file is not None:
                self.table.file.check_unchanged()  # a cursor may hold it open
            for group, rows, target in edge_overlaps(region[0], self.edges):
                read = self._take if self.table.seekable else self._read_group
                read(group, (rows, region[1]), out[target])

    def _take(self, group: int, region: Region, out: Array) -> None:
        columns, items = (
            (self.columns, region[1]) if self.is_vector else (self.columns[region[1]], slice(None))
        )
        for start in range(0, len(out), self.batch_rows):
            part, first = out[start : start + self.batch_rows], region[0].start + start
            part[...] = self.convert(self.table.take(group, columns, slice(first, first + len(part))))[
                :, items
            ]

    def _read_group(self, group: int, region: Region, out: Array) -> None:
        height, width = self._batch_shape(group)
        # A look at the first rows leaves the cursor alone, which would take it for a pass out of order.
        if head_only := region[0].stop <= min(HEAD_ROWS, self.batch_rows - 1):
            height = region[0].stop
        start = partial(_decode, self.table, group, self.columns, width, height, self.convert, head_only)
        last = (self.rows[group] - 1) // height, (self.shape[1] - 1) // width
        overlaps = sorted(chunk_overlaps(region, (height, width)), key=lambda overlap: overlap[0][::-1])
        if self._is_long(group) and not head_only:
            cursor = self.cursors.setdefault(group, _RowGroupCursor())
            for (row, column_block), inside, target in overlaps:
                out[target] = cursor.get((row, column_block), last, start)[inside]
            return
        with closing(start()) as batches:
            for position, inside, target in overlaps:
                out[target] = next(values for found, values in batches if found == position)[inside]


def _decode(
    table: ArrowTable,
    group: int,
    columns: list[str],
    width: int,
    height: int,
    convert: Callable[[Any], Array],
    first_only: bool,
) -> Batches:
    """The batches of a row group, each with its key: the numbers of its row block and its column block."""
    # This is no method, as a cursor holds the generator, which must not hold the cursor in turn.
    for column_block, first in enumerate(range(0, len(columns), width)):
        with closing(table.batches(group, columns[first : first + width], height)) as batches:
            for row, batch in enumerate(batches):
                yield (row, column_block), convert(batch)
                if first_only:
                    break


def _columns(dtype: np.dtype[Any], batch: Any) -> Array:
    return np.array([column.to_numpy(zero_copy_only=False) for column in batch.columns], dtype).T


def _vectors(width: int, where: str, dtype: np.dtype[Any], batch: Any) -> Array:
    """A batch of a list column as a matrix. A null row becomes a row of NaN."""
    column = batch[0]
    if getattr(column.type, "list_size", None) != width:
        sizes = column.value_lengths().drop_null().to_numpy()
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


def _without_views(kind: Any) -> Any:
    """The type with plain text and bytes in place of Polars' views, which few functions of pyarrow take."""
    pa = require("pyarrow", "parquet")
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


class ArrowColumn:
    """A label column of a table, which is a `LabelColumn`. `head` is a batch of the table's first rows."""

    def __init__(self, table: ArrowTable, name: str, head: Any) -> None:
        self.table, self.name, self.rows = table, name, table.rows
        self.stored = _without_views(table.schema.field(name).type)
        types, kind = self.types, self.stored
        self.kind = kind = kind.value_type if types.is_dictionary(kind) else kind
        self.is_text = str(kind) in ("string", "large_string")
        self.holds_times = types.is_temporal(kind)
        self.row_bytes = 8.0
        if head is not None and not (types.is_integer(kind) or types.is_floating(kind)):
            first = head[name].cast(self.stored)
            # `nbytes` would count a shared buffer or a dictionary, and not what the values expand to.
            size = max(table.stored_bytes(name), len(str(first.to_pylist())) / len(first))
            self.row_bytes = (OBJECT_BYTES + size) * (8 if types.is_nested(kind) else 1)
            self.holds_times |= self.is_text and parse_iso(self._values(first, np.dtype(object))) is not None

    @property
    def types(self) -> Any:
        return require("pyarrow.types", "parquet")

    def _arrays(self, groups: Iterable[int], height: int) -> Iterator[Any]:
        with wrap_io_errors(self.table.name):
            for group in groups:
                yield from (
                    batch[0].cast(self.stored) for batch in self.table.batches(group, [self.name], height)
                )

    def _all_arrays(self) -> Iterator[Any]:
        return self._arrays(range(len(self.rows)), batch_rows(self.row_bytes))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        whole = self.types.is_integer(self.kind) or self.types.is_boolean(self.kind)
        # As floats, long keys with a null among them would lose digits.
        if self.types.is_floating(self.kind) or (whole and not any(a.null_count for a in self._all_arrays())):
            plain: np.dtype[Any] = np.dtype(self.kind.to_pandas_dtype())
            return plain
        return np.dtype(object)

    def _values(self, array: Any, dtype: np.dtype[Any]) -> Array:
        array = array.dictionary_decode() if self.types.is_dictionary(array.type) else array
        array = getattr(array, "storage", array)  # of an extension type, such as a UUID
        if self.is_text or dtype.kind != "O":
            return np.asarray(array.to_numpy(zero_copy_only=False), dtype)
        return np.fromiter(array.to_pylist(), object, len(array))

    def batches(self, group: int, height: int) -> Iterator[Array]:
        return (self._values(array, self.dtype) for array in self._arrays([group], height))

    def load(self) -> pd.Series[Any]:
        if not self.types.is_temporal(self.kind):
            parts = [self._values(array, self.dtype) for array in self._all_arrays()]
            return pd.Series(np.concatenate([np.empty(0, self.dtype), *parts]), dtype=self.dtype)
        whole = require("pyarrow", "parquet").chunked_array(self._all_arrays(), self.stored)
        column: pd.Series[Any] = whole.cast(self.kind).to_pandas(date_as_object=False)
        return column

    def check(self) -> None:
        """Raise if it is text that seems meant to hold numbers."""
        if not self.is_text or self.types.is_dictionary(self.stored):
            return
        row = 0
        for array in self._all_arrays():
            check_label(pd.Series(self._values(array, self.dtype), name=self.name), self.table.name, row)
            row += len(array)


def _vector_width(table: ArrowTable, name: str) -> int:
    """The length of the first list in a column that is not null."""
    if size := getattr(table.schema.field(name).type, "list_size", 0):
        return int(size)
    for group in range(len(table.rows)):
        for batch in table.batches(group, [name], _SAMPLED_ROWS):
            if len(present := batch[0].drop_null()) and (size := len(present[0])):
                return int(size)
    raise InputError(f"column {name!r} of {table.name} holds no values: leave it out")


def _features(table: ArrowTable, types: dict[str, Any], options: ReadOptions) -> tuple[list[str], bool]:
    """The columns to analyse, and whether all the others are labels."""
    wanted = wanted_columns(list(types), options, table.name)
    names = wanted or [name for name in types if name not in options.carried]
    vectors = [name for name in names if _is_vector(types[name])]
    numbers = [name for name in names if _is_number(types[name])]
    for name in wanted or ():
        if not (_is_vector(types[name]) or _is_number(types[name])):
            raise InputError(
                f"column {name!r} of {table.name} holds {types[name]}, not numbers: leave it out"
            )
    whole = [name for name in numbers if "int" in str(types[name]) or str(types[name]) == "bool"]
    columns = choose_features(numbers, whole, vectors, options, table.name)
    check_has_features(columns, sum(table.rows), table.name)
    return columns, bool(vectors or score_columns(types, options))


def open_arrow(table: ArrowTable, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Open a table. `order` is the order of the columns in an earlier one."""
    schema, n_rows = table.schema, sum(table.rows)
    stored_index = (schema.pandas_metadata or {}).get("index_columns", ())
    index = [name for name in stored_index if isinstance(name, str) and name in schema.names]
    if len(set(schema.names)) < len(schema.names):
        wanted_columns(schema.names, options, table.name)  # which refuses them
    types = {field.name: field.type for field in schema if field.name not in index}
    columns, all_labels = _features(table, types, options)
    features: Sequence[Any] = (columns := in_column_order(columns, order))
    kinds = [types[name] for name in columns]
    if is_vector := _is_vector(kinds[0]):
        features, kinds = range(_vector_width(table, columns[0])), [kinds[0].value_type]
    dtype = common_type(np.dtype(kind.to_pandas_dtype()) for kind in set(kinds))
    array = ArrowArray(table, columns, len(features), dtype, is_vector)

    analysed = set(columns)
    others = [
        name
        for name, kind in types.items()
        if name not in analysed
        and (name in options.carried or (not _is_vector(kind) and (all_labels or not _is_number(kind))))
    ]
    head = table.head([*index, *others], _SAMPLED_ROWS) if index or others else None
    unread = {name: ArrowColumn(table, name, head) for name in (*index, *others)}
    if options.variables is None and not all_labels:
        for name in others:
            if name not in options.carried:
                unread[name].check()
    rows = pd.RangeIndex(n_rows)
    for entry in stored_index:  # pandas stores an evenly spaced index as its range
        if (
            isinstance(entry, dict)
            and len(span := range(entry["start"], entry["stop"], entry["step"])) == n_rows
        ):
            rows = pd.RangeIndex.from_range(span, name=entry["name"])
    stored = {name: pd.ArrowDtype(column.stored) for name, column in unread.items()}
    return TableFile(
        array,
        array.chunk_sizes,
        features,
        pd.DataFrame(index=rows),
        stored,
        unread=unread,
        index_columns=index,
        read_buffer=array.read_buffer,
    )
