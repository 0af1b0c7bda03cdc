"""Choosing a writer by the output's suffix."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import psutil
import xarray as xr

from streampca.errors import InputError, require
from streampca.locations import Location, Options
from streampca.readers import Source
from streampca.readers.origins import is_mapped
from streampca.shared_settings import keeping_warning_filters
from streampca.writers.signature import is_signed
from streampca.writers.staging import stage
from streampca.writers.target import Target

if TYPE_CHECKING:
    from streampca.writers.prepare import Groups

_FORMATS = {
    ".zarr": "zarr",
    **dict.fromkeys((".nc", ".nc4", ".cdf"), "netcdf"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}


def _format(target: Target, default: str | None) -> str:
    if chosen := _FORMATS.get(PurePath(target.shown).suffix.lower(), default):
        return chosen
    raise InputError(
        f"cannot tell the format of {target.shown}: end it in .zarr, .nc, .parquet, .csv or .tsv"
    )


def _check(target: Target, chosen: str, overwrite: bool, inputs: Iterable[Location]) -> None:
    target.check_apart_from(inputs)
    target.check_folder()
    target.check_replaceable(overwrite, as_store=chosen == "zarr")
    if chosen == "parquet":
        require("pyarrow", "parquet")


def _file_writer(chosen: str, groups: Groups | None) -> Callable[[xr.DataArray | xr.Dataset, Path], None]:
    # Each format's library is imported only when it is used.
    if chosen == "netcdf":
        from streampca.writers.netcdf import write_netcdf

        return partial(write_netcdf, groups=groups)
    from streampca.writers.tables import write_parquet, write_text

    if chosen == "parquet":
        return write_parquet
    return partial(write_text, separator={"csv": ",", "tsv": "\t"}[chosen])


def check_output(
    out: Location,
    *,
    overwrite: bool = False,
    inputs: Iterable[Location] = (),
    storage_options: Options = None,
    default_format: str | None = None,
) -> None:
    """Raise the InputError that `write` would raise for this output, and write nothing."""
    target = Target.of(out, storage_options)
    _check(target, _format(target, default_format), overwrite, inputs)


def _check_replaceable(out: Location, storage_options: Options, source: Source) -> None:
    """Where `source` may read more than it can name, only an earlier output is surely not an only copy."""
    target = Target.of(out, storage_options)
    if source.provenance == "known" and not any(is_mapped(each) for each in source.held_arrays):
        return
    if not target.exists() or target.is_empty():
        return
    if source.provenance == "opaque" or not is_signed(out, storage_options):
        raise InputError(
            f"{target.shown} is not replaced, as there is no telling whether the lazy input reads it: "
            "delete it first, choose another output, or pass the input by its path"
        )


def _open_files(target: Target, source: Source | None) -> set[str]:
    """Only where the output could be among those that `source` opens."""
    unsure = source is not None and source.provenance != "known" and target.remote is None and target.exists()
    return {file.path for file in psutil.Process().open_files()} if unsure else set()


@keeping_warning_filters()
def write(
    result: xr.DataArray | xr.Dataset,
    out: Location,
    *,
    overwrite: bool = False,
    inputs: Iterable[Location] = (),
    source: Source | None = None,
    storage_options: Options = None,
    default_format: str | None = None,
    groups: Groups | None = None,
    finish: Callable[[Path], None] = lambda path: None,
) -> None:
    """Write a result whole or not at all, computing it with the current Dask scheduler.

    Args:
        out: a path or URL. Its suffix gives the format.
        inputs: files and stores that are never replaced.
        source: what the result is computed from. That is never replaced either, and must not change.
        default_format: such as "netcdf", for a suffix that names no format.
        groups: for NetCDF and Zarr, further arrays of numbers, by group and name. They are written as given.
        finish: is given an output that is one file, once it is whole and before it takes its name.
    """
    target = Target.of(out, storage_options)
    chosen = _format(target, default_format)
    _check(target, chosen, overwrite, (*inputs, *(source.all_paths if source else ())))
    if source is not None:
        _check_replaceable(out, storage_options, source)
    check_unchanged = source.watch if source else lambda: None
    open_before = _open_files(target, source)

    def recheck() -> None:
        """Something else may take the name while a long result is computed."""
        target.check_replaceable(overwrite, as_store=chosen == "zarr")
        if source is not None:
            _check_replaceable(out, storage_options, source)
        # A task may have opened it by a name that it put together itself.
        target.check_apart_from(_open_files(target, source) - open_before)
        check_unchanged()

    if chosen == "zarr":
        from streampca.writers.zarr_store import write_zarr

        write_zarr(result, target, recheck, groups)
        return
    with stage(target) as temporary:
        _file_writer(chosen, groups)(result, temporary)
        finish(temporary)
        recheck()
