"""How a user of the peers reads a workload: the quickest ordinary call for each format."""

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import xarray as xr
import zarr

from benchmarks.workloads import VARIABLE

BLOCK_BYTES = 32 * 2**20
TROPICS = slice(-30, 30)


def open_files(path):
    options = {"combine": "nested", "concat_dim": "time", "coords": "minimal", "compat": "override"}
    return xr.open_mfdataset(sorted(path.iterdir()), data_vars="all", join="override", **options)[VARIABLE]


def labelled(path):
    """A lazy DataArray whose Dask blocks are whole stored chunks, joined up to a size that suits Dask."""
    if path.suffix == ".files":
        data = open_files(path)
        return data.chunk(time=batch_rows(data))
    options = {"engine": "zarr", "consolidated": False} if path.suffix == ".zarr" else {"engine": "netcdf4"}
    data = xr.open_dataset(path, **options)[VARIABLE]
    chunks = dict(data.encoding["preferred_chunks"])
    rows = chunks[data.dims[0]]
    chunks[data.dims[0]] *= max(1, BLOCK_BYTES // (np.prod([*chunks.values()]) * data.dtype.itemsize))
    return data.chunk(chunks if rows < len(data) else data.encoding["preferred_chunks"])


def batch_rows(data):
    return max(1, BLOCK_BYTES // (data[0].size * data.dtype.itemsize))


def lazy_matrix(path, source=labelled):
    """Samples by sea cells as a Dask array, chunked by rows alone."""
    if path.suffix == ".npy":
        values = memmap(path)
        return da.from_array(values, (batch_rows(values), -1), name=False)
    values = source(path).data
    if values.ndim == 2:
        return values
    values, sea = _whole_maps(values)
    chunks = (values.chunks[0], int(sea.sum()))
    return values.map_blocks(_sea_cells, sea, chunks=chunks, drop_axis=2, dtype=values.dtype)


def _whole_maps(values):
    sea = ~np.isnan(values[0].compute().ravel())
    return values.rechunk((min(values.chunksize[0], 4 * batch_rows(values)), -1, -1)), sea


def _sea_cells(values, sea):
    return values.reshape(len(values), -1).compress(sea, axis=1)


def matrix(path):
    """Samples by sea cells, all in memory."""
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".csv":
        return pd.read_csv(path, engine="pyarrow").to_numpy()
    if path.suffix == ".parquet":
        return np.concatenate(list(batches(path)))
    if path.suffix == ".zarr" and (array := zarr.open_array(path / VARIABLE, mode="r")).ndim == 2:
        return array[:]
    if (lazy := labelled(path).data).ndim == 2:
        lazy.store(values := np.empty(lazy.shape, lazy.dtype), lock=False)
        return values
    lazy, sea = _whole_maps(lazy)
    lazy.store(target := _SeaMatrix(lazy, sea), lock=False)
    return target.values


class _SeaMatrix:
    """Takes maps, and puts their sea cells straight in their rows, with no copy between."""

    def __init__(self, maps, sea):
        self.cells = np.flatnonzero(sea)
        self.values = np.empty((len(maps), len(self.cells)), maps.dtype)

    def __setitem__(self, region, maps):
        # Any other mode than "raise" writes without a buffer.
        maps.reshape(len(maps), -1).take(self.cells, axis=1, out=self.values[region[0]], mode="clip")


def batches(path):
    """Samples by sea cells, a block of rows at a time."""
    if path.suffix == ".parquet":
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                column = file.read_row_group(group)[VARIABLE].chunk(0)
                yield column.flatten().to_numpy().reshape(len(column), -1)
    elif path.suffix == ".npy":
        values = memmap(path)
        yield from np.array_split(values, max(1, len(values) // batch_rows(values)))
    else:
        yield from blocks(lazy_matrix(path))


def blocks(lazy):
    # Two at a time, so that decoding has more than one thread to run on.
    for start in range(0, lazy.numblocks[0], 2):
        yield from da.compute(*lazy.blocks[start : start + 2].to_delayed().ravel())


def quarters(values, start, stop):
    return slice(len(values) * start // 4, len(values) * stop // 4)


def split(values, rows):
    return [values[start : start + rows] for start in range(0, len(values), rows)]


def loaded(path):
    return labelled(path).compute()


def frame(path):
    return pd.DataFrame(matrix(path), copy=False).add_prefix("c")


def memmap(path):
    return np.load(path, mmap_mode="r")


def open_zarr(path):
    return xr.open_zarr(path, consolidated=False)[VARIABLE]


def tropics(path):
    return open_files(path).sel(lat=TROPICS)


def labelled_tropics(path):
    return labelled(path).sel(lat=TROPICS)


def tropics_matrix(path):
    values = labelled_tropics(path).values
    return _sea_cells(values, ~np.isnan(values[0].ravel()))
