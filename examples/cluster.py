"""Fit and transform on two worker processes, with a checkpoint. It needs the `cluster` extra.

For a real cluster, connect the client to it, and use paths or URLs that every worker can reach.
"""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp
from streampca.errors import require

Client = require("distributed", "cluster").Client


def write_waves(store):
    """Ten years of two travelling waves in noise. Each wave takes two modes."""
    time, lat, lon = pd.date_range("2010-01-01", periods=3650), np.arange(-88, 90, 4), np.arange(0, 360, 4)
    day = xr.DataArray(np.arange(len(time)), {"time": time}).chunk(time=146)
    angle = xr.DataArray(np.radians(lon), {"lon": lon})
    shape, chunks = (len(time), len(lat), len(lon)), (146, -1, -1)
    noise = xr.DataArray(
        da.random.default_rng(0).normal(size=shape, chunks=chunks), {"time": time, "lat": lat, "lon": lon}
    )
    height = noise + 2 * np.sin(angle - day / 7) + np.sin(3 * angle + day / 19)
    height.astype("f4").rename("height").to_zarr(store, consolidated=False)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Client(
            n_workers=2, threads_per_worker=1, memory_limit="1GB", host="127.0.0.1", dashboard_address=None
        ),
    ):
        data, scores = Path(folder, "height.zarr"), Path(folder, "scores.zarr")
        write_waves(data)

        pca = sp.PCA(4, weights="coslat")
        print(pca.plan(data))
        pca.fit(data, checkpoint=Path(folder, "checkpoint"))
        print(pca.spectrum().to_dataframe().to_string())

        pca.transform(data, out=scores)
        print(f"The workers wrote scores of shape {xr.open_zarr(scores).scores.shape}.")


if __name__ == "__main__":  # worker processes import this file
    main()
