"""Putting a model's results into an AnnData object, where scanpy looks for them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from streampca.errors import InputError
from streampca.models.pca.result import PCAResult
from streampca.models.transforms.mapper import RowMapper
from streampca.readers.cells import MAIN, VAR, genes_of, is_anndata
from streampca.typing import Array


def check_annotatable(adata: Any) -> None:
    if not is_anndata(adata):
        raise InputError(
            f"`annotate` fills in an AnnData object, not a {type(adata).__name__}: open a file with "
            "anndata.read_h5ad(path, backed='r'), or call `transform` for the scores alone"
        )
    if adata.isbacked and adata.is_view:
        raise InputError("a view of a backed AnnData object cannot be changed: pass view.to_memory()")


def annotate(adata: Any, result: PCAResult, rows: RowMapper, scores: Array, *, centered: bool) -> None:
    """Store the scores of `rows`, which were opened from `adata`, with the modes and their variances."""
    assert rows.source.labels is not None
    modes = np.nan_to_num(result.components if rows.order is None else result.components[:, rows.order])
    # `raw` may have genes that the object itself has lost.
    found = pd.Index(genes_of(adata)[VAR].values).get_indexer(rows.source.labels[VAR].values)
    loadings = np.zeros((adata.n_vars, len(modes)))
    loadings[found[found >= 0]] = modes.T[found >= 0]
    selection, layer = result.inputs.selection, rows.source.fields[0].name
    column = None if selection is None else selection.criteria.get(VAR)
    column = column if isinstance(column, str) else None
    params = {"zero_center": centered, "use_highly_variable": column == "highly_variable"}
    adata.obsm["X_pca"], adata.varm["PCs"] = scores, loadings
    adata.uns["pca"] = {
        "params": params
        | ({"mask_var": column} if column else {})
        | ({} if layer == MAIN else {"layer": layer}),
        "variance": np.array(result.variances),
        "variance_ratio": np.array(result.variance_ratios),
    }
