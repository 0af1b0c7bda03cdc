"""
A monthly bulletin
==================

Publish an El Niño index as each month's file arrives, without ever changing a value that you have published.

The data is monthly sea-surface temperature from the Met Office's OSTIA analysis (Crown copyright, Open
Government Licence).

Install streampca with its ``plot`` extra, and ``pip install iris-sample-data`` for the data.
"""

# %%
# Fit once, and freeze the model
# ------------------------------
# A model that goes on learning changes all of its past scores. So fit a fixed period, here the first four
# years, and from then on only score. ``state=False`` leaves out of the file what only learning needs.
#
# ``whiten`` gives the index a standard deviation of one. ``orient`` sets the sign of mode 1, so that a warm
# central Pacific is positive.

import shutil
from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp

output = Path("bulletin-output")
shutil.rmtree(output, ignore_errors=True)  # each run of the tutorial starts a new bulletin
feed, bulletin = output / "feed", output / "index.csv"
feed.mkdir(parents=True)

sst = xr.load_dataset(Path(iris_sample_data.path, "ostia_monthly.nc"))["surface_temperature"]
past, future = sst.sel(time=slice(None, "2010-03")), sst.sel(time=slice("2010-04", None))

model = sp.PCA(1, climatology="month", weights="coslat", whiten=True).fit(past)
model.orient(1, positive={"lat": 0, "lon": -140}).save(output / "model.nc", state=False)

# %%
# Score what is new
# -----------------
# This is the job that runs each month. It is given the whole folder, and ``append=True`` scores only the
# times that the bulletin lacks. ``missing="project"`` scores a month with gaps from the cells that it has.


def publish():
    sp.load(output / "model.nc").transform(feed, out=bulletin, append=True, missing="project")


# %%
# Let six months arrive, with part of the Pacific missing in July. Running the job twice does no harm.

future.loc[{"time": "2010-07", "longitude": slice(200, 220)}] = np.nan
for month in range(len(future)):
    future[[month]].to_netcdf(feed / f"{month}.nc")
    publish()
publish()

published = pd.read_csv(bulletin, index_col="time", parse_dates=True)
print(published[["mode_1", "n_gaps"]].round(2))

# %%
# Read the bulletin
# -----------------
# ``mode_1`` is the index, in standard deviations of the fitted years. ``n_gaps`` counts the missing cells.

figure, ax = plt.subplots(figsize=(8, 3), layout="constrained")
history = sp.load(output / "model.nc").transform(past)
ax.plot(history.time, history.sel(mode=1), color="grey", label="fitted years")
ax.plot(published["mode_1"], "o-", label="published")
ax.axhline(0, color="black", linewidth=0.5)
ax.set_ylabel("El Niño index")
ax.legend()
figure.savefig(output / "index.png")

# %%
# The bulletin follows the El Niño of 2009 as it turns into the La Niña of 2010.
#
# From cron, the whole job is one command. For six-hourly files and a daily index, fit with ``average="day"``:
# a day then waits until all of its steps have arrived.
#
# .. code-block:: sh
#
#    streampca transform model.nc "feed/*.nc" -o index.csv --append --missing project
