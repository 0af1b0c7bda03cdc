"""Arrow IPC: the file format, which Feather is, and the stream format, in which Hugging Face stores data."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from streampca.errors import require
from streampca.readers.arrow import ArrowTable, open_arrow, rebatched
from streampca.readers.filesystem import File
from streampca.readers.source import ReadOptions
from streampca.readers.tables import TableFile


class _IpcTable(ArrowTable):
    file: File

    @contextmanager
    def _reader(self, open_with: str, columns: Sequence[str] = (), mapped: bool = False) -> Iterator[Any]:
        """One of pyarrow's readers, of these columns or of all."""
        pa = require("pyarrow", "parquet")
        fields = [self.schema.get_field_index(name) for name in columns]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        open_local = pa.memory_map if mapped else pa.OSFile
        with self.file.open() as handle, handle if self.file.remote else open_local(self.file.path) as source:
            yield getattr(pa.ipc, open_with)(source, options=options)


class _IpcFile(_IpcTable):
    """Its groups are its record batches. A compressed one can only be decoded whole."""

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name
        with self._reader("open_file", mapped=True) as reader:
            self.schema, count = reader.schema, reader.num_record_batches
            first = next(filter(len, map(reader.get_batch, range(count))), None)
        buffers = [] if first is None else [buffer for column in first.columns for buffer in column.buffers()]
        # Views of the read-only map cannot be changed, and decompressed buffers can.
        self.seekable = not file.remote and not any(buffer and buffer.is_mutable for buffer in buffers)
        row_bytes = 0 if first is None or self.seekable else first.nbytes / len(first)
        del first, buffers
        narrowest = min(self.schema, key=lambda field: (field.type.num_fields, field.type.num_buffers))
        self.rows = [len(self._batch(group, [narrowest.name])) for group in range(count)]
        self.read_buffer = int(max(self.rows, default=0) * row_bytes)

    def _batch(self, group: int, columns: list[str]) -> Any:
        # Asked for only some columns, the reader would copy them out of the map.
        with self._reader("open_file", () if self.seekable else columns, mapped=self.seekable) as reader:
            return reader.get_batch(group).select(columns)

    def take(self, group: int, columns: list[str], rows: slice) -> Any:
        # Each has a map of its own, so that the pages that were read stop counting as our memory.
        return self._batch(group, columns)[rows]

    def batches(self, group: int, columns: list[str], height: int) -> Generator[Any, None, None]:
        if self.seekable:
            yield from super().batches(group, columns, height)
        else:
            yield from rebatched([self._batch(group, columns)], height)


class _IpcStream(_IpcTable):
    """It has no index of its batches, so it is one group, and is read once on opening to count its rows."""

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name
        with self._reader("open_stream") as reader:
            self.schema, sizes = reader.schema, [(len(batch), batch.nbytes) for batch in reader]
        self.rows = [sum(rows for rows, _ in sizes)]
        self.read_buffer = max((size for _, size in sizes), default=0)

    def batches(self, group: int, columns: list[str], height: int) -> Generator[Any, None, None]:
        with self._reader("open_stream", columns) as reader:
            yield from rebatched((batch.select(columns) for batch in reader), height)


def open_ipc(file: File, options: ReadOptions, order: Sequence[Any] | None) -> TableFile:
    """Open an Arrow IPC file or stream. `order` is the order of the columns in an earlier file."""
    return open_arrow((_IpcFile if file.head().startswith(b"ARROW1") else _IpcStream)(file), options, order)
