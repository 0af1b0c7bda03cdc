"""
A climate index and its map
===========================

Compute the winter North Atlantic Oscillation (NAO), and draw the map that a paper would show.

The data is the mean height of the 500 hPa surface in each winter from 1948 to 2012, as shipped with Andrew
Dawson's package eofs.

Install streampca with its ``plot`` extra, and ``pip install eofs`` for the data.
"""

# %%
# Fit a region
# ------------
# The NAO is the first mode over the North Atlantic. ``sel`` picks the box, and ``whiten`` gives the index a
# standard deviation of one. This file holds winter means. For monthly or daily files, add
# ``months="DJF", average="season"``.

from pathlib import Path

import matplotlib.pyplot as plt
from eofs.examples import example_data_path

import streampca as sp

output = Path("nao-output")
output.mkdir(exist_ok=True)
height = sp.open(example_data_path("hgt_djf.nc"))["z"].assign_attrs(units="m")  # the file omits the unit

box = {"lat": slice(20, 80), "lon": slice(-80, 40)}
nao = sp.PCA(3, sel=box, weights="coslat", whiten=True).fit(height)
print(f"The first mode has {nao.explained_variance_ratio_[0]:.0%} of the variance.")

# %%
# Choose the sign
# ---------------
# A mode and its negative are equally good, so the sign is yours to choose. By custom the NAO is positive
# when pressure is high over the Azores.

nao = nao.orient(1, positive={"lat": 38, "lon": -25})
nao.save(output / "nao.nc")

scores = nao.transform(height).compute()
index = scores.sel(mode=1)
print(f"It was highest in {index.idxmax().dt.year.item()}, and lowest in {index.idxmin().dt.year.item()}.")
sp.plot.score_series(scores, [1]).savefig(output / "index.png")

# %%
# Positive winters, as around 1990, are mild and stormy in northern Europe. Negative ones, as in 2010, are
# cold there.
#
# The map that a paper shows
# --------------------------
# A map titled "EOF 1" is seldom the eigenvector, ``nao.components()``, which has no units and includes the
# area weights. It is usually the **covariance pattern**, also called the **regression pattern**: the anomaly
# at each cell, in metres, when the index is one standard deviation above its mean. That is
# ``nao.loadings("covariance")``.

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
sp.plot.component(nao, 1, kind="covariance", ax=left)
sp.plot.component(nao, 1, kind="components", ax=right)
left.set_title("Covariance pattern", loc="left")
right.set_title("Eigenvector", loc="left")
figure.savefig(output / "pattern.png")

pattern = nao.loadings("covariance").sel(mode=1)
print(f"An index of +1 means anomalies from {pattern.min().item():.0f} m to {pattern.max().item():+.0f} m.")

# %%
# In a positive winter the surface is low over Greenland and high from America to Europe, so the westerly
# wind between them is strong. The eigenvector understates the northern centre, where cells are small.
#
# Regress a field on the index
# ----------------------------
# ``regress`` makes the same kind of map for any field, such as temperature or rain, and tests each cell.
# Here the field is the height again, up to the pole. With the ``maps`` extra and a network, any of these
# maps takes ``coastlines=True``, which adds a projection and the coasts.

# sphinx_gallery_thumbnail_number = 3
regression = sp.regress(height, index)
sp.plot.regression(regression).savefig(output / "regression.png")

# %%
# Inside the box this is the covariance pattern. Dots mark significant cells, allowing for persistence and
# for the number of cells tested. They prove little here, as the index was made from this very field.
