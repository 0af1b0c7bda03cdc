"""Results to write, and readers that owe nothing to the writers."""

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

SUFFIXES = [".zarr", ".nc", ".parquet", ".csv", ".tsv"]


def scores(rows=10, chunks=None):
    values = np.random.default_rng(0).normal(size=(rows, 3)).astype("f4")
    coords = {"time": pd.date_range("2000", periods=rows, freq="12h"), "mode": [1, 2, 3]}
    data = values if chunks is None else da.from_array(values, chunks)
    return xr.DataArray(data, coords, name="scores")


def failing(error):
    def fail(block, block_id=None):
        if block_id[0] == 3:
            raise error
        return block

    lazy = scores(chunks=(2, 3))
    return lazy.copy(data=lazy.data.map_blocks(fail, meta=np.empty((0, 0), "f4")))


def read_table(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, sep="," if path.suffix == ".csv" else "\t")


def read_scores(path):
    if path.suffix in (".zarr", ".nc"):
        return xr.load_dataset(path).scores.values
    return read_table(path).filter(like="mode_").to_numpy("f4")
