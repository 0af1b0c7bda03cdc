"""Readers: they turn anything that holds numbers into a `Source`, which is unread arrays with labels.

`read` chooses by the type of its argument:

- Paths go to `filesystem`, which finds the files, and to `concat`, which joins them. `formats` lists the
  reader of each format: `contiguous`, `hdf5`, `zarr`, `grib`, `raster`, `engines`, `csv`, `parquet`, `ipc`.
  `excel` and `plain_text` turn sheets and compressed files into the text that `csv` reads.
  `measures` sets apart the files that hold only cell measures. `npz` and `cell_files` stack their own.
- Objects go to `arrays`, `tables`, `cells` or `xarray_objects`. `provenance` finds any files behind them.
- Tables in Arrow's types share `arrow`, whether they are files or the objects of `arrow_objects`.
- Sparse matrices of every kind become a `sparse.SparseArray`, by `sparse_formats`.

All of them build on `lazy` (arrays that are read by region), `decoding` (packing and missing values) and
`cf` (the meaning of names and attributes). A format's library is imported only when that format is met.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca.errors import InputError
from streampca.locations import redact
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.arrays import read_array
from streampca.readers.arrow_objects import is_arrow_object, read_arrow_object
from streampca.readers.cells import is_anndata, read_anndata
from streampca.readers.concat import read_files
from streampca.readers.contiguous import read_netcdf3_header
from streampca.readers.filesystem import File, locate, wrap_io_errors
from streampca.readers.keys import with_labels
from streampca.readers.missing_values import with_missing_values
from streampca.readers.source import (
    Field,
    ReadOptions,
    Source,
    SourceFile,
    as_markers,
    as_names,
    check_selection,
    plain_integer,
)
from streampca.readers.tables import read_frame
from streampca.readers.xarray_objects import read_xarray, to_dataset
from streampca.shared_settings import keeping_warning_filters
from streampca.typing import PathLike, StorageOptions

__all__ = [
    "Field",
    "Source",
    "SourceFile",
    "locate_dataset",
    "open",
    "read",
    "read_attributes",
    "read_stored",
]


@keeping_warning_filters()
def read(
    data: object,
    variables: Hashable | Iterable[Hashable] = None,
    *,
    dim: Hashable | Iterable[Hashable] = None,
    labels: Hashable | Iterable[Hashable] = None,
    group: str | None = None,
    duplicates: str = "raise",
    valid_range: bool = True,
    absent_chunks: str | None = None,
    header: bool | None = None,
    layer: str | None = None,
    missing_values: float | str | Iterable[float | str] | None = None,
    sep: str | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
    sheet: str | int | None = None,
    storage_options: StorageOptions = None,
    feature_dims: Sequence[str] | None = None,
    growing: bool = False,
) -> Source:
    """Describe data as a `Source`, without reading its values.

    Most parameters are those of `open`. The others are:

    Parameters
    ----------
    feature_dims : sequence of str, optional
        A fitted model's feature dimensions. If labelled data has them all, its other dimensions are the
        sample dimensions.
    growing : bool, default False
        Leave out what may still be being written: a last line with no line end, or a file with no rows.
    """
    if isinstance(data, Source):
        return data
    if layer is not None and variables not in (None, layer):
        raise InputError("`layer` and `variables` both name what is read: give one")
    features = None if feature_dims is None else tuple(feature_dims)
    options = ReadOptions(
        as_names(variables, "variables") if layer is None else as_names([layer], "layer"),
        as_names(dim, "dim"),
        features,
        group,
        duplicates,
        valid_range,
        absent_chunks,
        header,
        growing,
        missing_values=as_markers(missing_values),
        sep="\t" if sep == r"\t" else sep,  # as a shell passes it
        encoding=encoding,
        skip_rows=plain_integer(skip_rows),
        sheet=plain_integer(sheet),
    )
    options.check()
    names = () if labels is None else as_names(labels, "labels") or ()
    if both := [name for name in names if name in (options.variables or ())]:
        raise InputError(f"{both[0]!r} is in both `labels` and `variables`: take it out of one")
    if names and isinstance(data, xr.Dataset):
        data = data.set_coords([name for name in names if name in data.data_vars])
    source = _read_by_type(data, options._replace(labels=names) if names else options, storage_options)
    source = with_missing_values(source, options.missing_values)
    # New data need not have the labels.
    return with_labels(source, names, required=features is None) if names else source


def _read_by_type(data: object, options: ReadOptions, storage_options: StorageOptions) -> Source:
    if type(data) is np.ndarray:
        return read_array(data, options)
    if isinstance(data, xr.Variable):
        data = xr.DataArray(data)
    items: Sequence[Any] = data if isinstance(data, list | tuple) and data else [data]
    if all(isinstance(item, str | os.PathLike) for item in items):
        source = read_files(locate(items, storage_options), options)
    elif isinstance(data, xr.Dataset | xr.DataArray):
        source = read_xarray(data, options)
    elif isinstance(data, pd.DataFrame):
        source = read_frame(data, options)
    elif is_arrow_object(data):
        source = read_arrow_object(data, options)
    elif is_anndata(data):
        source = read_anndata(data, options)
    elif is_anndata(items[0]):
        raise InputError("cannot read a list of AnnData objects: pass their files' paths, or iter(objects)")
    elif isinstance(items[0], xr.Dataset | xr.DataArray):
        raise InputError("cannot read a list of xarray objects: combine them with xarray.merge or concat")
    elif isinstance(data, xr.DataTree):
        raise InputError("a DataTree holds several datasets: pass one, as in tree['group'].dataset")
    elif isinstance(items[0], pd.DataFrame):
        raise InputError("cannot read a list of DataFrames: combine them with pandas.concat")
    else:
        return read_array(data, options)
    check_selection(source)
    return source


def open(
    source: object,
    variables: Hashable | Iterable[Hashable] = None,
    *,
    dim: Hashable | Iterable[Hashable] = None,
    labels: Hashable | Iterable[Hashable] = None,
    group: str | None = None,
    duplicates: str = "raise",
    valid_range: bool = True,
    absent_chunks: str | None = None,
    header: bool | None = None,
    layer: str | None = None,
    missing_values: float | str | Iterable[float | str] | None = None,
    sep: str | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
    sheet: str | int | None = None,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Open data as a lazy, Dask-backed dataset.

    The values are decoded as a model would decode them: unpacked, and with NaN where they are missing.
    Coordinates are loaded now, and text tables are parsed once to check them. Other values are read on use.

    Parameters
    ----------
    source : path, list of paths, array-like, DataFrame, DataArray, Dataset or AnnData
        A path, URL, glob or folder of NetCDF, HDF5, Zarr, GRIB, GeoTIFF, .npy, sparse .npz, .h5ad, 10x,
        Parquet, CSV, TSV or .xlsx data, or of anything else that an installed xarray engine opens; a list of
        them; or an object that holds the data. An array with no labels has shape (n_samples, ...).
        Arrow IPC files, and the tables of pyarrow, Polars and Dask, are read as Parquet is.
    variables : str or list of str, optional
        The variables to open, or a table's columns. By default a file's one data variable, every data
        variable of a Dataset, or every numeric column of a table.
    dim : str or list of str, optional
        The sample dimensions, along which files are joined; for a table, the column that labels its rows.
        By default the time axis, the pixels of a raster, or else the first dimension.
    labels : str or list of str, optional
        Columns of a table that become coordinates of its rows, even if they hold numbers.
    group : str, optional
        The group to open within each NetCDF4, HDF5 or Zarr file.
    duplicates : {"raise", "first", "last", "keep"}, default "raise"
        What to do with a time that appears more than once in the files. "raise" keeps one copy if the
        values agree, and raises if they differ.
    valid_range : bool, default True
        Whether values outside a variable's `valid_range`, `valid_min` or `valid_max` are missing.
    absent_chunks : {"fill", "missing"}, optional
        What an absent or unwritten chunk of a Zarr or HDF5 array holds: the array's fill value, or missing
        values. By default the fill value is accepted only if it also occurs amid the data.
    header : bool, optional
        Whether a CSV or TSV file starts with column names. By default it does, and a first line of numbers
        is refused as ambiguous.
    layer : str, optional
        For single-cell data, the layer to open in place of `X`, or "raw". It is the variable's name, so a
        model takes the same layer from new data.
    missing_values : float, str or list of them, optional
        Values that mark a gap, such as -1 or -999, besides those that the data declares. Numbers apply to
        data of any kind, after unpacking. Words, such as "?", apply to CSV, TSV and .xlsx files.
    sep : str, optional
        The character between the fields of a text file, or ``r"\\s+"`` for runs of spaces and tabs. By
        default a comma, tab, semicolon or bar.
    encoding : str, optional
        The encoding of a text file, such as "cp1252" or "utf-16". By default UTF-8.
    skip_rows : int, default 0
        The number of lines to pass over at the top of each text file or sheet, empty ones included.
    sheet : str or int, optional
        The sheet of an .xlsx file, by name or by position from 0. By default the only one with values.
    storage_options : dict, optional
        Passed to fsspec to open URLs. It is never stored in a model.

    Returns
    -------
    xarray.Dataset
        One Dask-backed variable for each that was opened, with its coordinates. A table or an unnamed
        array gives one variable, "data"; for a table its shape is (n_samples, n_features).

    Raises
    ------
    InputError
        If the data cannot be found or read, if files do not share one grid, or if it is unclear which
        variable, header or repeated time is meant. The message names the cause and a remedy.

    See Also
    --------
    xarray.open_mfdataset : With ``engine="streampca"`` it uses the same decoders.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca as sp
    >>> sp.open(np.zeros((5, 3)))["data"].dims
    ('sample', 'feature')

    Files are joined in order of time, whatever their names.

    >>> import tempfile
    >>> import pandas as pd
    >>> import xarray as xr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for name, start in [("a", "2001-01-01"), ("b", "2000-01-01")]:
    ...         coords = {"time": pd.date_range(start, periods=2), "lat": [10, 20, 30]}
    ...         xr.DataArray(np.ones((2, 3)), coords, name="sst").to_netcdf(f"{folder}/{name}.nc")
    ...     data = sp.open(f"{folder}/*.nc")
    >>> data["sst"].shape
    (4, 3)
    >>> data["time"].dt.year.values.tolist()
    [2000, 2000, 2001, 2001]
    """

    return to_dataset(
        read(
            source,
            variables,
            dim=dim,
            labels=labels,
            group=group,
            duplicates=duplicates,
            valid_range=valid_range,
            absent_chunks=absent_chunks,
            header=header,
            layer=layer,
            missing_values=missing_values,
            sep=sep,
            encoding=encoding,
            skip_rows=skip_rows,
            sheet=sheet,
            storage_options=storage_options,
        )
    )


