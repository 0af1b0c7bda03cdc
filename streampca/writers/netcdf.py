"""Writing NetCDF4. Blocks may be computed anywhere, but only this process writes the file."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from xarray.backends import DummyFileManager, NetCDF4DataStore

from streampca.engine import Executor
from streampca.engine.ordered import blocks_in_order
from streampca.netcdf_lock import netcdf_lock
from streampca.readers.label_columns import is_streamed, label_batches
from streampca.shared_settings import keeping_warning_filters
from streampca.writers.encoding import Groups, Result, encode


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


def _create_variable(file: netCDF4.Dataset, name: str, variable: xr.Variable) -> netCDF4.Variable[Any]:
    """Create an uncompressed variable, with its group and dimensions if they are new."""
    group, _, name = name.rpartition("/")
    if group:
        file = file.createGroup(group)  # returns the group if it exists
    dims = [str(dim) for dim in variable.dims]
    for dim, size in zip(dims, variable.shape, strict=True):
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    is_bool = variable.dtype.kind == "b"  # NetCDF has no such type, so xarray's convention is followed
    dtype = np.dtype(np.int8) if is_bool else variable.dtype.newbyteorder("=")
    attrs = variable.attrs | ({"dtype": "bool"} if is_bool else {})
    fill = np.nan if dtype.kind == "f" else attrs.pop("_FillValue", None)
    stored = file.createVariable(
        name, str if dtype.kind == "O" else dtype, dims, contiguous=True, fill_value=fill
    )
    stored.setncatts(attrs)
    stored.set_auto_maskandscale(False)
    return stored


def _write_label(file: netCDF4.Dataset, name: str, label: xr.Variable, path: Path) -> None:
    """Write a streamed label."""
    with _writing(path):
        stored, start = _create_variable(file, name, label), 0
    for values in label_batches(label):
        with _writing(path):
            stored[start : start + len(values)] = values
        start += len(values)


@keeping_warning_filters()
def write_netcdf(result: Result, path: Path, groups: Groups | None, executor: Executor) -> None:
    """Write a result as a new NetCDF4 file, computing lazy arrays a few blocks at a time."""
    encoded = encode(result, groups)
    with _writing(path):
        file = netCDF4.Dataset(path, "w", format="NETCDF4")
    try:
        with _writing(path):
            # `to_netcdf` would define the variables with no lock, and wait for ours to write them.
            store = NetCDF4DataStore(DummyFileManager(file), lock=False)  # type: ignore[no-untyped-call]
            encoded.metadata.dump_to_store(store)
        for name, variable in encoded.arrays.items():
            if is_streamed(variable):  # the library writes text only while it fills
                _write_label(file, name, variable, path)
        with _writing(path):
            file.set_fill_off()  # every value is about to be written
        lazy, destinations = [], []
        for name, variable in encoded.arrays.items():
            if is_streamed(variable):
                continue
            values = variable.values if variable.chunks is None else None
            with _writing(path):
                stored = _create_variable(file, name, variable)
                if values is None:
                    lazy.append(variable.data)
                    destinations.append(stored)
                else:
                    stored[...] = values
        # The graph may read NetCDF itself, so it runs without the lock.
        with closing(blocks_in_order(executor, lazy, "write")) as blocks:
            for index, region, block in blocks:
                if block.size:
                    with _writing(path):
                        destinations[index][region] = block
    except BaseException:
        with suppress(RuntimeError), netcdf_lock():
            file.close()
        raise
    with _writing(path):
        file.close()
