"""Find how the pressure over the North Pacific follows the temperature of the tropical ocean."""

import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp

random = np.random.default_rng(0)
time = pd.date_range("1960-01-01", periods=720, freq="MS")
signals = xr.DataArray(random.normal(size=(2, len(time))), {"signal": [1, 2], "time": time})


def field(name, units, lat, lon, centres, noise):
    """Each signal raises the field about one centre. A seasonal cycle and noise are added."""
    grid = xr.DataArray(np.zeros((len(lat), len(lon))), {"lat": lat, "lon": lon})
    values = 2 * np.cos(np.pi * signals.time.dt.month / 6) + grid
    for signal, (north, east, size) in zip(signals, centres, strict=True):
        values = values + size * signal * np.exp(
            -(((grid.lat - north) / 10) ** 2) - ((grid.lon - east) / 25) ** 2
        )
    values = values + noise * random.normal(size=values.shape)
    return values.drop_vars("signal", errors="ignore").rename(name).assign_attrs(units=units)


sst = field("sst", "K", np.arange(-40, 41, 2), np.arange(120, 291, 2), [(0, 240, 1.5), (5, 170, 0.9)], 0.5)
slp = field("slp", "hPa", np.arange(20, 71, 2.5), np.arange(120, 261, 2.5), [(48, 205, -5), (35, 155, 3)], 3)

# The pressure's record starts ten years later, and the last ten years are kept for a test.
mca = sp.MCA(2, weights="coslat", climatology="month").fit(sst[:600], slp[120:600])
print(mca.spectrum()[["squared_covariance_fraction", "correlation"]].to_dataframe().round(3))

low = {"lat": 47.5, "lon": 205}
predicted, observed = mca.predict(sst[600:]).sel(low), slp[600:].sel(low)
print(
    f"In the low, predicted and observed pressure have a correlation of {xr.corr(predicted, observed):.2f}."
)

sp.plot.coupled(mca, which="heterogeneous", kind="covariance").savefig("coupled.png", dpi=100)
print("Wrote coupled.png")
