"""Find the spikes in a month of readings from 200 sensors that follow three common signals."""

import numpy as np
import pandas as pd
import xarray as xr

import streampca as sp

random = np.random.default_rng(0)
time = pd.date_range("2024-01-01", periods=744, freq="h")
phase = 2 * np.pi * np.arange(len(time)) / 24
truth = np.column_stack([np.ones(len(time)), np.sin(phase), np.cos(phase / 7)]) @ random.normal(size=(3, 200))
spikes = (random.random(truth.shape) < 0.03) * random.uniform(5, 100, truth.shape)
readings = xr.DataArray(truth + spikes, {"time": time, "sensor": np.arange(200)}, name="reading")

model = sp.RobustPCA().fit(readings)
low_rank, sparse = model.decompose(readings)
print(f"Rank {model.n_components_} after {model.report_.iterations} iterations.")
print(f"Found {int((abs(sparse) > 1).sum()):,} spikes; there are {np.count_nonzero(spikes):,}.")

pca = sp.PCA(3).fit(readings)
for name, cleaned in [("PCA", pca.inverse_transform(pca.transform(readings))), ("Robust PCA", low_rank)]:
    print(f"{name} is off the true readings by {float(np.sqrt(((cleaned - truth) ** 2).mean())):.1e} RMS.")
