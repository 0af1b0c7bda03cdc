"""Tables that the caller holds in pyarrow, Polars or Dask.

A query, such as a LazyFrame or a Dask DataFrame, need not give its rows in the same order twice. So it is run
once, into scratch files, and its keys stay with their values.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from streampca.errors import InputError, require
from streampca.readers.arrow import ArrowTable, as_batch, open_arrow, rebatched
from streampca.readers.concat import join_tables
from streampca.readers.filesystem import describe
from streampca.readers.lazy import is_instance
from streampca.readers.parquet import ParquetTable, parquet_reader
from streampca.readers.scratch import made_temporary_directory
from streampca.readers.source import ReadOptions, Source

_IN_MEMORY = (("pyarrow", "Table"), ("pyarrow", "RecordBatch"), ("polars", "DataFrame"))
_LAZY = (
    ("pyarrow.dataset", "Dataset"),
    ("pyarrow.dataset", "Scanner"),
    ("polars", "LazyFrame"),
    ("dask.dataframe", "DataFrame"),
)
_SCRATCH_GROUP_ROWS = 1 << 13
_ONE_AT_A_TIME = {"use_threads": False, "batch_readahead": 0, "fragment_readahead": 1}


def is_arrow_object(data: object) -> bool:
    return any(is_instance(data, *kind) for kind in (*_IN_MEMORY, *_LAZY))


class _MemoryTable(ArrowTable):
    """A pyarrow table or a Polars DataFrame, of which only the rows in use are converted."""

    seekable = in_memory = True

    def __init__(self, data: Any) -> None:
        self.data, self.rows, self.name = data, [len(data)], f"the {type(data).__name__}"
        self.schema = self._as_table(data.slice(0, 0)).schema

    @staticmethod
    def _as_table(data: Any) -> Any:
        return data.to_arrow() if hasattr(data, "to_arrow") else require("pyarrow", "parquet").table(data)

    def take(self, group: int, columns: list[str], rows: slice) -> Any:
        part = self.data.slice(rows.start, rows.stop - rows.start)
        # Polars' `select` would take a name such as "*" for a pattern.
        part = (
            type(part)(map(part.get_column, columns)) if hasattr(part, "to_arrow") else part.select(columns)
        )
        return as_batch(self._as_table(part))


def _partition_keys(fragment: Any) -> dict[str, Any]:
    return dict(require("pyarrow.dataset", "parquet").get_partition_keys(fragment.partition_expression))


class _DatasetTable(ArrowTable):
    """A pyarrow dataset, whose groups are its fragments, or the row groups of those in Parquet."""

    name = "the dataset"

    def __init__(self, dataset: Any, fragments: list[Any]) -> None:
        self.schema, self.fragments = dataset.schema, list[Any]()
        for fragment in fragments:
            splits = hasattr(fragment, "split_by_row_group")
            self.fragments += fragment.split_by_row_group() if splits else [fragment]
        # `count_rows` of one row group gives those of its whole file.
        self.rows = [
            part.row_groups[0].num_rows if hasattr(part, "row_groups") else part.count_rows()
            for part in self.fragments
        ]
        self.portable = all(hasattr(fragment, "path") for fragment in fragments)

    def batches(self, group: int, columns: list[str], height: int) -> Generator[Any, None, None]:
        fragment = self.fragments[group]
        if not hasattr(fragment, "row_groups"):
            yield from rebatched(
                fragment.to_batches(self.schema, columns, batch_size=height, **_ONE_AT_A_TIME), height
            )
            return
        # A scanner would decode all of a row group at once, however long it is.
        pa, keys = require("pyarrow", "parquet"), _partition_keys(fragment)
        with fragment.open() as source:
            parquet = parquet_reader(source, fragment.metadata)
            stored = set(parquet.schema_arrow.names).intersection(columns)
            for batch in parquet.iter_batches(
                height, [fragment.row_groups[0].id], list(stored), use_threads=False
            ):
                arrays = [
                    batch[name] if name in stored else pa.repeat(keys.get(name), len(batch))
                    for name in columns
                ]
                kinds = [self.schema.field(name).type for name in columns]
                yield pa.record_batch(
                    [array.cast(kind) for array, kind in zip(arrays, kinds, strict=True)], columns
                )


class _ScratchTable(ParquetTable):
    """A Parquet file in a temporary folder, which lasts as long as any table in it."""

    portable = False

    def __init__(self, path: str, folder: tempfile.TemporaryDirectory[str], name: str) -> None:
        super().__init__(describe(path, None, path))
        self.folder, self.name = folder, name


def _write_query(query: Any, folder: str) -> Iterator[str]:
    """Run a query into Parquet files, and yield their paths."""
    pa, pq = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    path, plain = os.path.join(folder, "rows"), {"compression": "none", "use_dictionary": False}
    if hasattr(query, "sink_parquet"):
        query.sink_parquet(path, compression="uncompressed", row_group_size=_SCRATCH_GROUP_ROWS)
        yield path
    elif hasattr(query, "to_delayed"):
        for number, partition in enumerate(query.to_delayed()):
            frame = partition.compute()
            # An index with no name restarts in each partition, and so labels nothing.
            keeps_index = any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index)
            if len(frame):
                pq.write_table(
                    pa.Table.from_pandas(frame, preserve_index=keeps_index), f"{path}{number}", **plain
                )
                yield f"{path}{number}"
    else:
        scanner = (
            query
            if hasattr(query, "projected_schema")
            else query.scanner(batch_size=_SCRATCH_GROUP_ROWS, **_ONE_AT_A_TIME)
        )
        with pq.ParquetWriter(path, scanner.projected_schema, **plain) as writer:
            for batch in scanner.to_batches():
                writer.write_batch(batch)
        yield path


def _run_query(query: Any) -> list[ArrowTable]:
    folder = tempfile.TemporaryDirectory(prefix="streampca-", dir=made_temporary_directory())
    name = f"the {type(query).__name__}"
    tables: list[ArrowTable] = [
        _ScratchTable(path, folder, name) for path in _write_query(query, folder.name)
    ]
    if not tables:
        raise InputError(f"{name} has no rows (n_samples=0): check its filters")
    return tables


def _fragments(data: Any) -> list[Any] | None:
    """The fragments of a dataset; None for anything else, and for a filtered dataset, which has none."""
    try:
        return list(data.get_fragments()) if is_instance(data, "pyarrow.dataset", "Dataset") else None
    except ValueError:
        return None


def read_arrow_object(data: Any, options: ReadOptions) -> Source:
    """A table of pyarrow, Polars or Dask as a source."""
    require("pyarrow", "parquet")
    if any(is_instance(data, *kind) for kind in _IN_MEMORY):
        table = open_arrow(_MemoryTable(data), options, None)
        library = "polars" if is_instance(data, "polars", "DataFrame") else "pyarrow"
        return replace(join_tables([table], [library], options, "dataframe"), library=library)
    if (fragments := _fragments(data)) is None:
        tables = _run_query(data)
    else:
        options = options.carrying(key for part in fragments for key in _partition_keys(part))
        tables = [_DatasetTable(data, fragments)]
    first = open_arrow(tables[0], options, None)
    opened = [first, *(open_arrow(table, options, first.features) for table in tables[1:])]
    source = join_tables(opened, [f"partition {i}" for i in range(len(tables))], options, "path")
    paths = tuple(getattr(data, "files", ())) if is_instance(data, "pyarrow.dataset", "Dataset") else ()
    return replace(source, paths=paths, provenance="partial", from_table_files=bool(paths))
