"""Parquet: numeric columns, or one list column of embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from streampca.errors import InputError, require
from streampca.readers.frames import (
    Table,
    check_label,
    check_some,
    common_type,
    in_order,
    score_columns,
    wanted_columns,
)
from streampca.readers.parquet_rows import RowGroups, open_file
from streampca.readers.request import Request, listing
from streampca.readers.storage import File

_LONGEST_LABEL = 200  # bytes a row; longer text is a document, and may not fit in memory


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
    vectors = [name for name in wanted or types if _is_vector(types[name])]
    numbers = [name for name in wanted or types if _is_number(types[name])]
    for name in wanted or ():
        if name not in vectors and name not in numbers:
            raise InputError(f"column {name!r} of {where} holds {types[name]}, not numbers: leave it out")
    # Whole numbers beside embeddings are their keys.
    rivals = numbers if wanted else [name for name in numbers if "int" not in str(types[name])]
    if vectors and len(vectors + rivals) > 1:
        raise InputError(
            f"{where} has a list column beside other data, {listing(vectors + rivals)}: "
            "choose one list column, or only plain columns, with variables="
        )
    return vectors or numbers


def _load_labels(parquet: Any, names: list[str], index: list[str]) -> pd.DataFrame:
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


def open_parquet(file: File, request: Request, order: Sequence[Any] | None) -> Table:
    with open_file(file) as parquet:
        schema = parquet.schema_arrow
        stored_index = (schema.pandas_metadata or {}).get("index_columns", ())
        index = [name for name in stored_index if isinstance(name, str) and name in schema.names]
        wanted = wanted_columns([name for name in schema.names if name not in index], request, file.name)
        types = {field.name: field.type for field in schema if field.name not in index}
        data = {name: kind for name, kind in types.items() if name != request.key or name in (wanted or ())}
        columns = in_order(_choose(data, wanted, file.name), order)
        check_some(columns, parquet.metadata.num_rows, file.name)
        features: Sequence[Any] = columns
        kinds = [types[name] for name in columns]
        if is_vector := _is_vector(kinds[0]):
            first = next(parquet.iter_batches(1, columns=columns), None)
            features, kinds = range(len(first[0].flatten()) if first else 0), [kinds[0].value_type]
            if not features:
                raise InputError(
                    f"column {columns[0]!r} of {file.name} starts with no values: drop the empty rows"
                )
        all_labels = is_vector or score_columns(types, request)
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
            for _, column in labels.drop(columns=[request.key], errors="ignore").items():
                check_label(column, file.name)
        dtype = common_type(np.dtype(kind.to_pandas_dtype()) for kind in set(kinds))
        array = RowGroups(file, parquet.metadata, columns, len(features), dtype, is_vector)
        stored = {field.name: pd.ArrowDtype(field.type) for field in schema if field.name not in columns}
    return Table(array, array.chunk_sizes, features, labels, stored)
