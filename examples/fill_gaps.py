"""
Filling gaps
============

Hide a third of a sea-surface temperature record, fill it in again, and check the result against the truth.

The data is the Met Office's OSTIA analysis (Crown copyright, Open Government Licence).

Install streampca with its ``plot`` extra, and ``pip install iris-sample-data`` for the data.
"""

# %%
# Fit the values that remain
# --------------------------
# ``PCA`` needs complete samples. ``ProbabilisticPCA`` learns the modes from whatever values there are.
# We ask for ten modes. ``"cv"`` in place of 10 would choose the number by cross-validation, at about twenty
# times the cost.

from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt
import numpy as np

import streampca as sp

output = Path("fill_gaps-output")
output.mkdir(exist_ok=True)
truth = sp.open(Path(iris_sample_data.path, "ostia_monthly.nc"))["surface_temperature"].compute()
cloudy = truth.where(np.random.default_rng(0).random(truth.shape) > 1 / 3)

model = sp.ProbabilisticPCA(10).fit(cloudy)

# %%
# Fill
# ----
# ``impute`` keeps the values that are present, and gives each gap its expected value and a standard
# deviation. Cells that never had a value, such as land, stay empty.

filled, deviation = model.impute(cloudy, return_std=True)

figure, axes = plt.subplots(3, figsize=(8, 5), sharex=True, layout="constrained")
for ax, (title, field) in zip(
    axes, {"With gaps": cloudy, "Filled": filled, "True": truth}.items(), strict=True
):
    pacific = field.sel(time="2007-12", longitude=slice(150, 290)).squeeze()
    image = ax.pcolormesh(pacific.longitude, pacific.latitude, pacific, vmin=293, vmax=304)
    ax.set(title=title, ylabel="latitude")
axes[-1].set_xlabel("longitude")
figure.colorbar(image, ax=axes, label="K, in December 2007")
figure.savefig(output / "filled.png")

# %%
# The filled map has the cold tongue of that winter's La Niña.
#
# Check it
# --------
# Compare the root-mean-square (RMS) error with that of a simple guess, and see whether the standard
# deviations are honest: about 95% of the true values should lie within 1.96 deviations of the filled ones.

hidden = truth.where(cloudy.isnull())
for name, guess in {"each cell's mean": cloudy.mean("time"), "the model": filled}.items():
    print(f"RMS error of {name}: {np.sqrt(((guess - hidden) ** 2).mean()).item():.2f} K")
covered = (abs(filled - hidden) < 1.96 * deviation).sum() / hidden.count()
print(f"{covered.item():.1%} of the hidden values lie in their 95% intervals.")

# %%
# Scattered gaps are the easy case. Real clouds hide whole regions, so test your own data by hiding patches
# of the size that you need to fill.
