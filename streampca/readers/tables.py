"""Table files into one source: rows end to end, columns matched by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from streampca.errors import InputError
from streampca.readers.dates import parse_iso
from streampca.readers.delimited import open_delimited
from streampca.readers.frames import Table, table_source
from streampca.readers.lazy import Joined, thread_map
from streampca.readers.parquet import open_parquet
from streampca.readers.request import NoRows, Request, listing
from streampca.readers.source import Part, Source
from streampca.readers.storage import File, wrap_io_errors


def _open(file: File, kind: str, request: Request, order: Sequence[Any] | None = None) -> Table:
    with wrap_io_errors(file.name):
        return (open_parquet if kind == "parquet" else open_delimited)(file, request, order)


def _is_row_count(index: pd.Index[Any]) -> bool:
    return isinstance(index, pd.RangeIndex) and (index.start, index.step, index.name) == (0, 1, None)


def _with_dates(values: Any) -> Any:
    is_text = values.dtype.kind == "O" and infer_dtype(np.asarray(values), skipna=True) == "string"
    dates = parse_iso(np.asarray(values)) if is_text else None
    return values if dates is None else dates.rename(values.name)


def _open_all(files: Sequence[File], kinds: Sequence[str], request: Request) -> list[tuple[File, Table]]:
    """In a growing archive, a file that has no rows yet is left out, unless all are so."""

    def opened(file: File, kind: str, order: Sequence[Any] | None, needed: bool) -> list[tuple[File, Table]]:
        try:
            return [(file, _open(file, kind, request, order))]
        except NoRows:
            if needed or not request.growing:
                raise
            return []

    rest, found = list(zip(files, kinds, strict=True)), list[tuple[File, Table]]()
    while not found:
        found = opened(*rest.pop(0), None, not rest)
    order = found[0][1].features
    others = thread_map(lambda pair: opened(pair[0], pair[1], order, False), rest, files[0].remote)
    return list(chain(found, *others))


def read_tables(files: Sequence[File], kinds: Sequence[str], request: Request) -> Source:
    files, tables = zip(*_open_all(files, kinds, request), strict=True)
    first = tables[0]
    for file, table in zip(files, tables, strict=True):
        if odd := set(first.features) ^ set(table.features):
            raise InputError(
                f"{files[0].name} and {file.name} differ in the numeric columns "
                f"{listing(sorted(odd, key=str))}: name those that they share in variables="
            )
    array = Joined([table.array for table in tables], 0)
    labels = pd.concat([table.labels for table in tables])
    index = None if any(_is_row_count(table.labels.index) for table in tables) else labels.index
    if index is not None and index.nlevels == 1:
        index = _with_dates(index)
    others = {name: _with_dates(column) for name, column in labels.items()}
    types = {
        name: kind for name, kind in first.types.items() if all(t.types.get(name) == kind for t in tables)
    }
    chunk_sizes = (tuple(rows for table in tables for rows in table.rows if rows) or 1, array.shape[1])
    spans = zip(files, tables, array.edges, array.edges[1:], strict=False)
    return replace(
        table_source(array, chunk_sizes, pd.Index(first.features), index, others, request, "path", types),
        options={} if request.header is None else {"header": request.header},
        paths=tuple(file.name for file in files),
        parts=tuple(
            Part(file.name, file.size, file.stamp, start, stop, file.ctime, table.open_line, table.cut_line)
            for file, table, start, stop in spans
        ),
    )
