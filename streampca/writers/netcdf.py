"""Writing NetCDF4, uncompressed, from this process alone."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from streampca.writers.blocks import stream
from streampca.writers.prepare import prepare


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    """netCDF4 gives no cause when the disk is full."""
    try:
        yield
    except RuntimeError as error:
        free = shutil.disk_usage(path.parent).free / 1e6
        raise OSError(
            f"could not write NetCDF in {path.parent} ({error}): "
            f"the disk may be full or over quota; it has {free:,.0f} MB free"
        ) from error


def _define(file: Any, name: str, variable: xr.Variable) -> Any:
    for dim, size in variable.sizes.items():
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    kind = variable.dtype.kind
    dtype, attrs = ("i1", {"dtype": "bool"}) if kind == "b" else (variable.dtype, {})
    fill = np.nan if kind == "f" else None
    stored = file.createVariable(name, dtype, variable.dims, contiguous=True, fill_value=fill)
    stored.setncatts(variable.attrs | attrs)
    stored.set_auto_maskandscale(False)
    return stored


def write_netcdf(result: xr.DataArray | xr.Dataset, path: Path) -> None:
    contents = prepare(result)
    with _reporting(path):
        contents.frame.to_netcdf(path, engine="netcdf4", format="NETCDF4")
        file = netCDF4.Dataset(path, "a")
    try:
        lazy, destinations = [], []
        with _reporting(path):
            file.set_fill_off()  # every value is about to be written
            for name, variable in contents.bulk.items():
                stored = _define(file, name, variable)
                if variable.chunks is None:
                    stored[...] = variable.values
                else:
                    lazy.append(variable.data)
                    destinations.append(stored)
        for which, box, block in stream(lazy):
            if block.size:
                with _reporting(path):
                    destinations[which][box] = block
    except BaseException:
        with suppress(RuntimeError):
            file.close()
        raise
    with _reporting(path):
        file.close()
