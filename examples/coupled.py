"""
Coupled fields: ocean and air
=============================

Find how the pressure over the North Pacific follows the temperature of the tropical ocean, and test the link
on years that the fit has not seen.

The data is simulated: sixty years of two monthly fields that share two signals.

Install streampca with its ``plot`` extra.
"""

# %%
# Make two fields
# ---------------
# Sea-surface temperature (``sst``) and sea-level pressure (``slp``) have different grids and units. Each
# signal moves each field about one centre, and a seasonal cycle and noise are added.

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp

random = np.random.default_rng(0)
time = pd.date_range("1960-01-01", periods=720, freq="MS")
signals = xr.DataArray(random.normal(size=(2, len(time))), {"signal": [1, 2], "time": time})


def field(name, units, lat, lon, centres, noise):
    grid = xr.DataArray(np.zeros((len(lat), len(lon))), {"lat": lat, "lon": lon})
    values = 2 * np.cos(np.pi * signals.time.dt.month / 6) + grid
    for signal, (north, east, size) in zip(signals, centres, strict=True):
        bump = np.exp(-(((grid.lat - north) / 10) ** 2) - ((grid.lon - east) / 25) ** 2)
        values = values + size * signal * bump
    values = values + noise * random.normal(size=values.shape)
    return values.drop_vars("signal", errors="ignore").rename(name).assign_attrs(units=units)


sst = field("sst", "K", np.arange(-40, 41, 2), np.arange(120, 291, 2), [(0, 240, 1.5), (5, 170, 0.9)], 0.5)
slp = field("slp", "hPa", np.arange(20, 71, 2.5), np.arange(120, 261, 2.5), [(48, 205, -5), (35, 155, 3)], 3)

# %%
# Fit
# ---
# Maximum covariance analysis (MCA) finds pairs of patterns, one in each field, whose scores vary together
# most. The fields are matched by time, so the pressure's record may start ten years later. We keep the last
# ten years back for a test.

mca = sp.MCA(2, weights="coslat", climatology="month").fit(sst[:600], slp[120:600])
print(mca.spectrum()[["squared_covariance_fraction", "correlation"]].to_dataframe().round(3))

# %%
# ``squared_covariance_fraction`` is a mode's share of the link between the fields. ``correlation`` is that
# of its two scores.
#
# Look at the pairs
# -----------------
# A *heterogeneous* map shows one field against the other field's scores: what you would expect of it if you
# knew only the other.

output = Path("coupled-output")
output.mkdir(exist_ok=True)
sp.plot.coupled(mca, which="heterogeneous", kind="covariance").savefig(output / "coupled.png")

# %%
# Read each row across. In the first, a warm eastern Pacific goes with low pressure south of Alaska.
#
# Test it on new years
# --------------------
# MCA looks for scores that agree, so it finds a high correlation even between unrelated fields. Trust a link
# once it predicts samples that were not in the fit.

low = {"lat": 47.5, "lon": 205}
usual = slp[120:600].sel(low).groupby("time.month").mean()
predicted = mca.predict(sst[600:]).sel(low).groupby("time.month") - usual
observed = slp[600:].sel(low).groupby("time.month") - usual
print(f"In the low, predicted and true anomalies have a correlation of {xr.corr(predicted, observed):.2f}.")

# %%
# The link holds. ``predict`` puts the seasonal cycle back, so we took it out again: anyone can predict that.
