"""
Waves: direction, length and period
===================================

Find a wave that travels along the equator, and measure it.

The data is simulated: twenty years of a wave like the Madden-Julian oscillation, in stronger noise.

Install streampca with its ``plot`` extra.
"""

# %%
# Make a wave
# -----------
# It travels east, dies away, and is started again by random kicks. We will try to recover its period,
# its damping time and its wavelength.

from pathlib import Path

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

# %%
# Where it is, and which way it goes
# ----------------------------------
# An ordinary mode can only grow and shrink in place, so PCA needs two for one travelling wave. A Hilbert
# mode is complex, and holds the whole wave.

hilbert = sp.HilbertPCA(2, weights="coslat").fit(data)
print(f"Mode 1 holds {hilbert.explained_variance_ratio_[0]:.1%} of the variance.")

output = Path("wave-output")
output.mkdir(exist_ok=True)
sp.plot.components(hilbert, [1]).savefig(output / "wave.png")

# %%
# The **amplitude** shows where the wave is strong. The **phase** falls in the direction of travel, by one
# full turn in a wavelength. Where the amplitude is small, the phase is noise.

slope = np.polyfit(lon, np.unwrap(hilbert.phase().sel(mode=1, lat=0)), 1)[0]
direction = "east" if slope < 0 else "west"
print(f"It travels {direction}, with a wavelength of {2 * np.pi / abs(slope):.0f} degrees.")

# %%
# How fast it turns and fades
# ---------------------------
# Principal oscillation patterns (POPs) come from a model of how one day leads to the next, fitted to the
# first ``n_pca`` ordinary modes. Each has a period, and a damping time in which it falls to 1/e of its size.
# Both are in days here.

pop = sp.POP(2, n_pca=6, weights="coslat").fit(data)
print(pop.spectrum()[["explained_variance_ratio", "period", "damping_time"]].to_dataframe().round(3))

# %%
# Mode 1 is the wave, with a period close to the true 45 days. Its damping time is short of the true 30, as
# noise in the measurements makes any pattern seem to fade sooner. Mode 2 is gone within a day: it is noise.
