"""Scores as a table of the caller's library, with the labels beside them."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import pandas as pd
import xarray as xr

from streampca.engine import Executor
from streampca.errors import InputError, require
from streampca.layout.labels import label_frame
from streampca.readers import Source
from streampca.typing import PathLike
from streampca.writers.tables import arrow_batches, check_column_is_free


def check_column(column: object, source: Source | None, out: PathLike | None) -> None:
    """Refuse the option `column` where the scores will be no table."""
    if column is None:
        return
    if not isinstance(column, str) or not column:
        raise InputError(f"column={column!r} is not valid: give the name of the list column to make")
    if source is not None and source.labels is not None:
        check_column_is_free(
            column,
            [name for name, label in source.labels.variables.items() if label.dims == source.sample_dims],
        )
    if source is not None and out is None and source.kind != "dataframe":
        raise InputError(
            "only a table can have a list column, and these scores are an array: give an `out` that ends in "
            ".parquet, or leave out `column`"
        )


def as_table(scores: xr.DataArray, source: Source, column: str | None, executor: Executor) -> Any:
    """The scores of a table in memory, with all of its labels. With `column`, they are one list column."""
    if source.library != "pandas":
        table = require("pyarrow", "parquet").concat_tables(arrow_batches(scores, executor, column))
        return import_module("polars").from_arrow(table) if source.library == "polars" else table
    assert column is not None and source.labels is not None
    frame = label_frame(source, map(str, source.labels.variables))
    for name in scores.coords.keys() - {*source.labels.variables, "mode"}:  # the counts of gaps
        frame[name] = scores[name].values
    frame[column] = pd.Series(list(scores.values), dtype=object).array
    frame.attrs = dict(scores.attrs)
    return frame