def read_stored(path: PathLike, storage_options: StorageOptions = None) -> xr.Dataset:
    """Load a small NetCDF file or Zarr store whole, decoded by xarray, and close it."""

    with _open_with_xarray(path, storage_options) as dataset:
        return dataset.load()


def read_attributes(path: PathLike, storage_options: StorageOptions = None) -> dict[Any, Any]:
    """The global attributes of a NetCDF file or Zarr store."""

    with _open_with_xarray(path, storage_options, decode_cf=False) as dataset:
        return dict(dataset.attrs)


def locate_dataset(path: PathLike, storage_options: StorageOptions) -> tuple[File, str]:
    """The one NetCDF file or Zarr store that a path names, and its format."""
    files = locate([path], storage_options)
    if len(files) > 1:
        raise InputError(f"{redact(path)} names {len(files)} files: give one NetCDF file or Zarr store")
    file = files[0]
    kind = file.format()
    if kind not in ("zarr", "netcdf3", "hdf5"):
        raise InputError(f"{file.name} is not a NetCDF file or a Zarr store: check the path")
    return file, kind


@contextmanager
def _open_with_xarray(
    path: PathLike, storage_options: StorageOptions, **options: Any
) -> Iterator[xr.Dataset]:
    """Open a small NetCDF file or Zarr store, such as a model or its scores, with xarray's own engines."""
    file, kind = locate_dataset(path, storage_options)
    target: Any
    with keeping_warning_filters(), wrap_io_errors(file.name):
        if kind == "zarr":
            from streampca.readers.zarr import open_store

            target, options = (
                open_store(file),
                options | {"engine": "zarr", "consolidated": not file.listable},
            )
        else:
            if kind == "netcdf3":
                read_netcdf3_header(file)  # refuses a truncated file
            target = memoryview(file.fs.cat_file(file.path)) if file.remote else file.path
            options |= {"engine": "netcdf4", "lock": False}
        # xarray's own locking does not cover attributes, so the lock is held from opening to closing.
        with (
            nullcontext() if kind == "zarr" else netcdf_lock(),
            xr.open_dataset(target, **options) as dataset,
        ):
            yield dataset
