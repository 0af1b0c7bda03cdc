"""Small files that are loaded whole: models and scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import xarray as xr

from streampca.errors import InputError
from streampca.locations import redact
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.locating import locate
from streampca.readers.netcdf3 import netcdf3_variables
from streampca.readers.storage import File, wrap_io_errors
from streampca.shared_settings import keeping_warning_filters


def locate_whole(path: Any, storage_options: Mapping[str, Any] | None) -> tuple[File, str]:
    """The one NetCDF file or Zarr store that the path names, and its format."""
    files = locate([path], storage_options)
    if len(files) > 1:
        raise InputError(f"{redact(path)} names {len(files)} files: give one NetCDF file or Zarr store")
    file = files[0]
    kind = file.format()
    if kind not in ("zarr", "netcdf3", "hdf5"):
        raise InputError(f"{file.name} is not a NetCDF file or a Zarr store: check the path")
    return file, kind


@contextmanager
def opened_whole(
    path: Any, storage_options: Mapping[str, Any] | None, **options: Any
) -> Iterator[xr.Dataset]:
    file, kind = locate_whole(path, storage_options)
    target: Any
    with keeping_warning_filters(), wrap_io_errors(file.name):
        if kind == "zarr":
            from streampca.readers.zarr_store import open_store

            target, options = (
                open_store(file),
                options | {"engine": "zarr", "consolidated": not file.listable},
            )
        else:
            if kind == "netcdf3":
                netcdf3_variables(file)  # refuses a truncated file
            target = memoryview(file.fs.cat_file(file.path)) if file.remote else file.path
            options |= {"engine": "netcdf4", "lock": False}
        # xarray's own locking leaves out the file's attributes, so the lock is held from opening to closing.
        with (
            nullcontext() if kind == "zarr" else netcdf_lock(),
            xr.open_dataset(target, **options) as dataset,
        ):
            yield dataset
