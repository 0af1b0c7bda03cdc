"""Find a wave that travels east along the equator, like the Madden-Julian oscillation, in stronger noise."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import lfilter

import streampca as sp

PERIOD, DAMPING, WAVELENGTH = 45, 30, 180  # days, days and degrees

random = np.random.default_rng(0)
time = pd.date_range("2000-01-01", "2019-12-31")
lat, lon = np.arange(-30, 31, 5), np.arange(0, 360, 5)
forcing = random.normal(size=len(time)) + 1j * random.normal(size=len(time))
series = lfilter([1], [1, -np.exp(-1 / DAMPING + 2j * np.pi / PERIOD)], forcing)
envelope = np.exp(-((lat[:, None] / 18) ** 2) - ((lon - 150) / 120) ** 2)
wave = (series[:, None, None] * envelope * np.exp(-2j * np.pi * lon / WAVELENGTH)).real
data = xr.DataArray(240 + wave + 3 * random.normal(size=wave.shape), {"time": time, "lat": lat, "lon": lon})

hilbert = sp.HilbertPCA(2, weights="coslat")
scores = hilbert.fit_transform(data)
slope = np.polyfit(lon, np.unwrap(hilbert.phase().sel(mode=1, lat=0)), 1)[0]
first = scores.sel(mode=1).values
turn = np.angle(np.vdot(first[:-10], first[10:])) / 10  # over one day, quick noise would count for too much
print(f"Hilbert mode 1 holds {hilbert.explained_variance_ratio_[0]:.1%} of the variance.")
direction = "east" if slope < 0 else "west"
print(f"It travels {direction}, with a wavelength of {2 * np.pi / abs(slope):.0f} degrees,")
print(f"and its phase goes round in {2 * np.pi / turn:.0f} days on average.\n")

pop = sp.POP(2, n_pca=6, weights="coslat").fit(data)
print(pop.spectrum()[["explained_variance_ratio", "period", "damping_time"]].to_dataframe().to_string())
print(f"The true period is {PERIOD} days, and the damping time {DAMPING}, which noise in the data shortens.")

sp.plot.components(hilbert, [1]).savefig("wave.png", dpi=90)
