"""The entry point for all output: choosing a format by the suffix, and protecting the inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

import psutil

from streampca.engine import Executor
from streampca.errors import InputError, require
from streampca.readers import Source, read_attributes
from streampca.readers.filesystem import locate, wrap_io_errors
from streampca.readers.parquet import open_parquet_file
from streampca.readers.provenance import is_mapped
from streampca.shared_settings import keeping_warning_filters
from streampca.typing import PathLike, StorageOptions
from streampca.writers.encoding import OUTPUT_MARKER, Groups, Result
from streampca.writers.target import Target, stage

_FORMATS = {
    ".zarr": "zarr",
    **dict.fromkeys((".nc", ".nc4", ".cdf"), "netcdf"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".npy": "npy",
}

# A text table has no place for OUTPUT_MARKER, so it is recognised by the header of scores or of `monitor`.
_OUTPUT_HEADER = re.compile(rb"(.*[,\t])?(mode_1([,\t]mode_\d+)*|t2[,\t].*\balarm\b.*)\r\n")
_MAX_HEADER_BYTES = 1 << 21


def checked_target(
    out: PathLike,
    overwrite: bool,
    inputs: Iterable[PathLike],
    source: Source | None,
    storage_options: StorageOptions,
    default_format: str | None,
    column: str | None = None,
) -> tuple[Target, str]:
    """The target and the format in which to write it, once it is found safe to write."""
    target = Target.of(out, storage_options)
    file_format = _FORMATS.get(PurePath(target.display_name).suffix.lower(), default_format)
    if not file_format:
        raise InputError(
            f"cannot tell the format of {target.display_name}: "
            "end it in .zarr, .nc, .parquet, .csv, .tsv or .npy"
        )
    if column is not None and file_format != "parquet":
        raise InputError(
            f"{target.display_name} cannot hold a list column: end it in .parquet, or leave out `column`"
        )
    target.check_not_input((*inputs, *(source.all_paths if source else ())))
    target.check_folder()
    target.check_replaceable(overwrite, as_store=file_format == "zarr")
    if file_format == "parquet":
        require("pyarrow", "parquet")
    if source is not None:
        _check_possible_input(target, out, storage_options, source)
    return target, file_format


def check_output(
    out: PathLike,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    source: Source | None = None,
    storage_options: StorageOptions = None,
    default_format: str | None = None,
    column: str | None = None,
) -> None:
    """Raise the InputError that `write` would raise for this output, and write nothing."""
    checked_target(out, overwrite, inputs, source, storage_options, default_format, column)


def _is_earlier_output(out: PathLike, storage_options: StorageOptions) -> bool:
    """Whether streampca wrote the file or store at `out`."""
    try:
        file, *others = locate([out], storage_options)
        if others or (kind := file.format()) == "npy":
            return False
        with wrap_io_errors(file.name):
            if kind == "parquet":
                with open_parquet_file(file) as parquet:
                    return OUTPUT_MARKER.encode() in (parquet.schema_arrow.metadata or ())
            if kind == "text":
                with file.open() as handle:
                    return bool(
                        _OUTPUT_HEADER.fullmatch(handle.read(_MAX_HEADER_BYTES).partition(b"\n")[0] + b"\n")
                    )
        return OUTPUT_MARKER in read_attributes(out, storage_options)
    except InputError:
        return False


def _check_possible_input(
    target: Target, out: PathLike, storage_options: StorageOptions, source: Source
) -> None:
    """Refuse to replace a file that `source` may read without being able to name it.

    An earlier output is the exception, as it can be made again.
    """
    if source.provenance == "known" and not any(map(is_mapped, source.wrapped_arrays)):
        return
    if not target.exists() or target.is_empty():
        return
    if source.provenance == "opaque" or not _is_earlier_output(out, storage_options):
        raise InputError(
            f"{target.display_name} is not replaced, as there is no telling whether the lazy input reads it: "
            "delete it first, choose another output, or pass the input by its path"
        )


def _open_files(target: Target, source: Source | None) -> set[str]:
    """The files that this process has open, if `source` might open the target unannounced; else none."""
    unsure = (
        source is not None and source.provenance != "known" and target.filesystem is None and target.exists()
    )
    return {file.path for file in psutil.Process().open_files()} if unsure else set()


@keeping_warning_filters()
def write(
    result: Result,
    out: PathLike,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    source: Source | None = None,
    storage_options: StorageOptions = None,
    default_format: str | None = None,
    groups: Groups | None = None,
    finish: Callable[[Path], None] = lambda path: None,
    executor: Executor | None = None,
    column: str | None = None,
) -> None:
    """Write a result whole or not at all.

    Parameters
    ----------
    result : xarray.DataArray or xarray.Dataset
        What to write. It may be lazy.
    out : str or os.PathLike
        A path or URL, whose suffix gives the format.
    overwrite : bool
        Whether an existing output may be replaced.
    inputs : iterable of str or os.PathLike
        Files and stores that are never replaced.
    source : Source, optional
        What the result is computed from. It is never replaced either, and must not change meanwhile.
    storage_options : mapping, optional
        fsspec's options for a URL.
    default_format : str, optional
        The format, such as "netcdf", for a suffix that names none.
    groups : mapping, optional
        For NetCDF and Zarr, further arrays of numbers by group and name, which are written as given.
    finish : callable
        For the formats that make one file, called with its path when it is whole and not yet in place.
    executor : Executor, optional
        Computes a lazy result. The default follows Dask's configuration.
    column : str, optional
        For Parquet, the name of one list column that is to hold the values.
    """
    executor = executor or Executor.detect(None, False)
    target, file_format = checked_target(
        out, overwrite, inputs, source, storage_options, default_format, column
    )
    check_unchanged = source.change_guard if source else lambda: None  # takes its snapshot now
    open_before = _open_files(target, source)

    def recheck() -> None:
        """Check again, as the target or the source may have changed while the result was computed."""
        target.check_replaceable(overwrite, as_store=file_format == "zarr")
        if source is not None:
            _check_possible_input(target, out, storage_options, source)
            # A task may have opened the target by a name that it put together itself.
            target.check_not_input(_open_files(target, source) - open_before)
        check_unchanged()

    # Each format's library is imported only when it is used.
    if file_format == "zarr":
        from streampca.writers.zarr_store import write_zarr

        write_zarr(result, target, recheck, groups, executor)
        return
    with stage(target) as temporary:
        if file_format == "netcdf":
            from streampca.writers.netcdf import write_netcdf

            write_netcdf(result, temporary, groups, executor)
        elif file_format == "npy":
            from streampca.writers.npy import write_npy

            write_npy(result, temporary, executor)
        else:
            from streampca.writers.tables import write_parquet, write_text

            if file_format == "parquet":
                write_parquet(result, temporary, executor, column)
            else:
                write_text(result, temporary, executor, separator="," if file_format == "csv" else "\t")
        finish(temporary)
        recheck()
