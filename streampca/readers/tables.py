"""DataFrames, and the rules that all tables share: which columns are features and which are labels."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.types import infer_dtype, is_numeric_dtype
from xarray.indexes import PandasIndex

from streampca.errors import InputError
from streampca.readers.decoding import Coding, apply_coding, check_real, float_type
from streampca.readers.label_columns import LabelColumn, streamed_label
from streampca.readers.lazy import LazyArray, Region
from streampca.readers.source import (
    ChunkSizes,
    Field,
    Kind,
    NoSuchVariable,
    ReadOptions,
    Source,
    format_names,
)
from streampca.readers.sparse_formats import from_sparse_columns
from streampca.readers.times import as_dates
from streampca.typing import Array

_NUMBER_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
# A number as people format it: with a sign, currency, thousands separators, a per cent sign or a unit.
_GROUPING = "[,.'\u2019 \u00a0\u202f]"
_FORMATTED_NUMBER = (
    "[\\s\u00a0'=\"(<>~+\u2212\u2013$€£¥-]*((USD|EUR|GBP|CHF|JPY) ?)?"
    f"(\\d{{1,3}}({_GROUPING}\\d{{2,3}})*{_GROUPING}\\d{{3}}([.,]\\d+)?|\\d+([.,]\\d*)?|[.,]\\d+)([eE][+-]?\\d+)?"
    '([ \u00a0][a-zA-Z°µ/]{1,4})?[\\s\u00a0\u202f"%)*$€£¥-]*'
)
_NUMBER_AND_UNIT = r"^\s*[+-]?\d+(?:[.,]\d*)?([a-zA-Z°µ/]{1,4}|[dD](?=[+-]\d+$))(?:[+-]\d+)?$"
_DATE_COLUMN = re.compile(
    r"(\b|_)(date|time|datetime|timestamp|day|month|datum|yyyymm\w*)(\b|_)", re.IGNORECASE
)
HEAD_ROWS = 1000  # the rows from which a column is judged
_RESERVED = ("feature", "data", "mode", "scores")
COLUMN_TYPE = "streampca_column_type"  # in a label's encoding: the pandas or Arrow type that its column had


class TableFile(NamedTuple):
    """One opened table file.

    Attributes
    ----------
    array : LazyArray of shape (n_rows, n_features)
        The numeric columns.
    rows : sequence of int
        The lengths of the blocks of rows that can be read separately.
    features : sequence
        The names of the numeric columns.
    labels : pandas.DataFrame
        The index and the label columns, loaded.
    types : mapping
        The dtypes of the label columns, if the format stores them.
    has_unterminated_line, skipped_unterminated_line : bool
        As in `SourceFile`.
    unread : mapping
        Further label columns, which are loaded only if they are small in all the files together.
    index_columns : sequence
        The names of those among them that make up the index.
    read_buffer : int
        As in `Field`.
    """

    array: LazyArray
    rows: Sequence[int]
    features: Sequence[Any]
    labels: pd.DataFrame
    types: Mapping[Any, Any] = {}
    has_unterminated_line: bool = False
    skipped_unterminated_line: bool = False
    unread: Mapping[Any, LabelColumn] = {}
    index_columns: Sequence[Any] = ()
    read_buffer: int = 0


def in_column_order(features: list[Any], order: Sequence[Any] | None) -> list[Any]:
    """The features in an earlier file's `order` if they are the same ones, else unchanged."""
    return list(order) if order is not None and set(order) == set(features) else features


def holds_numbers(column: pd.Series[Any]) -> bool:
    if is_numeric_dtype(column.dtype):
        return True
    return column.dtype == object and infer_dtype(column, skipna=True) in _NUMBER_KINDS


def _share_a_unit(text: pd.Series[str]) -> bool:
    """Whether all cells are numbers with one suffix, as in 21.5°C and 19°C, or Fortran's 1.5D+03."""
    if len(text) < 2 or not re.match(_NUMBER_AND_UNIT, text.iloc[0]):
        return False
    return bool(text.str.extract(_NUMBER_AND_UNIT)[0].nunique(dropna=False) == 1)


