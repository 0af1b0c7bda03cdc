"""Anything that holds numbers, as unread arrays with labels.

Format libraries are imported when their format is met, so that a NumPy array needs none of them.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.errors import InputError
from streampca.readers.arrays import read_array
from streampca.readers.decoding import Coding, decoded
from streampca.readers.lazy import thread_map
from streampca.readers.locating import locate
from streampca.readers.origins import is_a
from streampca.readers.request import Request, as_names
from streampca.readers.source import Field, Part, Source
from streampca.readers.subset import check_selection
from streampca.shared_settings import keeping_warning_filters

if TYPE_CHECKING:
    import xarray as xr

__all__ = ["Field", "Part", "Source", "open", "read", "read_attributes", "read_stored"]


@keeping_warning_filters()
def read(
    data: Any,
    variables: Any = None,
    *,
    dim: Any = None,
    group: str | None = None,
    duplicates: str = "raise",
    valid_range: bool = True,
    absent_chunks: str | None = None,
    header: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    feature_dims: Sequence[str] | None = None,
    growing: bool = False,
) -> Source:
    """Describe `data` without reading its values. The options are those of `open`.

    Args:
        feature_dims: a fitted model's feature dimensions. Where labelled data has them all, its other
            dimensions are the sample dimensions.
        growing: leave out what may still be being written: a last line with no line end, a file with no rows.
    """
    if isinstance(data, Source):
        return data
    features = None if feature_dims is None else tuple(feature_dims)
    request = Request(
        as_names(variables, "variables"),
        as_names(dim, "dim"),
        features,
        group,
        duplicates,
        valid_range,
        absent_chunks,
        header,
        growing,
    )
    request.check()
    if type(data) is np.ndarray:
        return read_array(data, request)
    if is_a(data, "xarray", "Variable"):
        import xarray as xr

        data = xr.DataArray(data)
    items = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(item, str | os.PathLike) for item in items):
        source = _read_paths(items, request, storage_options)
    elif is_a(data, "xarray", "Dataset") or is_a(data, "xarray", "DataArray"):
        from streampca.readers.labelled import read_xarray

        source = read_xarray(data, request)
    elif is_a(data, "pandas", "DataFrame"):
        from streampca.readers.frames import read_frame

        source = _as_table(read_frame(data, request), request)
    elif is_a(items[0], "xarray", "Dataset") or is_a(items[0], "xarray", "DataArray"):
        raise InputError("cannot read a list of xarray objects: combine them with xarray.merge or concat")
    elif is_a(data, "xarray", "DataTree"):
        raise InputError("a DataTree holds several datasets: pass one, as in tree['group'].dataset")
    elif is_a(items[0], "pandas", "DataFrame"):
        raise InputError("cannot read a list of DataFrames: combine them with pandas.concat")
    else:
        return read_array(data, request)
    check_selection(source)
    return source


def _as_table(table: Source, request: Request) -> Source:
    """What holds for every table, whatever it was read from."""
    from streampca.readers.frames import check_no_dates

    if request.variables is None and request.feature_dims is None:
        check_no_dates(table)
    # One that was exported from NetCDF may hold its default fill.
    (field,) = table.fields
    array = decoded(field.array, Coding(field.array.dtype, "the table"))
    return replace(table, fields=(replace(field, array=array),))


def _read_paths(paths: Sequence[Any], request: Request, storage_options: Mapping[str, Any] | None) -> Source:
    files = locate(paths, storage_options)
    kinds = thread_map(lambda file: file.format(), files, files[0].remote)
    if set(kinds) <= {"text", "parquet"}:
        from streampca.readers.tables import read_tables

        return _as_table(read_tables(files, kinds, request), request)
    from streampca.readers.apart import read_variables

    return read_variables(files, kinds, request)


def open(
    source: Any,
    variables: Any = None,
    *,
    dim: Any = None,
    group: str | None = None,
    duplicates: str = "raise",
    valid_range: bool = True,
    absent_chunks: str | None = None,
    header: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Open data as a lazy, Dask-backed dataset.

    Args:
        source: a path, URL, glob, folder or list of paths to NetCDF, HDF5, Zarr, .npy, Parquet, CSV or
            TSV data; or an array, DataFrame or xarray object.
        variables: the variables, or a table's columns. None: the one data variable, or all numeric columns.
        dim: the sample dimension(s), along which files are joined. None: the time axis, else the first.
        group: a group within each NetCDF4, HDF5 or Zarr file.
        duplicates: for a time that appears twice with different values: "raise", "first", "last" or "keep".
        valid_range: whether values outside a variable's `valid_range` are missing.
        absent_chunks: what an absent Zarr chunk holds: "fill" (its `fill_value`) or "missing".
        header: whether a CSV or TSV file starts with column names. None: yes, unless that line is numbers.
        storage_options: passed to fsspec, for URLs.

    Example:
        >>> import numpy as np, streampca as sp
        >>> sp.open(np.zeros((5, 3)))["data"].dims
        ('sample', 'feature')
    """
    from streampca.readers.published import to_dataset

    return to_dataset(
        read(
            source,
            variables,
            dim=dim,
            group=group,
            duplicates=duplicates,
            valid_range=valid_range,
            absent_chunks=absent_chunks,
            header=header,
            storage_options=storage_options,
        )
    )


def read_stored(path: Any, storage_options: Mapping[str, Any] | None = None) -> xr.Dataset:
    """Load a small NetCDF file or Zarr store whole, decoded by xarray, and close it."""
    from streampca.readers.whole import opened_whole

    with opened_whole(path, storage_options) as dataset:
        return dataset.load()


def read_attributes(path: Any, storage_options: Mapping[str, Any] | None = None) -> dict[Any, Any]:
    """The global attributes of a NetCDF file or Zarr store."""
    from streampca.readers.whole import opened_whole

    with opened_whole(path, storage_options, decode_cf=False) as dataset:
        return dict(dataset.attrs)
