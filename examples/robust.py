"""
Spikes: robust PCA
==================

Split readings into a smooth signal and rare, large errors.

The data is simulated: a month from 200 sensors that follow three common signals, with spikes in 3% of the
values and no other noise.

Install streampca with its ``plot`` extra.
"""

# %%
# Split the readings
# ------------------
# PCA minimises squared errors, so a few large spikes can take over its modes. ``RobustPCA`` writes the data
# as a *low-rank* part, which a few modes describe, plus a *sparse* part, which is mostly zero. It finds the
# number of modes itself.

from pathlib import Path

import matplotlib.pyplot as plt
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

# %%
# Compare with PCA
# ----------------
# Rebuild the readings from three ordinary modes too, and look at one sensor's first ten days.

pca = sp.PCA(3).fit(readings)
cleaned = {"PCA": pca.inverse_transform(pca.transform(readings)), "Robust PCA": low_rank}

figure, (top, bottom) = plt.subplots(2, figsize=(8, 4.5), sharex=True, layout="constrained")
top.plot(readings[:240, 0], color="grey")
top.set_ylabel("reading")
bottom.plot(truth[:240, 0], color="lightgrey", linewidth=5, label="truth")
for name, values in cleaned.items():
    bottom.plot(values[:240, 0], linewidth=1, label=name)
    print(f"{name} is off the true readings by {float(np.sqrt(((values - truth) ** 2).mean())):.1e} RMS.")
bottom.set(xlabel="hour", ylabel="cleaned")
figure.legend(loc="outside lower center", ncols=3)

output = Path("robust-output")
output.mkdir(exist_ok=True)
figure.savefig(output / "cleaned.png")

# %%
# The robust line lies on the truth, while PCA's is thrown about by the spikes. With ordinary noise as well,
# the recovery is no longer exact, so tell spikes from noise by their size in the sparse part.
