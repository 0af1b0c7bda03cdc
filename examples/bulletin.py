"""Publish a daily index from a frozen model, as files of six-hourly fields arrive.

From cron, each run is `streampca transform model.nc "feed/*.nc" -o index.csv --append --missing project`.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr

import streampca as sp

random = np.random.default_rng(0)
time = xr.date_range("2020", "2024-01-06", freq="6h", inclusive="left")
lat, lon = np.arange(20.0, 90, 5), np.arange(0.0, 360, 10)
pattern = np.cos(np.radians(3 * lat))[:, None] * np.ones(len(lon))
index = np.convolve(random.normal(size=len(time)), np.ones(20), "same")
cycle = 80 * np.cos(2 * np.pi * time.dayofyear.values / 365.25)
values = 5500 + (10 * index[:, None, None] * pattern - cycle[:, None, None])
values += random.normal(0, 20, values.shape)
height = xr.DataArray(values, {"time": time, "lat": lat, "lon": lon}, name="z500", attrs={"units": "m"})

model = sp.PCA(1, average="day", harmonics=3, weights="coslat", whiten=True)
model = model.fit(height.sel(time=slice(None, "2023"))).orient(1, positive={"lat": 20, "lon": 0})

with TemporaryDirectory() as folder:
    feed, bulletin = Path(folder, "feed"), Path(folder, "index.csv")
    feed.mkdir()
    new = height.sel(time="2024").copy()
    new[9, :2, :3] = np.nan  # a few cells did not report
    for start in range(
        0, len(new), 6
    ):  # a file holds a day and a half, so every other one leaves a day waiting
        new[start : start + 6].to_netcdf(feed / f"{start:02}.nc")
        model.transform(feed, out=bulletin, append=True, missing="project")
    print(bulletin.read_text())
