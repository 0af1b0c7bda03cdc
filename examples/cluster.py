"""
On a cluster
============

Fit a Zarr store on Dask workers, with a checkpoint, and let the workers write the scores.

The data is simulated: ten years of two travelling waves in noise. The cluster is two processes on your own
machine.

Install streampca with its ``plot`` and ``cluster`` extras.
"""

# %%
# Make a store
# ------------
# Workers read the data themselves, so it must be at a path or URL that all of them can reach.

from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

import streampca as sp


def write_waves(store):
    time, lat, lon = pd.date_range("2010-01-01", periods=3650), np.arange(-88, 90, 4), np.arange(0, 360, 4)
    day = xr.DataArray(np.arange(len(time)), {"time": time}).chunk(time=146)
    angle = xr.DataArray(np.radians(lon), {"lon": lon})
    noise = da.random.default_rng(0).normal(size=(len(time), len(lat), len(lon)), chunks=(146, -1, -1))
    height = xr.DataArray(noise, {"time": time, "lat": lat, "lon": lon})
    height += 2 * np.sin(angle - day / 7) + np.sin(3 * angle + day / 19)
    height.astype("f4").rename("height").assign_attrs(units="m").to_zarr(store, consolidated=False)


# %%
# Write the analysis as usual
# ---------------------------
# Nothing here mentions the cluster. ``plan`` tells the solver, the passes over the data and the memory before
# anything is read. With ``checkpoint``, a fit that is killed goes on from where it was when you call it
# again.


def analyse(folder):
    data, scores = folder / "height.zarr", folder / "scores.zarr"
    write_waves(data)

    pca = sp.PCA(4, weights="coslat")
    print(pca.plan(data))
    pca.fit(data, checkpoint=folder / "checkpoint")
    print(pca.spectrum().to_dataframe().to_string())

    pca.transform(data, out=scores)
    print(f"The workers wrote scores of shape {xr.open_zarr(scores).scores.shape}.")
    return pca


# %%
# Run it inside a client
# ----------------------
# streampca uses whichever ``Client`` is active. For a real cluster, write ``Client("tcp://scheduler:8786")``.
# Local workers import this file as they start, so the ``if`` keeps them from running it too.

if __name__ == "__main__":
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB"}
    with TemporaryDirectory() as folder, Client(**workers, host="127.0.0.1", dashboard_address=None):
        pca = analyse(Path(folder))

    output = Path("cluster-output")
    output.mkdir(exist_ok=True)
    sp.plot.components(pca).savefig(output / "modes.png")

# %%
# The modes come in pairs of nearly equal variance, a quarter of a wavelength apart. That is how PCA shows a
# travelling wave; :doc:`wave` keeps each in one mode. The fitted model is an ordinary object, which
# outlives the cluster.
