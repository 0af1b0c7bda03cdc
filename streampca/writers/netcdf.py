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
from xarray.backends import DummyFileManager, NetCDF4DataStore

from streampca.netcdf_lock import netcdf_lock
from streampca.shared_settings import keeping_warning_filters
from streampca.writers.blocks import stream
from streampca.writers.prepare import Groups, prepare


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Take the library's lock, and explain its errors, which give no cause when the disk is full."""
    try:
        with netcdf_lock():
            yield
    except RuntimeError as error:
        free = shutil.disk_usage(path.parent).free / 1e6
        raise OSError(
            f"could not write NetCDF in {path.parent} ({error}): "
            f"the disk may be full or over quota; it has {free:,.0f} MB free"
        ) from error


def _define(file: Any, name: str, variable: xr.Variable) -> Any:
    group, _, name = name.rpartition("/")
    if group:
        file = file.createGroup(group)  # or the one that is there
    for dim, size in variable.sizes.items():
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    kind = variable.dtype.kind
    dtype, attrs = ("i1", {"dtype": "bool"}) if kind == "b" else (variable.dtype.newbyteorder("="), {})
    fill = np.nan if kind == "f" else None
    stored = file.createVariable(name, dtype, variable.dims, contiguous=True, fill_value=fill)
    stored.setncatts(variable.attrs | attrs)
    stored.set_auto_maskandscale(False)
    return stored


@keeping_warning_filters()
def write_netcdf(result: xr.DataArray | xr.Dataset, path: Path, groups: Groups | None = None) -> None:
    contents = prepare(result, groups)
    with _writing(path):
        file = netCDF4.Dataset(path, "w", format="NETCDF4")
    try:
        with _writing(path):
            # `to_netcdf` would define the variables with no lock, and wait for ours to write them.
            store = NetCDF4DataStore(DummyFileManager(file), lock=False)  # type: ignore[no-untyped-call]
            contents.frame.dump_to_store(store)
            file.set_fill_off()  # every value is about to be written
        lazy, destinations = [], []
        for name, variable in contents.bulk.items():
            values = variable.values if variable.chunks is None else None
            with _writing(path):
                stored = _define(file, name, variable)
                if values is None:
                    lazy.append(variable.data)
                    destinations.append(stored)
                else:
                    stored[...] = values
        # The graph may read NetCDF itself, so it runs without the lock.
        for which, box, block in stream(lazy):
            if block.size:
                with _writing(path):
                    destinations[which][box] = block
    except BaseException:
        with suppress(RuntimeError), netcdf_lock():
            file.close()
        raise
    with _writing(path):
        file.close()
