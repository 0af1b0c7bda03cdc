"""Choosing a writer by the output's suffix."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePath

import xarray as xr

from streampca.errors import InputError, require
from streampca.locations import Location, Options
from streampca.writers.staging import stage
from streampca.writers.target import Target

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


def _file_writer(chosen: str) -> Callable[[xr.DataArray | xr.Dataset, Path], None]:
    # Each format's library is imported only when it is used.
    if chosen == "netcdf":
        from streampca.writers.netcdf import write_netcdf

        return write_netcdf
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


def write(
    result: xr.DataArray | xr.Dataset,
    out: Location,
    *,
    overwrite: bool = False,
    inputs: Iterable[Location] = (),
    storage_options: Options = None,
    default_format: str | None = None,
) -> None:
    """Write a result whole or not at all, computing it with the current Dask scheduler.

    Args:
        out: a path or URL. Its suffix gives the format.
        inputs: the files and stores that the result comes from, which are never replaced.
        default_format: such as "netcdf", for a suffix that names no format.
    """
    target = Target.of(out, storage_options)
    chosen = _format(target, default_format)
    _check(target, chosen, overwrite, inputs)
    # Something else may take the name while a long result is computed.
    recheck = partial(target.check_replaceable, overwrite, as_store=chosen == "zarr")
    if chosen == "zarr":
        from streampca.writers.zarr_store import write_zarr

        write_zarr(result, target, recheck)
        return
    with stage(target) as temporary:
        _file_writer(chosen)(result, temporary)
        recheck()