def check_label(
    column: pd.Series[Any], where: str, first_row: int = 0, wanted: bool = False, hint: str = ""
) -> None:
    """Raise if a text column was `wanted` as a feature, or seems meant to hold numbers."""
    is_text = column.dtype.kind in "OU" and not isinstance(column.dtype, pd.CategoricalDtype)
    if not is_text and not wanted:
        return
    present = column.reset_index(drop=True).dropna()
    if infer_dtype(present) != "string":  # pandas would decode bytes
        present = present.astype(object).map(str)
    present = present.astype(str)
    text = present.drop_duplicates()
    numeric = text[text.str.fullmatch(_FORMATTED_NUMBER)]
    if numeric.empty and not wanted and not _share_a_unit(text):
        return
    words = text.drop(numeric.index)
    if words.empty:
        words = text[pd.to_numeric(text, errors="coerce").isna()]
    found = (
        "numbers stored as text" if words.empty else f"{words.iloc[0][:40]!r}, which is not a plain number,"
    )
    row = first_row + 1 + int(next(iter(words.index), 0))
    raise InputError(
        f"column {column.name!r} of {where} has {found} in data row {row}: correct it (a gap is an empty "
        f"cell or NA), or leave the column out by naming the others in variables={hint}"
    )


def score_columns(columns: Iterable[Any], options: ReadOptions) -> list[Any]:
    """The mode columns, if the table is being read as the scores that `transform` wrote."""
    wants_scores = options.feature_dims == ("mode",) and options.variables is None
    if wants_scores and isinstance(columns, pd.Index) and columns.name == "mode" and columns.dtype == object:
        return [name for name in columns if isinstance(name, int)]  # a DataFrame's, beside their labels
    return [name for name in columns if re.fullmatch(r"mode_\d+", str(name))] if wants_scores else []


def wanted_columns(columns: Sequence[Any], options: ReadOptions, where: str) -> list[Any] | None:
    """The columns asked for by name, or None for every numeric one."""
    names = columns if isinstance(columns, pd.Index) else pd.Index(columns)
    if names.has_duplicates:
        raise InputError(f"{where} has two columns named {names[names.duplicated()][0]!r}: rename one")
    if modes := score_columns(names, options):
        return modes
    if options.variables is None or (options.variables == ("data",) and "data" not in names):
        return None
    for name in options.variables:
        if name not in names:
            raise NoSuchVariable(f"{where} has no column {name!r}: its columns are {format_names(names)}")
    return list(options.variables)


def choose_features(
    numbers: list[Any], whole: Collection[Any], vectors: list[Any], options: ReadOptions, where: str
) -> list[Any]:
    """The columns to analyse: plain `numbers`, or one list column, whose keys are the `whole` numbers."""
    if not vectors:
        return numbers
    if options.variables not in (None, ("data",)):
        whole = ()
    elif options.feature_dims == ("mode",):  # scores in a list column, with their labels
        whole = numbers
    if others := [*vectors[1:], *(name for name in numbers if name not in whole)]:
        raise InputError(
            f"{where} has the list column {vectors[0]!r} beside other data, {format_names(others)}: choose "
            f"one list column, as in variables={vectors[0]!r}, or only plain columns"
        )
    return vectors


def _check_no_dates(array: LazyArray, names: Sequence[Any]) -> None:
    """Raise if a feature is named as a time and holds dates such as 20000131. It would be mode 1."""
    for column, name in enumerate(names if array.shape[0] else ()):
        if isinstance(name, str) and _DATE_COLUMN.search(name):
            first = xr.Variable("row", array[:HEAD_ROWS, column])
            if as_dates(name, first, digits=True) is not None:
                raise InputError(
                    f"the column {name!r} holds dates such as {first.values[0]:.0f}, which would be analysed "
                    f"as numbers: set dim={name!r}, or name the features in variables="
                )


def check_has_features(features: Sized, n_rows: int, where: str) -> None:
    if not len(features):
        raise InputError(
            f"{where} has no numeric column: found 0 feature(s) (shape=({n_rows}, 0)) "
            "while a minimum of 1 is required. Text, dates and the column in dim= are labels"
        )


def common_type(dtypes: Any) -> np.dtype[Any]:
    """The float dtype that holds all these NumPy or pandas dtypes."""
    plain = (getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in set(dtypes))
    return np.result_type(np.float32, *(np.float64 if d.kind == "O" else float_type(d) for d in plain))


def _coordinates(index: pd.Index[Any], dim: str) -> xr.Coordinates:
    if isinstance(index, pd.MultiIndex):
        return xr.Coordinates.from_pandas_multiindex(index, dim)
    own = PandasIndex(index.rename(dim), dim)
    return xr.Coordinates(own.create_variables(), {dim: own})


def exact_values(column: Any) -> Array:
    """A column as a NumPy array. Integers and booleans with missing values become objects, not floats."""
    if not isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub" and column.isna().any():
        return np.asarray(column.to_numpy(object, na_value=None))
    return np.asarray(column)


