"""
Single-cell data: blood cells
=============================

Fit an ``.h5ad`` file without loading it, find the genes behind each mode, and hand the result to scanpy.

The data is 700 blood cells from 10x Genomics' PBMC 68k data set, as reduced and labelled in scanpy.

Install streampca with its ``plot`` and ``anndata`` extras, and ``pip install scanpy`` for the data.
"""

# %%
# Fit from the file
# -----------------
# Cells are the samples, and genes the features. streampca does not normalise counts, so give it values that
# are ready for PCA. Here those are the log-normalised ones in ``raw``, which are sparse.
#
# ``sel`` picks genes by a column of ``var``. ``standardize`` gives each gene unit variance, as
# ``scanpy.pp.scale`` does, while the file stays sparse and is read a block at a time.

from pathlib import Path

import anndata
import scanpy

import streampca as sp

output = Path("single_cell-output")
output.mkdir(exist_ok=True)
source = output / "cells.h5ad"
sample = scanpy.datasets.pbmc68k_reduced()
anndata.AnnData(sample.raw.X, sample.obs[["bulk_labels"]], sample.var[["highly_variable"]]).write_h5ad(source)

pca = sp.PCA(20, sel={"var": "highly_variable"}, standardize=True).fit(source)
sp.plot.scree(pca).savefig(output / "scree.png")

# %%
# Small shares are usual, as most of each gene's variance is counting noise. Look for where the bars level
# off: the modes before that carry the differences between cells.
#
# See the cells
# -------------

# sphinx_gallery_thumbnail_number = 2
scores = pca.transform(source)
sp.plot.score_scatter(pca, scores, color=sample.obs["bulk_labels"]).savefig(output / "cells.png")

# %%
# Each point is a cell, coloured by a type that the fit did not use. The first mode separates monocytes and
# dendritic cells from lymphocytes, and the second sets the B cells apart.
#
# Find the genes
# --------------
# A *loading* is the correlation of a gene with a mode. The genes at a mode's two ends tell you what it is.

for mode, genes in pca.loadings().sel(mode=[1, 2, 3]).to_pandas().iterrows():
    print(f"Mode {mode}:  high", *genes.nlargest(4).index, "  low", *genes.nsmallest(4).index)

# %%
# Go on in scanpy
# ---------------
# ``annotate`` stores the results where ``scanpy.pp.pca`` would, so ``scanpy.pp.neighbors(cells)`` can come
# next. With ``backed="r"`` the matrix stays on disk.

cells = anndata.read_h5ad(source, backed="r")
pca.annotate(cells)
print("X_pca has the shape", cells.obsm["X_pca"].shape)
cells.file.close()
