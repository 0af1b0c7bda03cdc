"""Writing CSV, TSV and Parquet."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca.errors import require
from streampca.layout.labels import values_of
from streampca.writers.rows import Table

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _inert(text: Any) -> Any:
    """A spreadsheet shows what follows an apostrophe as text."""
    return f"'{text}" if isinstance(text, str) and text.startswith(_FORMULA_STARTS) else text


def write_text(result: xr.DataArray | xr.Dataset, path: Path, separator: str) -> None:
    table = Table(result)
    header: list[str] | bool = [_inert(name) for name in table.headers]
    # Left alone, pandas drops the time of day from any piece that has only midnights.
    stamps = [values_of(label) for label in table.labels.values() if label.dtype.kind == "M"]
    formats = {"D": "%Y-%m-%d", "s": "%Y-%m-%d %H:%M:%S", "us": "%Y-%m-%d %H:%M:%S.%f"}
    exact = (form for unit, form in formats.items() if all(_whole(each, unit) for each in stamps))
    zoned = any(isinstance(label.dtype, pd.DatetimeTZDtype) for label in table.labels.values())
    date_format = None if zoned else next(exact, None)
    with open(path, "w", encoding="utf-8", newline="") as file:
        for frame in table.frames():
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


def write_parquet(result: xr.DataArray | xr.Dataset, path: Path) -> None:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    table = Table(result)
    with ExitStack() as stack:
        writer = None
        for frame in table.frames():
            piece = arrow.Table.from_pandas(frame, preserve_index=False)
            if writer is None:
                labels = table.headers[: len(table.labels)]  # a dictionary is wasted on measurements
                writer = stack.enter_context(parquet.ParquetWriter(path, piece.schema, use_dictionary=labels))
            writer.write_table(piece)
