"""Writing CSV, TSV and Parquet."""

from __future__ import annotations

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.errors import require
from streampca.layout.labels import values_of
from streampca.layout.portable import as_text, is_text, typed
from streampca.readers.frames import COLUMN_TYPE
from streampca.writers.rows import Table
from streampca.writers.signature import SIGNED

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _inert(text: Any) -> Any:
    """A spreadsheet shows what follows an apostrophe as text."""
    return f"'{text}" if isinstance(text, str) and text.startswith(_FORMULA_STARTS) else text


def _column(label: xr.Variable) -> pd.Series:
    """A label, flattened: numbers and dates as they are, and anything else as text."""
    values = values_of(label).ravel()
    if isinstance(dtype := label.dtype, pd.DatetimeTZDtype):
        return pd.Series(pd.to_datetime(values, utc=True).tz_convert(dtype.tz).as_unit(dtype.unit))
    if values.dtype.kind in "biufmM":
        return pd.Series(values)
    if (numbers := typed(values)) is not None:
        return pd.Series(numbers)
    return pd.Series(as_text(values), dtype="string").mask(pd.isna(values))


def _arrow_column(label: xr.Variable) -> tuple[pd.Series, Any]:
    """A label, flattened, and its Arrow type: that of the column that it came from, if that still fits."""
    arrow = require("pyarrow", "parquet")
    faults = arrow.ArrowException, TypeError, ValueError, OverflowError
    column, values = _column(label), values_of(label).ravel()
    array = arrow.array(column, from_pandas=True)
    if column.dtype == "string" and values.dtype.kind in "OS" and not is_text(values):
        with suppress(*faults):  # such as dates of a model calendar, which stay text
            array = arrow.array(values.astype(object), from_pandas=True)
    with suppress(*faults):
        if (dtype := label.encoding.get(COLUMN_TYPE, label.dtype)) == "category":
            array = arrow.array(pd.Series(values, dtype=dtype))
        elif not isinstance(dtype, np.dtype | pd.PeriodDtype | pd.IntervalDtype):
            kind = arrow.array(pd.Series([], dtype=dtype)).type
            if label.dtype.kind != "M" or arrow.types.is_temporal(
                kind
            ):  # unless it was text that spelled dates
                array = array.cast(kind)
    if array.null_count and (arrow.types.is_integer(array.type) or arrow.types.is_boolean(array.type)):
        return column.convert_dtypes(), array.type  # so that pandas reads it back exactly
    return array.to_pandas(), array.type


def write_text(result: xr.DataArray | xr.Dataset, path: Path, separator: str) -> None:
    table = Table(result)
    header: list[str] | bool = [_inert(name) for name in table.headers]
    # Left alone, pandas drops the time of day from any piece that has only midnights.
    columns = [_column(label) for label in table.labels.values()]
    stamps = [np.asarray(column.values) for column in columns if column.dtype.kind == "M"]
    formats = {"D": "%Y-%m-%d", "s": "%Y-%m-%d %H:%M:%S", "us": "%Y-%m-%d %H:%M:%S.%f"}
    exact = (form for unit, form in formats.items() if all(_whole(each, unit) for each in stamps))
    zoned = any(isinstance(label.dtype, pd.DatetimeTZDtype) for label in table.labels.values())
    date_format = None if zoned else next(exact, None)
    with open(path, "w", encoding="utf-8", newline="") as file:
        for frame in table.frames(columns):
            for name in frame.select_dtypes(["string", "object"]):
                frame[name] = frame[name].map(_inert)
            frame.to_csv(
                file,
                sep=separator,
                header=header,
                index=False,
                na_rep="" if table.labels else "NaN",  # a row of empty cells may pass for no row
                lineterminator="\r\n",
                date_format=date_format,
            )
            header = False


def _whole(stamps: NDArray[Any], unit: str) -> bool:
    return bool(np.array_equal(stamps, stamps.astype(f"datetime64[{unit}]"), equal_nan=True))


def _metadata(result: xr.DataArray | xr.Dataset) -> dict[bytes, bytes]:
    """How the values are scaled, also under the key from which pandas reads a DataFrame's attrs."""
    if (scaling := result.attrs.get("scaling")) is None:
        return {}
    return {
        b"scaling": str(scaling).encode(),
        b"PANDAS_ATTRS": json.dumps({"scaling": str(scaling)}).encode(),
    }


def write_parquet(result: xr.DataArray | xr.Dataset, path: Path) -> None:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    table = Table(result)
    columns = [_arrow_column(label) for label in table.labels.values()]
    labels = table.headers[: len(columns)]
    with ExitStack() as stack:
        writer = schema = None
        for frame in table.frames([column for column, _ in columns]):
            if schema is None:
                values = arrow.Schema.from_pandas(frame.iloc[:, len(labels) :], preserve_index=False)
                schema = arrow.schema([*zip(labels, (kind for _, kind in columns), strict=True), *values])
            piece = arrow.Table.from_pandas(frame, schema, preserve_index=False)
            if writer is None:
                piece = piece.replace_schema_metadata(piece.schema.metadata | _metadata(result) | SIGNED)
                # A dictionary is wasted on measurements.
                writer = stack.enter_context(parquet.ParquetWriter(path, piece.schema, use_dictionary=labels))
            writer.write_table(piece)
