"""Writing CSV, TSV and Parquet: a row for each sample, with its labels first."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from streampca.engine import Executor
from streampca.engine.ordered import blocks_in_order, chunk_regions
from streampca.errors import InputError, require
from streampca.layout.labels import UNNAMED, values_of
from streampca.layout.storage import as_nullable, as_text, is_text
from streampca.readers.cf import holds_dates
from streampca.readers.lazy import Region, chunk_lengths
from streampca.readers.tables import COLUMN_TYPE
from streampca.typing import Array
from streampca.writers.encoding import (
    OUTPUT_MARKER,
    Result,
    contiguous_shape,
    data_variables,
    date_resolution,
    flat_coords,
    is_lazy_label,
)

if TYPE_CHECKING:
    import pyarrow
    from dask.array.core import Array as DaskArray

_MAX_COLUMNS = 100_000
_BATCH_CELLS = 2**20  # the cells of one DataFrame, and so of one Parquet row group
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_DATE_FORMATS = {"D": "%Y-%m-%d", "s": "%Y-%m-%d %H:%M:%S", "us": "%Y-%m-%d %H:%M:%S.%f"}


def _row_dims(variables: Sequence[xr.Variable]) -> tuple[Hashable, ...]:
    """The leading dimensions that all variables share, less a last one that makes better columns."""
    shared = []
    for dims in zip(*(variable.dims for variable in variables if variable.ndim), strict=False):
        if len(set(dims)) > 1:
            break
        shared.append(dims[0])
    if shared[-1:] == ["mode"] and (len(shared) > 1 or len(variables) == 1):
        return tuple(shared[:-1])
    return tuple(shared[:1] if len(variables) == 1 and len(shared) == 2 else shared)


def _header_part(dim: Hashable, label: object) -> str:
    if isinstance(label, str):
        return label
    return "_".join(map(str, (dim, *label) if isinstance(label, tuple) else (dim, label)))


def _deduplicate(headers: Sequence[str]) -> list[str]:
    """The headers, with _2, _3 and so on added to those that repeat."""
    seen: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for header in headers:
        name = header
        while name in seen:
            repeats[header] = repeats.get(header, 1) + 1
            name = f"{header}_{repeats[header]}"
        seen[name] = None
    return list(seen)


def _merge_chunks(lengths: Sequence[int], limit: int) -> tuple[int, ...]:
    """Join neighbouring chunks up to a limit, splitting none."""
    merged = [0]
    for length in lengths:
        if merged[-1] and length and merged[-1] + length > limit:
            merged.append(0)
        merged[-1] += length
    return tuple(merged)


class ResultTable:
    """A result arranged as rows and columns.

    Attributes
    ----------
    sizes : dict
        The sizes of the dimensions that are flattened into rows.
    labels : dict
        The coordinates along those dimensions, which make the first columns. Lazy ones follow them.
    headers : list of str
        The name of every column.
    """

    def __init__(self, result: Result) -> None:
        self._result = result
        variables = data_variables(result)
        self.sizes = {dim: result.sizes[dim] for dim in _row_dims(list(variables.values()))}
        self._variables = [self._along_rows(variable) for variable in variables.values()]
        self._width = sum(prod(variable.shape[len(self.sizes) :]) for variable in self._variables)
        if self._width > _MAX_COLUMNS:
            raise InputError(
                f"this result needs {self._width:,} columns, and a table may have {_MAX_COLUMNS:,}: "
                "write .zarr or .nc"
            )
        labels = self._row_labels()
        lazy = {
            name: label
            for name, label in labels.items()
            if label.dims == tuple(self.sizes) and is_lazy_label(name, label)
        }
        self.labels = {name: label.compute() for name, label in labels.items() if name not in lazy}
        self._variables[:0] = lazy.values()
        headers = [str(name) for name in (*self.labels, *lazy)]
        for name, variable in variables.items():
            dims = [dim for dim in variable.dims if dim not in self.sizes]
            prefix = () if len(variables) == 1 and dims else (str(name),)
            parts = [[_header_part(dim, label) for label in result.get_index(dim)] for dim in dims]
            headers += ["_".join((*prefix, *combination)) for combination in product(*parts)]
        self.headers = _deduplicate(headers)

    def _along_rows(self, variable: xr.Variable) -> xr.Variable:
        """The variable, repeated on every row if it is a scalar."""
        if variable.ndim:
            return variable
        return xr.Variable(tuple(self.sizes), np.broadcast_to(variable.values, tuple(self.sizes.values())))

    def _row_labels(self) -> dict[Hashable, xr.Variable]:
        coords = flat_coords(self._result)
        labels = {}
        for dim, size in self.sizes.items():
            if dim in coords:
                unnamed = dim == UNNAMED and len(self.sizes) == 1
                if not (unnamed and coords[dim].to_index().equals(pd.RangeIndex(size))):  # mere row numbers
                    labels[dim] = coords[dim]
            elif len(self.sizes) > 1 and dim not in self._result.coords:
                labels[dim] = xr.Variable((dim,), np.arange(size))
        for name, coord in coords.items():
            along_rows = name not in self.sizes and set(coord.dims) <= self.sizes.keys()
            if along_rows and (coord.ndim or holds_dates(coord)):
                labels[name] = coord
        return labels

    def _row_chunks(self, lazy: Sequence[DaskArray]) -> tuple[tuple[int, ...], ...]:
        """Chunks of consecutive rows, aligned with the arrays' own chunks where those are small."""
        shape = tuple(self.sizes.values())
        cells = max(_BATCH_CELLS, *(prod(map(max, array.chunks)) for array in lazy))
        block = contiguous_shape(shape, cells // self._width)
        chunks = list(_chunks(block, shape))
        axis = next((axis for axis in range(len(shape)) if block[axis + 1 :] == shape[axis + 1 :]), None)
        if axis is not None and max(lazy[0].chunks[axis]) <= 2 * len(lazy) * block[axis]:
            chunks[axis] = _merge_chunks(lazy[0].chunks[axis], block[axis])
        return tuple(chunks)

    def _row_blocks(self, executor: Executor) -> Iterator[tuple[Region, list[Array]]]:
        """Yield, in order, a region of the row dimensions and each variable's values there."""
        variables = list(enumerate(self._variables))
        lazy = {index: variable.data for index, variable in variables if variable.chunks and variable.size}
        rows = (
            self._row_chunks(list(lazy.values())) if lazy else tuple((size,) for size in self.sizes.values())
        )
        arrays, indices = (
            [array.rechunk(rows + (-1,) * (array.ndim - len(rows))) for array in lazy.values()],
            list(lazy),
        )
        with closing(blocks_in_order(executor, arrays, "write")) as blocks:
            for region in chunk_regions(rows):
                # The arrays have the same chunks, so the next blocks are one of each, in some order.
                computed = {indices[number]: block for number, _, block in islice(blocks, len(lazy))}
                yield (
                    region,
                    [computed[index] if index in lazy else var.values[region] for index, var in variables],
                )

    def _frame(self, region: Region, blocks: Sequence[Array], columns: Sequence[pd.Series]) -> pd.DataFrame:
        positions = {
            dim: np.arange(span.start, span.stop) for dim, span in zip(self.sizes, region, strict=True)
        }
        sizes = {dim: len(along) for dim, along in positions.items()}
        parts: list[pd.Series | pd.DataFrame] = []
        for label, column in zip(self.labels.values(), columns, strict=True):
            within = np.ix_(*(positions[dim] for dim in label.dims))
            flat = xr.Variable(label.dims, np.ravel_multi_index(within, label.shape) if label.dims else 0)
            rows = flat.set_dims(sizes).values.ravel()  # type: ignore[no-untyped-call]
            parts.append(column.take(rows).reset_index(drop=True))
        for block in blocks:
            values = block.reshape(prod(sizes.values()), prod(block.shape[len(region) :]))
            parts.append(pd.DataFrame(values, copy=False))
        return pd.concat(parts, axis=1).set_axis(self.headers, axis=1)

    def frames(self, columns: Sequence[pd.Series], executor: Executor) -> Iterator[pd.DataFrame]:
        """Yield the rows in batches. `columns` holds each of `labels` flattened, in the dtype to write."""
        for region, blocks in self._row_blocks(executor):
            shape = tuple(span.stop - span.start for span in region)
            batch = contiguous_shape(shape, _BATCH_CELLS // max(1, self._width))
            for inner in chunk_regions(_chunks(batch, shape) if region else ()):
                absolute = tuple(
                    slice(outer.start + span.start, outer.start + span.stop)
                    for outer, span in zip(region, inner, strict=True)
                )
                yield self._frame(absolute, [np.asarray(block[inner]) for block in blocks], columns)


def _chunks(block: Sequence[int], shape: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """An empty axis has one chunk, so that a table with no rows still gets its header."""
    return tuple(lengths or (0,) for lengths in map(chunk_lengths, block, shape))


def _column(label: xr.Variable) -> pd.Series:
    """Flatten a label, keeping numbers and dates as they are and making anything else text."""
    values = values_of(label).ravel()
    if isinstance(dtype := label.dtype, pd.DatetimeTZDtype):
        return pd.Series(pd.to_datetime(values, utc=True).tz_convert(dtype.tz).as_unit(dtype.unit))
    if values.dtype.kind in "biufmM":
        return pd.Series(values)
    if (numbers := as_nullable(values)) is not None:
        return pd.Series(numbers)
    return pd.Series(as_text(values), dtype="string").mask(pd.isna(values))


# CSV and TSV


def _escape_formula(text: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if isinstance(text, str) and text.startswith(_FORMULA_STARTS) else text


def unescape_formula(text: str) -> str:
    """Take off the apostrophe that `_escape_formula` puts on."""
    return text[1:] if text.startswith("'") and text.startswith(_FORMULA_STARTS, 1) else text


def _date_format(columns: Sequence[pd.Series], resolution: str) -> str | None:
    """The shortest format, from `resolution` on, that keeps every time exact; None leaves it to pandas.

    pandas chooses for each batch, and would drop the time of day from one that has only midnights.
    """
    if any(isinstance(column.dtype, pd.DatetimeTZDtype) for column in columns):
        return None
    dated = [column.to_numpy() for column in columns if column.dtype.kind == "M"]
    return _DATE_FORMATS.get(date_resolution(dated, resolution) or "")


def write_text(
    result: Result,
    path: Path,
    executor: Executor,
    separator: str,
    *,
    append: bool = False,
    resolution: str = "D",
    line_end: str = "\r\n",
) -> None:
    """Write a result as delimited text; or with `append`, add its rows to the file."""
    table = ResultTable(result)
    header: list[object] | bool = not append and [_escape_formula(name) for name in table.headers]
    columns = [_column(label) for label in table.labels.values()]
    date_format = _date_format(columns, resolution)
    with open(path, "a" if append else "w", encoding="utf-8", newline="") as file:
        for frame in table.frames(columns, executor):
            for name in frame.select_dtypes(["string", "object"]):
                frame[name] = frame[name].map(_escape_formula)
            frame.to_csv(
                file,
                sep=separator,
                header=header,
                index=False,
                na_rep="" if table.labels else "NaN",  # a row of empty cells may pass for no row
                lineterminator=line_end,
                date_format=date_format,
            )
            header = False


# Parquet


def _arrow_column(label: xr.Variable) -> tuple[pd.Series, pyarrow.DataType]:
    """Flatten a label and find its Arrow type, which is that of its input column if that still fits."""
    arrow = require("pyarrow", "parquet")
    conversion_errors = arrow.ArrowException, TypeError, ValueError, OverflowError
    column, values = _column(label), values_of(label).ravel()
    array = arrow.array(column, from_pandas=True)
    if column.dtype == "string" and values.dtype.kind in "OS" and not is_text(values):
        with suppress(*conversion_errors):  # such as dates of a model calendar, which stay text
            array = arrow.array(values.astype(object), from_pandas=True)
    with suppress(*conversion_errors):
        if (dtype := label.encoding.get(COLUMN_TYPE, label.dtype)) == "category":
            array = arrow.array(pd.Series(values, dtype=dtype))
        elif not isinstance(dtype, np.dtype | pd.PeriodDtype | pd.IntervalDtype):
            kind = arrow.array(pd.Series([], dtype=dtype)).type
            parsed_from_text = label.dtype.kind == "M" and not arrow.types.is_temporal(kind)
            if not parsed_from_text:
                array = array.cast(kind)
    if array.null_count and (arrow.types.is_integer(array.type) or arrow.types.is_boolean(array.type)):
        return column.convert_dtypes(), array.type  # so that pandas reads it back exactly
    return array.to_pandas(), array.type


def _parquet_metadata(result: Result) -> dict[bytes, bytes]:
    """The marker of an output, and how the values are scaled."""
    metadata = {OUTPUT_MARKER: "true"}
    if (scaling := result.attrs.get("scaling")) is not None:
        # pandas reads a DataFrame's attrs from PANDAS_ATTRS.
        metadata |= {"scaling": str(scaling), "PANDAS_ATTRS": json.dumps({"scaling": str(scaling)})}
    return {key.encode(): value.encode() for key, value in metadata.items()}


def write_parquet(result: Result, path: Path, executor: Executor) -> None:
    """Write a result as Parquet."""
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    table = ResultTable(result)
    columns = [_arrow_column(label) for label in table.labels.values()]
    labels = table.headers[: len(columns)]
    with ExitStack() as stack:
        writer = schema = None
        for frame in table.frames([column for column, _ in columns], executor):
            if schema is None:
                values = arrow.Schema.from_pandas(frame.iloc[:, len(labels) :], preserve_index=False)
                schema = arrow.schema([*zip(labels, (kind for _, kind in columns), strict=True), *values])
            batch = arrow.Table.from_pandas(frame, schema, preserve_index=False)
            if writer is None:
                batch = batch.replace_schema_metadata(batch.schema.metadata | _parquet_metadata(result))
                # Dictionary encoding is wasted on measurements.
                writer = stack.enter_context(parquet.ParquetWriter(path, batch.schema, use_dictionary=labels))
            writer.write_table(batch)