def table_source(
    array: LazyArray,
    chunk_sizes: ChunkSizes,
    features: pd.Index[Any],
    index: pd.Index[Any] | None,
    others: Mapping[Any, Any],
    options: ReadOptions,
    kind: Kind,
    types: Mapping[Any, Any],
) -> Source:
    """A source with one field of samples by features. `index` and the `others` label the samples.

    One of the `others` may be a list of `LabelColumn`s, which stay unread.
    """
    name = None if index is None else index.name
    dim = "sample" if name is None or name in _RESERVED else str(name)
    if options.key in others and options.key != name:
        dim, index = options.key, None
    elif options.dims not in (None, (dim,)) and options.feature_dims is None:
        if options.key != "sample":
            raise InputError(
                f"dim={format_names(dims)} is not one column of the table: name the one that labels its "
                "rows, or leave out dim="
                if len(dims := options.dims or ()) == 1
                else f"a table's rows lie along one `dim`: to keep several columns out of the analysis, give "
                f"labels={list(dims)!r} in its place"
            )
        dim = "sample"
    axes = [_coordinates(features, "feature")]
    if index is not None and (dim == name or dim not in others or not isinstance(index, pd.RangeIndex)):
        axes.append(_coordinates(index, dim))
    if len(axes) > 1 and (shared := axes[0].keys() & axes[1].keys()):
        raise InputError(
            f"the table's index and columns both have the name {format_names(shared)}: rename one"
        )
    # Put together by hand, as xarray's merge would take longer than a small fit.
    variables = {key: variable for axis in axes for key, variable in axis.variables.items()}
    labels = xr.Coordinates(
        variables, {key: own_index for axis in axes for key, own_index in axis.xindexes.items()}
    ).to_dataset()
    taken = {*_RESERVED, *labels.coords}
    extra = {
        f"{n}_label" if n in taken else str(n): streamed_label(dim, values)
        if isinstance(values, list)
        else (dim, exact_values(values))
        for n, values in others.items()
    }
    unread = {name: label for name, label in extra.items() if isinstance(label, xr.Variable)}
    if loaded := {name: label for name, label in extra.items() if name not in unread}:
        labels = labels.assign_coords(loaded)
    if unread:  # an index would load the one that is named as the dimension
        labels = labels.assign_coords(xr.Coordinates(unread, indexes={}))
        labels = xr.Coordinates(
            {n: labels.variables[n] for n in (*variables, *extra)}, dict(labels.xindexes)
        ).to_dataset()
    for column, label in ((name, dim), *zip(others, extra, strict=False)):
        if column in types and label in labels.variables:
            labels.variables[label].encoding[COLUMN_TYPE] = types[column]
    if options.variables is None and options.feature_dims is None:
        _check_no_dates(array, labels.variables["feature"].values.tolist())
    # A table that was exported from NetCDF may hold that format's default fill value.
    values = apply_coding(array, Coding(array.dtype, "the table"))
    renamed = dict(zip(others, extra, strict=False))
    carried = tuple(renamed[name] for name in options.labels if name in renamed)
    field = Field("data", (dim, "feature"), values, chunk_sizes)
    return Source((field,), (dim,), labels, kind, carried=carried)


class _FrameArray(LazyArray):
    """Some columns of a DataFrame, converted to floats one block at a time."""

    in_memory = True

    def __init__(self, frame: pd.DataFrame, positions: Array, dtypes: set[Any]) -> None:
        self.frame, self.positions, self.dtype = frame, positions, common_type(dtypes)
        self.shape = (len(frame), len(positions))
        self.whole = np.array_equal(positions, np.arange(frame.shape[1]))
        self.plain = all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes)

    def read(self, region: Region) -> Array:
        block = self.frame.iloc[region[0]]
        if not self.whole or region[1] != slice(0, self.shape[1]):
            block = block.iloc[:, region[1] if self.whole else self.positions[region[1]]]
        if not self.plain:
            objects = any(dtype.kind == "O" for dtype in set(block.dtypes))
            # None and pd.NA are not floats.
            block = (block.where(block.notna(), np.nan) if objects else block).astype(self.dtype)
        values: Array = block.to_numpy(self.dtype)
        return values


