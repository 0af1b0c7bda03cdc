"""
First steps: find El Niño
=========================

Fit a model to a NetCDF file, and learn to read its variances, patterns and scores.

The data is four and a half years of monthly sea-surface temperature along the equator, from the Met Office's
OSTIA analysis (Crown copyright, Open Government Licence).

Install streampca with its ``plot`` extra, and ``pip install iris-sample-data`` for the data.
"""

# %%
# Fit
# ---
# Each month is a *sample*, and each grid cell a *feature*. PCA finds the few patterns, called *modes* or
# empirical orthogonal functions (EOFs), that account for most of the variation from one sample to the next.
#
# Give ``fit`` the path, and it reads the file in blocks, so the same call serves an archive of any size.
# ``climatology`` removes the seasonal cycle, which would otherwise be the first mode. ``weights`` makes each
# cell count by its area. Land has no values, and is left out.

from pathlib import Path

import iris_sample_data

import streampca as sp

source = Path(iris_sample_data.path, "ostia_monthly.nc")
output = Path("demo-output")
output.mkdir(exist_ok=True)

pca = sp.PCA(3, climatology="month", weights="coslat").fit(source)
print(pca.spectrum().to_dataframe().to_string())

# %%
# ``explained_variance_ratio`` is each mode's share of the variance. The first has far more than the others.
# ``solver_error`` bounds the relative error of the arithmetic. It says nothing of how much another four years
# of data would differ.
#
# Look at the modes
# -----------------
# A mode has a *pattern*, with a value for each cell, and *scores*, which say how strong that pattern is in
# each month.

scores = pca.transform(source)
sp.plot.summary(pca, scores).savefig(output / "summary.png")

# %%
# Below the maps are each mode's share of the variance, the months placed by their first two scores, and the
# scores over time. The upright lines among the bars are rules for how many modes to keep: see
# :doc:`/deciding`.
#
# The first pattern is a tongue of warm water across the Pacific. A positive score is El Niño, and a negative
# one is the same pattern reversed: La Niña. Results keep their labels, so you can ask when each was
# strongest.

index = scores.sel(mode=1, drop=True).to_series()
print(f"The first mode is highest in {index.idxmax():%B %Y} and lowest in {index.idxmin():%B %Y}.")

# %%
# Keep the results
# ----------------
# ``sp.load`` opens the saved model again, to score new months or to learn from them.

pca.save(output / "model.nc")
pca.transform(source, out=output / "scores.csv", overwrite=True)
print(f"The model, its scores and the picture are in {output}/.")
