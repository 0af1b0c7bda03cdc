"""Writing CSV, TSV and Parquet: a row for each sample, with its labels first."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import chain, islice, product
from math import ceil, isqrt, prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from streampca.engine import Executor
from streampca.engine.ordered import blocks_in_order, chunk_regions
from streampca.errors import InputError, require
from streampca.layout.labels import UNNAMED, values_of
from streampca.layout.storage import as_nullable, as_text, is_text
from streampca.readers.cf import holds_dates
from streampca.readers.label_columns import STREAMED, is_streamed
from streampca.readers.lazy import Region, chunk_lengths, region_shape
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
    label_encoder,
)

if TYPE_CHECKING:
    import pyarrow
    from dask.array.core import Array as DaskArray

_MAX_COLUMNS = 100_000
_BATCH_CELLS = 2**20  # the cells of one DataFrame, and so of one Parquet row group
_FOOTER_BYTES = 1000  # that a Parquet writer keeps to the end, for each column of each row group
_CELL_BYTES = 64  # of all the copies of a value, between its computation and the file
_WAITING_BYTES, _WAITING_BATCHES = 48 << 20, 16  # that are computed and not yet written
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_DATE_FORMATS = {"D": "%Y-%m-%d", "s": "%Y-%m-%d %H:%M:%S", "us": "%Y-%m-%d %H:%M:%S.%f"}
# A label, flattened and in the dtype to write; or for a streamed one, the function that makes a part so.
Column: TypeAlias = "pd.Series | Callable[[xr.Variable], pd.Series]"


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
        The coordinates along those dimensions, which make the first columns. Those that are computed with
        the values follow them.
    """

    def __init__(self, result: Result) -> None:
        self._result = result
        variables = data_variables(result)
        self.sizes = {dim: result.sizes[dim] for dim in _row_dims(list(variables.values()))}
        self._variables = [self._along_rows(variable) for variable in variables.values()]
        self._width = sum(prod(variable.shape[len(self.sizes) :]) for variable in self._variables)
        labels = self._row_labels()
        lazy = {
            name: label
            for name, label in labels.items()
            if label.dims == tuple(self.sizes) and is_lazy_label(name, label)
        }
        self.labels = {
            name: label if is_streamed(label) else label.compute()
            for name, label in labels.items()
            if name not in lazy
        }
        self._variables[:0] = lazy.values()
        self.label_headers = [str(name) for name in (*self.labels, *lazy)]

    def headers(self) -> list[str]:
        """The name of every column."""
        if self._width > _MAX_COLUMNS:
            raise InputError(
                f"this result needs {self._width:,} columns, and a table may have {_MAX_COLUMNS:,}: "
                "write .zarr or .nc"
            )
        headers, variables = [*self.label_headers], data_variables(self._result)
        for name, variable in variables.items():
            dims = [dim for dim in variable.dims if dim not in self.sizes]
            prefix = () if len(variables) == 1 and dims else (str(name),)
            parts = [[_header_part(dim, label) for label in self._result.get_index(dim)] for dim in dims]
            headers += ["_".join((*prefix, *combination)) for combination in product(*parts)]
        return _deduplicate(headers)

    def _batch_cells(self, memory: int, footer_columns: int) -> int:
        """The values to write at a time: a share of the budget, or more to keep a Parquet footer small."""
        footer = prod(self.sizes.values()) * self._width * footer_columns * _FOOTER_BYTES
        # The footer shrinks as the batches grow, and their sum is least where the two are equal.
        return max(min(_BATCH_CELLS, memory // (4 * _CELL_BYTES)), isqrt(footer // _CELL_BYTES), 1)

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
                unnamed = dim == UNNAMED and len(self.sizes) == 1 and not is_streamed(coords[dim])
                if not (unnamed and coords[dim].to_index().equals(pd.RangeIndex(size))):  # mere row numbers
                    labels[dim] = coords[dim]
            elif len(self.sizes) > 1 and dim not in self._result.coords:
                labels[dim] = xr.Variable((dim,), np.arange(size))
        for name, coord in coords.items():
            along_rows = name not in self.sizes and set(coord.dims) <= self.sizes.keys()
            if along_rows and (coord.ndim or holds_dates(coord)):
                labels[name] = coord
        return labels

    def _row_chunks(self, lazy: Sequence[DaskArray], cells: int) -> tuple[tuple[int, ...], ...]:
        """Chunks of consecutive rows, aligned with the arrays' own chunks where those are small."""
        shape = tuple(self.sizes.values())
        cells = max(cells, *(prod(map(max, array.chunks)) for array in lazy))
        block = contiguous_shape(shape, cells // self._width)
        chunks = list(_chunks(block, shape))
        axis = next((axis for axis in range(len(shape)) if block[axis + 1 :] == shape[axis + 1 :]), None)
        largest = max(lazy, key=lambda array: array.nbytes)
        if axis is not None and max(largest.chunks[axis]) <= 2 * len(lazy) * block[axis]:
            chunks[axis] = _merge_chunks(largest.chunks[axis], block[axis])
        return tuple(chunks)

    def row_blocks(self, executor: Executor, cells: int = 0) -> Iterator[tuple[Region, list[Array]]]:
        """Yield, in order, a region of the row dimensions and each variable's values there."""
        variables, cells = list(enumerate(self._variables)), cells or self._batch_cells(executor.memory, 0)
        lazy = {index: variable.data for index, variable in variables if variable.chunks and variable.size}
        rows = (
            self._row_chunks(list(lazy.values()), cells)
            if lazy
            else tuple((size,) for size in self.sizes.values())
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

    def _labels_in(self, region: Region, columns: Sequence[Column]) -> list[pd.Series]:
        positions = {
            dim: np.arange(span.start, span.stop) for dim, span in zip(self.sizes, region, strict=True)
        }
        sizes = {dim: len(along) for dim, along in positions.items()}
        parts = []
        for label, column in zip(self.labels.values(), columns, strict=True):
            within = np.ix_(*(positions[dim] for dim in label.dims))
            flat = xr.Variable(label.dims, np.ravel_multi_index(within, label.shape) if label.dims else 0)
            rows = flat.set_dims(sizes).values.ravel()  # type: ignore[no-untyped-call]
            part = column.take(rows) if isinstance(column, pd.Series) else column(label[rows])
            parts.append(part.reset_index(drop=True))
        return parts

    def batches(
        self, columns: Sequence[Column], executor: Executor, footer_columns: int = 0
    ) -> Iterator[tuple[list[pd.Series], list[Array]]]:
        """Yield the rows in batches, as their labels and a matrix for each variable."""
        heights = [label.encoding[STREAMED] for label in self.labels.values() if is_streamed(label)]
        cells = self._batch_cells(executor.memory, footer_columns)
        for region, blocks in self.row_blocks(executor, cells):
            shape = region_shape(region)
            pieces = max(1, prod(shape) * self._width // cells)  # equal, so that none is a small rest
            height = min([ceil(prod(shape) / pieces), *heights])
            for inner in chunk_regions(_chunks(contiguous_shape(shape, height), shape) if region else ()):
                absolute = tuple(
                    slice(outer.start + span.start, outer.start + span.stop)
                    for outer, span in zip(region, inner, strict=True)
                )
                n_rows = prod(region_shape(inner))
                matrices = [
                    np.asarray(block[inner]).reshape(n_rows, prod(block.shape[len(region) :]))
                    for block in blocks
                ]
                yield self._labels_in(absolute, columns), matrices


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


def _text_parts(label: xr.Variable) -> Column:
    """The function that spells any part of a streamed label as it would the whole."""
    encode, dtype, _ = label_encoder(label)

    def spell(part: xr.Variable) -> pd.Series:
        values = part.values
        if dtype.kind != "O":
            return _as_read(xr.Variable(part.dims, values))
        return pd.Series(encode(values)).mask(pd.isna(values))

    return spell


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
    headers = table.headers()
    header: list[object] | bool = not append and [_escape_formula(name) for name in headers]
    columns = [
        _text_parts(label) if is_streamed(label) else _column(label) for label in table.labels.values()
    ]
    date_format = _date_format([column for column in columns if isinstance(column, pd.Series)], resolution)
    with open(path, "a" if append else "w", encoding="utf-8", newline="") as file:
        for labels, matrices in table.batches(columns, executor):
            parts = [*labels, *(pd.DataFrame(matrix, copy=False) for matrix in matrices)]
            frame = pd.concat(parts, axis=1).set_axis(headers, axis=1)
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


def _as_read(label: xr.Variable) -> pd.Series:
    """A label's values as they are. Integers with nulls get the dtype in which pandas reads them exactly."""
    numbers = as_nullable(values := label.values.ravel())
    return pd.Series(values, dtype=values.dtype) if numbers is None else pd.Series(numbers)


def _arrow_column(label: xr.Variable) -> tuple[Column, pyarrow.DataType]:
    """Flatten a label and find its Arrow type, which is that of its input column if that still fits."""
    arrow = require("pyarrow", "parquet")
    stored = getattr(label.encoding.get(COLUMN_TYPE), "pyarrow_dtype", None)
    if is_streamed(label):
        if stored is not None:
            return _as_read, stored
        dtype = label_encoder(label).dtype
        return _text_parts(label), arrow.string() if dtype.kind == "O" else arrow.from_numpy_dtype(dtype)
    if stored is not None and (arrow.types.is_nested(stored) or isinstance(stored, arrow.BaseExtensionType)):
        return _as_read(label), stored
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


def arrow_batches(
    result: Result, executor: Executor, column: str | None = None
) -> Generator[pyarrow.Table, None, None]:
    """Yield a result as Arrow tables of a few rows. With `column`, its values are one list column."""
    arrow, table = require("pyarrow", "parquet"), ResultTable(result)
    if column is not None:
        check_column_is_free(column, table.label_headers)
    headers = table.headers() if column is None else _deduplicate([*table.label_headers, column])
    columns = [_arrow_column(label) for label in table.labels.values()]
    schema = arrow.schema(zip(headers, (kind for _, kind in columns), strict=False))
    metadata = None
    for labels, matrices in table.batches([values for values, _ in columns], executor, len(headers)):
        # This way the metadata tells pandas which dtypes to read the labels in.
        keys = arrow.Table.from_pandas(
            pd.DataFrame(dict(zip(headers, labels, strict=False))), schema, preserve_index=False, nthreads=1
        )
        metadata = metadata or (keys.schema.metadata | _parquet_metadata(result))
        arrays = [
            arrow.array(values, from_pandas=True)
            for matrix in (matrices if column is None else matrices[:-1])
            for values in np.ascontiguousarray(matrix.T)
        ]
        if column is not None:
            arrays.append(arrow.FixedSizeListArray.from_arrays(matrices[-1].ravel(), matrices[-1].shape[1]))
        yield arrow.Table.from_arrays([*keys.columns, *arrays], headers, metadata=metadata)


def check_column_is_free(column: str, labels: Collection[Hashable]) -> None:
    if column in labels:
        raise InputError(f"the scores have the label {column!r} already: give another name as `column`")


def _encodings(schema: pyarrow.Schema, column: str | None) -> dict[str, Any]:
    """Options of the Parquet writer that spare measurements a dictionary, and vectors all else of no use."""
    types = require("pyarrow.types", "parquet")
    others = [field for field in schema if field.name != column]
    options: dict[str, Any] = {
        "use_dictionary": [field.name for field in others if not types.is_floating(field.type)]
    }
    if column is not None:
        names = [field.name for field in others]
        options |= {"compression": dict.fromkeys(names, "snappy"), "write_statistics": names}
    return options


def write_parquet(result: Result, path: Path, executor: Executor, column: str | None = None) -> None:
    """Write a result as Parquet. With `column`, its values are one list column."""
    parquet = require("pyarrow.parquet", "parquet")
    with closing(arrow_batches(result, executor, column)) as batches:
        first = next(batches)
        with (
            parquet.ParquetWriter(path, first.schema, **_encodings(first.schema, column)) as writer,
            ThreadPoolExecutor(1) as thread,  # which writes while the next rows are computed
        ):
            waiting = deque[Future[None]]()
            for batch in chain([first], batches):
                waiting.append(thread.submit(writer.write_table, batch))
                while (
                    len(waiting) * batch.nbytes > min(_WAITING_BYTES, executor.memory // 16)
                    or len(waiting) > _WAITING_BATCHES
                ):
                    waiting.popleft().result()
            for write in waiting:
                write.result()