class _VectorArray(LazyArray):
    """A DataFrame's column of lists or arrays, stacked one block at a time."""

    in_memory = True

    def __init__(self, column: pd.Series[Any], first: Array) -> None:
        self.column, self.shape, self.dtype = column, (len(column), len(first)), float_type(first.dtype)
        if hasattr(column.dtype, "pyarrow_dtype"):  # its single items come as Python's floats
            self.dtype = float_type(column.iloc[:HEAD_ROWS].dropna().to_numpy()[0].dtype)

    def read_into(self, region: Region, out: Array) -> None:
        rows = self.column.iloc[region[0]]
        for number, (vector, missing) in enumerate(zip(rows.to_numpy(), rows.isna(), strict=True)):
            if not missing and np.shape(vector) != self.shape[1:]:
                raise InputError(
                    f"column {self.column.name!r} of the DataFrame has lists of {self.shape[1]} and of "
                    f"{np.size(vector)} values: give every row the same length"
                )
            out[number] = np.nan if missing else vector[region[1]]


def _first_vector(column: pd.Series[Any]) -> Array | None:
    """A column's first value that is not missing, if that is a list or an array of numbers."""
    present = (
        (value for value in column if pd.isna(value) is not True) if column.dtype.kind == "O" else iter(())
    )
    if not isinstance(first := next(present, None), list | np.ndarray):
        return None
    is_flat = len(first) and all(isinstance(item, int | float | np.number) for item in first)
    return np.asarray(first) if is_flat else None


def _read_vectors(
    frame: pd.DataFrame,
    vectors: Mapping[Any, _VectorArray],
    numbers: pd.Index[Any],
    others: Mapping[Any, Any],
    wanted: list[Any] | None,
    options: ReadOptions,
) -> Source:
    """A DataFrame with a column of embeddings as a source. All its other columns are labels."""
    rivals = [name for name in numbers if wanted is None or name in wanted]
    whole = [name for name in rivals if frame[name].dtype.kind in "iub"]
    (chosen,) = choose_features(rivals, whole, list(vectors), options, "the DataFrame")
    labels = {
        name: column
        for name, column in frame.items()
        if name in (*numbers, *options.carried) or (name in others and _first_vector(column) is None)
    }
    array, types = vectors[chosen], {name: column.dtype for name, column in labels.items()}
    features = pd.RangeIndex(array.shape[1])
    return table_source(array, (1, len(features)), features, frame.index, labels, options, "dataframe", types)


def read_frame(frame: pd.DataFrame, options: ReadOptions) -> Source:
    """A DataFrame as a source."""
    where = "the DataFrame"
    wanted = wanted_columns(frame.columns, options, where)
    dtypes = list(frame.dtypes)
    numeric = {dtype: is_numeric_dtype(dtype) for dtype in set(dtypes)}
    is_feature = np.array([numeric[d] or holds_numbers(frame.iloc[:, i]) for i, d in enumerate(dtypes)], bool)
    others = {name: frame[name] for name in options.carried if name in frame.columns}
    if others:
        is_feature[frame.columns.get_indexer(list(others))] = False
    vectors = {}
    for position in np.flatnonzero(~is_feature):
        column = frame.iloc[:, position]
        may_be_data = column.name not in others and (wanted is None or column.name in wanted)
        if may_be_data and (first := _first_vector(column)) is not None:
            vectors[column.name] = _VectorArray(column, first)
        else:
            others[column.name] = column
    if vectors:
        return _read_vectors(frame, vectors, frame.columns[is_feature], others, wanted, options)
    for name, column in others.items():
        if name not in options.carried and (wanted is None or name in wanted):
            check_label(column, where, wanted=wanted is not None)
    if score_columns(frame.columns, options):
        others |= {name: frame[name] for name in frame.columns[is_feature] if name not in (wanted or ())}
    positions = np.flatnonzero(is_feature) if wanted is None else frame.columns.get_indexer(wanted)
    check_has_features(positions, len(frame), where)
    used = {dtypes[position] for position in positions}
    if any(dtype.kind == "c" for dtype in used):
        check_real(np.dtype(complex), where)
    array = _FrameArray(frame, positions, used)
    features = frame.columns if array.whole else frame.columns[positions]
    types = {name: column.dtype for name, column in others.items()}
    if all(isinstance(dtype, pd.SparseDtype) and np.array_equal(dtype.fill_value, 0) for dtype in used):
        sparse = from_sparse_columns(frame, positions, common_type({dtype.subtype for dtype in used}))
        return table_source(
            sparse, (1, len(features)), features, frame.index, others, options, "dataframe", types
        )
    return table_source(array, (1, 1), features, frame.index, others, options, "dataframe", types)
