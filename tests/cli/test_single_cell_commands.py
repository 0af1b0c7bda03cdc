import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from reference import assert_within, eigenvalues

import streampca as sp

anndata = pytest.importorskip("anndata")


def test_a_layer_is_fitted_and_scored_with_the_names_of_cells(cli):
    counts, names = np.random.default_rng(0).poisson(np.arange(8) / 4, (30, 8)), [f"c{i}" for i in range(30)]
    var = pd.DataFrame({"highly_variable": np.arange(8) > 2}, list("abcdefgh"))
    layers = {"counts": scipy.sparse.csr_matrix(counts)}
    for name in "a.h5ad", "b.h5ad":
        anndata.AnnData(np.log1p(counts), pd.DataFrame(index=names), var, layers=layers).write_h5ad(name)
    cli("fit", "a.h5ad", "-k", 2, "--layer", "counts", "--sel", "var=highly_variable", "-o", "model.nc")
    model = sp.load("model.nc")
    assert_within(model, eigenvalues(counts[:, 3:]))
    expected = np.tile(model.transform(counts[:, 3:]), (2, 1))
    for out, load in ("s.csv", pd.read_csv), ("s.parquet", pd.read_parquet):
        cli("transform", "model.nc", "*.h5ad", "-o", out)
        table = load(out).reset_index()
        assert list(table["obs"]) == 2 * names
        assert list(table["file"]) == 30 * ["a.h5ad"] + 30 * ["b.h5ad"]
        np.testing.assert_allclose(table[["mode_1", "mode_2"]], expected, atol=1e-9)
    for out in "s.nc", "s.zarr":
        cli("transform", "model.nc", "*.h5ad", "-o", out)
        with xr.open_dataarray(out) as scores:
            assert list(scores["obs"].values) == 2 * names
            np.testing.assert_allclose(scores, expected, atol=1e-9)
    cli("transform", "model.nc", "a.h5ad", "--layer", "X", "-o", "x.csv")
    scores = pd.read_csv("x.csv", index_col="obs")
    np.testing.assert_allclose(scores, model.transform(np.log1p(counts[:, 3:])), atol=1e-9)
    assert "fitted on 'counts'" in cli.error("update", "model.nc", "b.h5ad", "--layer", "X")
    assert "--layer" in cli.error("fit", "a.h5ad", "--layer", "spliced")
