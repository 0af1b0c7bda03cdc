"""Parquet files."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from streampca.errors import require
from streampca.readers.arrow import ArrowTable, open_arrow
from streampca.readers.filesystem import File
from streampca.readers.source import ReadOptions
from streampca.readers.tables import TableFile


def parquet_reader(source: Any, metadata: Any = None) -> Any:
    """A `pyarrow.parquet.ParquetFile` that reads an open file a page at a time."""
    return require("pyarrow.parquet", "parquet").ParquetFile(
        source, metadata=metadata, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
    )


@contextmanager
def open_parquet_file(file: File, metadata: Any = None) -> Iterator[Any]:
    """Open a file as a `pyarrow.parquet.ParquetFile`."""
    pa = require("pyarrow", "parquet")
    with file.open() as handle, closing(handle if file.remote else pa.OSFile(file.path)) as source:
        yield parquet_reader(source, metadata)


class ParquetTable(ArrowTable):
    """A Parquet file, whose groups are its row groups."""

    file: File

    def __init__(self, file: File) -> None:
        self.file, self.name, self.columnar = file, file.name, not file.remote
        with open_parquet_file(file) as parquet:
            self.metadata, self.schema = parquet.metadata, parquet.schema_arrow
        self.rows = [self.metadata.row_group(i).num_rows for i in range(self.metadata.num_row_groups)]

    def batches(self, group: int, columns: list[str], height: int) -> Generator[Any, None, None]:
        with open_parquet_file(self.file, self.metadata) as parquet:
            for batch in parquet.iter_batches(height, [group], columns, use_threads=False):
                yield batch.select(columns)

    def stored_bytes(self, column: str) -> float:
        paths = (self.metadata.schema.column(i).path for i in range(self.metadata.num_columns))
        leaves = [i for i, path in enumerate(paths) if f"{path}.".startswith(f"{column}.")]
        groups = (self.metadata.row_group(i) for i, rows in enumerate(self.rows) if rows)
        return max(
            (
                sum(group.column(i).total_uncompressed_size for i in leaves) / group.num_rows
                for group in groups
            ),
            default=0,
        )


def open_parquet(file: File, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Open a Parquet file. `order` is the order of the columns in an earlier file."""
    return open_arrow(ParquetTable(file), options, order)
