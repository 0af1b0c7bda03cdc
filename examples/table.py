"""
A table: what sets wines apart
==============================

Reduce thirteen columns to a picture, decide how many modes matter, and say what each one means.

The data is a chemical analysis of 178 Italian wines from three cultivars, by M. Forina and others, from the
UCI Machine Learning Repository.

Install streampca with its ``plot`` extra, and ``pip install scikit-learn`` for the data.
"""

# %%
# Fit
# ---
# Each row is a sample, and each numeric column a feature. ``labels`` names columns that are not analysed,
# and come back beside the scores. The columns have different units, so ``standardize`` gives them an equal
# say. Without it the first mode would be proline alone, whose numbers are the largest.
#
# In place of a number of modes, ``"parallel"`` keeps those that hold more variance than noise would.

from pathlib import Path

from sklearn.datasets import load_wine

import streampca as sp

output = Path("table-output")
output.mkdir(exist_ok=True)
wines = load_wine(as_frame=True).frame
wines = wines.rename(columns={"target": "cultivar", "od280/od315_of_diluted_wines": "od280/od315"})

pca = sp.PCA("parallel", standardize=True, labels="cultivar").fit(wines)  # or the path of a CSV file
print(f"{pca.n_components_} modes hold {pca.explained_variance_ratio_.sum():.0%} of the variance.")
sp.plot.scree(pca).savefig(output / "scree.png")

# %%
# The scree plot shows each mode's share. After the third, the shares level off. The dotted lines show where
# other rules would stop: see :doc:`/deciding`.
#
# Name the modes
# --------------
# A *loading* is the correlation of a column with a mode. Read a mode from its largest loadings, of either
# sign.

print(pca.loadings().to_pandas().T.round(2))

# %%
# Mode 1 is high in wines that are rich in flavanoids and other phenols. Mode 2 goes with colour and alcohol,
# and mode 3 with ash.
#
# See the wines
# -------------
# A *biplot* shows the wines as points, at their scores, and the columns as arrows, at their loadings.
# It scales each mode's scores to a standard deviation of one.

# sphinx_gallery_thumbnail_number = 2
scores = pca.transform(wines)
pca.transform(wines, out=output / "scores.csv", overwrite=True)
sp.plot.biplot(pca, scores, color="cultivar").savefig(output / "biplot.png")

# %%
# A wine that lies far along an arrow has much of that substance. Arrows that point the same way are
# correlated columns, and a short arrow is one that these two modes show poorly. The fit never saw the
# cultivars, yet they fall into three groups.
