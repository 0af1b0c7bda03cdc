"""Small files that are loaded whole: models and scores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import xarray as xr

from streampca.errors import InputError
from streampca.readers.netcdf3 import netcdf3_variables
from streampca.readers.storage import blame, locate, redact


def load_whole(path: Any, storage_options: Mapping[str, Any] | None) -> xr.Dataset:
    files = locate([path], storage_options)
    if len(files) > 1:
        raise InputError(f"{redact(str(path))} names {len(files)} files: give one NetCDF file or Zarr store")
    file = files[0]
    kind = file.format()
    with blame(file.name):
        if kind == "zarr":
            from streampca.readers.zarr_store import open_store

            listable = not (file.remote and "http" in file.fs.protocol)
            return xr.load_dataset(open_store(file), engine="zarr", consolidated=not listable)
        if kind == "netcdf3":
            netcdf3_variables(file)  # refuses a truncated file
        elif kind != "hdf5":
            raise InputError(f"{file.name} is not a NetCDF file or a Zarr store: check the path")
        if not file.remote:
            return xr.load_dataset(file.path, engine="netcdf4")
        return xr.load_dataset(memoryview(file.fs.cat_file(file.path)), engine="netcdf4")
